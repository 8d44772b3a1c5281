"""`explain` on a stock Flax CNN, beside Zennit and beside the model's own gradient."""

import copy
import functools

import jax
import numpy as np
import torch
from flax import nnx

import layerkit
from benchmarks.timing import Contender, Row, jitted
from layerkit.relevance import explain
from tests.relevance.zennit_peer import import_zennit

WIDTHS, CLASSES, TARGET = (16, 32, 64), 2, 1
X = np.random.default_rng(0).standard_normal((2, 32, 32, 32, 1), np.float32)


def stock_pool(x):
    return nnx.max_pool(x, (2, 2, 2), (2, 2, 2))


def cnn(conv=nnx.Conv, pool=stock_pool):
    rngs, layers, features = nnx.Rngs(0), [], 1
    for width in WIDTHS:
        for _ in range(2):
            bias_init = nnx.initializers.normal(0.1)
            layers += [conv(features, width, (3, 3, 3), bias_init=bias_init, rngs=rngs), nnx.relu]
            features = width
        layers.append(pool)
    head = nnx.Linear(features, CLASSES, rngs=rngs)
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2, 3)), head)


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


def zennit_contender(twin, memory_format):
    zennit = import_zennit()
    twin = copy.deepcopy(twin).to(memory_format=memory_format)
    x = torch.tensor(X).movedim(-1, 1).clone(memory_format=memory_format)
    # Registered once, so that only the propagation is timed. The hooks live as long as it does.
    composite = zennit.composites.EpsilonPlus()
    composite.register(twin)

    def run(composite=composite):
        leaf = x.detach().requires_grad_()
        output = twin(leaf)
        start = output.detach() * torch.eye(CLASSES)[TARGET]
        return torch.autograd.grad(output, leaf, start)[0]

    return Contender(run, lambda relevance: relevance.movedim(1, -1).numpy())


def relevance(model, x):
    return explain(model, x, target=TARGET).relevance


def gradient(model, x):
    return jax.grad(lambda x: model(x)[:, TARGET].sum())(x)


def against_zennit():
    model = cnn()
    twin = torch_twin(model)
    return jitted(relevance, model, X), {
        "Zennit": zennit_contender(twin, torch.contiguous_format),
        "Zennit channels_last_3d": zennit_contender(twin, torch.channels_last_3d),
    }


def against_gradient(name, **layers):
    """A gradient is another quantity, so there is nothing to compare but the time."""
    model = cnn(**layers)
    ours, peer = (jitted(function, model, X).run for function in (relevance, gradient))
    return Contender(ours, lambda _: []), {name: Contender(peer, lambda _: [])}


ROWS = [
    Row("explain", against_zennit),
    Row("explain, beside the gradient", functools.partial(against_gradient, "JAX gradient")),
    Row(
        "explain, beside the gradient, on layerkit's layers",
        functools.partial(
            against_gradient, "layerkit gradient", conv=layerkit.Conv3D, pool=layerkit.MaxPool3D(2)
        ),
    ),
]
