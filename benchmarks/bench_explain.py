"""`explain` on a stock Flax CNN, beside Zennit and beside the model's own gradient.

`python -m benchmarks.bench_explain` prints how long ResNets of growing depth take to trace.
"""

import copy
import functools
import time

import jax
import numpy as np
import torch
from flax import nnx

import layerkit
from benchmarks.timing import Contender, Row, jitted
from layerkit.relevance import Gamma, epsilon_plus, explain
from tests.relevance.zennit_peer import import_zennit

WIDTHS, CLASSES, TARGET = (16, 32, 64), 2, 1
X = np.random.default_rng(0).standard_normal((2, 32, 32, 32, 1), np.float32)


def stock_pool(x):
    return nnx.max_pool(x, (2, 2, 2), (2, 2, 2))


def cnn(conv=nnx.Conv, pool=stock_pool, norm=None):
    """With a norm after each convolution, its ReLUs are leaky."""
    rngs, layers, features = nnx.Rngs(0), [], 1
    for width in WIDTHS:
        for _ in range(2):
            bias_init = nnx.initializers.normal(0.1)
            layers.append(conv(features, width, (3, 3, 3), bias_init=bias_init, rngs=rngs))
            layers += [norm(width, rngs=rngs), nnx.leaky_relu] if norm else [nnx.relu]
            features = width
        layers.append(pool)
    head = nnx.Linear(features, CLASSES, rngs=rngs)
    model = nnx.Sequential(*layers, lambda x: x.mean((1, 2, 3)), head)
    model.eval()
    return model


def torch_twin(model):
    layers = []
    for layer in model.layers[:-2]:
        if isinstance(layer, nnx.Conv):
            layers.append(torch.nn.Conv3d(layer.in_features, layer.out_features, 3, padding=1))
        else:
            layers.append(torch.nn.ReLU() if layer is nnx.relu else torch.nn.MaxPool3d(2))
    head = torch.nn.AdaptiveAvgPool3d(1), torch.nn.Flatten(), torch.nn.Linear(WIDTHS[-1], CLASSES)
    twin = torch.nn.Sequential(*layers, *head).eval().requires_grad_(False)
    ours = [layer for layer in model.layers if hasattr(layer, "kernel")]
    for source, copied in zip(ours, [layer for layer in twin if layer.state_dict()], strict=True):
        copied.weight.copy_(
            torch.tensor(np.moveaxis(np.array(source.kernel[...]), (-1, -2), (0, 1)))
        )
        copied.bias.copy_(torch.tensor(np.array(source.bias[...])))
    return twin


def zennit_contender(twin, memory_format, gamma):
    zennit = import_zennit()
    twin = copy.deepcopy(twin).to(memory_format=memory_format)
    x = torch.tensor(X).movedim(-1, 1).clone(memory_format=memory_format)
    # Registered once, so that only the propagation is timed. The hooks live as long as it does.
    convolutions = [(torch.nn.Conv3d, zennit.rules.Gamma(gamma))] if gamma else []
    composite = zennit.composites.EpsilonPlus(layer_map=convolutions)
    composite.register(twin)

    def run(composite=composite):
        leaf = x.detach().requires_grad_()
        output = twin(leaf)
        start = output.detach() * torch.eye(CLASSES)[TARGET]
        return torch.autograd.grad(output, leaf, start)[0]

    return Contender(run, lambda relevance: relevance.movedim(1, -1).numpy())


def relevance(model, x, rules=None):
    return explain(model, x, target=TARGET, rules=rules).relevance


def gradient(model, x):
    return jax.grad(lambda x: model(x)[:, TARGET].sum())(x)


def against_zennit(gamma=None):
    """Both give the convolutions `Gamma`, as the default does here, or else `ZPlus`."""
    model = cnn()
    twin, rules = torch_twin(model), epsilon_plus(conv=Gamma(gamma)) if gamma else epsilon_plus()
    return jitted(functools.partial(relevance, rules=rules), model, X), {
        "Zennit": zennit_contender(twin, torch.contiguous_format, gamma),
        "Zennit channels_last_3d": zennit_contender(twin, torch.channels_last_3d, gamma),
    }


def against_gradient(name, **layers):
    """A gradient is another quantity, so there is nothing to compare but the time."""
    model = cnn(**layers)
    ours, peer = (jitted(function, model, X).run for function in (relevance, gradient))
    return Contender(ours), {name: Contender(peer, None)}


NORMS = {
    "no norm": None,
    "batch norm": layerkit.BatchNorm,
    "group norm": functools.partial(layerkit.GroupNorm, num_groups=4),
}
OWN_LAYERS = {"conv": layerkit.Conv3D, "pool": layerkit.MaxPool3D(2)}
ROWS = [
    Row("explain, Gamma", functools.partial(against_zennit, 0.25)),
    Row("explain, ZPlus", against_zennit),
    Row("explain, beside the gradient", functools.partial(against_gradient, "JAX gradient")),
    *(
        Row(
            f"explain, beside the gradient, on layerkit's layers, {name}",
            functools.partial(against_gradient, "layerkit gradient", **OWN_LAYERS, norm=norm),
        )
        for name, norm in NORMS.items()
    ),
]


class Bottleneck(nnx.Module):
    def __init__(self, features, width, stride, rngs):
        def unit(inputs, outputs, size, stride=1):
            conv = nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs)
            return nnx.Sequential(conv, nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs))

        units = unit(features, width, 1), unit(width, width, 3, stride), unit(width, 4 * width, 1)
        self.branch = nnx.Sequential(units[0], nnx.relu, units[1], nnx.relu, units[2])
        changes = features != 4 * width
        self.shortcut = unit(features, 4 * width, 1, stride) if changes else nnx.Sequential()

    def __call__(self, x):
        return nnx.relu(self.branch(x) + self.shortcut(x))


def resnet(depths):
    rngs, features = nnx.Rngs(0), 64
    layers = [
        nnx.Conv(3, features, (7, 7), 2, use_bias=False, rngs=rngs),
        nnx.BatchNorm(features, use_running_average=True, rngs=rngs),
        nnx.relu,
        lambda x: nnx.max_pool(x, (3, 3), (2, 2), "SAME"),
    ]
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(features, 64 << stage, 2 if stage and not block else 1, rngs))
            features = 256 << stage
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), nnx.Linear(features, 1000, rngs=rngs))


def print_tracing_times():
    print("| Model | Tracing, s | For each layer, ms |\n|---|---:|---:|")
    for depths in [(3, 4, 6, 3), (3, 4, 23, 3), (3, 24, 36, 3)]:
        model, layers = nnx.eval_shape(functools.partial(resnet, depths)), 3 * sum(depths) + 2
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(explain).trace(model, jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32))
        seconds = time.perf_counter() - start
        print(f"| ResNet-{layers} | {seconds:.2f} | {1e3 * seconds / layers:.0f} |", flush=True)


if __name__ == "__main__":
    print_tracing_times()
