"""Every composite against Zennit, on architectures that are written once for both libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit import relevance
from tests.relevance.zennit_peer import import_zennit

torch = pytest.importorskip("torch")
zennit = import_zennit()


def vgg(net, x):
    x = net.relu(net.conv(x, 4))
    x = net.max_pool(net.relu(net.norm(net.conv(x, 5))))
    x = net.avg_pool(net.relu(net.norm(net.conv(x, 6))))
    return net.dense(net.relu(net.norm(net.dense(net.flatten(x), 8))), 3)


def resnet(net, x):
    x = net.max_pool(net.relu(net.norm(net.conv(x, 4))))
    y = net.relu(net.norm(net.conv(x, 4)))
    x = net.relu(net.add(x, net.norm(net.conv(y, 4))))
    y = net.relu(net.norm(net.conv(x, 6, stride=2)))
    x = net.relu(net.add(net.norm(net.conv(y, 6)), net.norm(net.conv(x, 6, size=1, stride=2))))
    return net.dense(net.mean(x), 3)


def unet(net, x):
    skip = net.relu(net.norm(net.conv(x, 3)))
    x = net.relu(net.norm(net.conv(net.max_pool(skip), 4)))
    x = net.concatenate(skip, net.norm(net.up(x, 3)))
    return net.conv(net.relu(net.norm(net.conv(x, 3))), 2, size=1)


class TorchNet(torch.nn.Module):
    """Makes its layers, with random weights, on the first call. Sums are modules, for Zennit."""

    def __init__(self, architecture, rank):
        super().__init__()
        self.architecture, self.rank, self.layers = architecture, rank, torch.nn.ModuleList()

    def forward(self, x):
        self.position = 0
        return self.architecture(self, x)

    def run(self, x, name, *args, **kwargs):
        if self.position == len(self.layers):
            kind = getattr(torch.nn, name.format(x.ndim - 2 or 1), zennit.layer.Sum)
            layer = kind(*args, **kwargs).double().eval()
            if "Norm" in name:
                for array in (layer.weight, layer.bias, layer.running_mean):
                    torch.nn.init.normal_(array, std=1 if array is layer.weight else 0.2)
                torch.nn.init.uniform_(layer.running_var, 0.1, 1)
            self.layers.append(layer)
        self.position += 1
        return self.layers[self.position - 1](x)

    def conv(self, x, features, size=3, stride=1):
        return self.run(x, "Conv{}d", x.shape[1], features, size, stride, size // 2)

    def up(self, x, features):
        return self.run(x, "ConvTranspose{}d", x.shape[1], features, 4, 2, 1)

    def dense(self, x, features):
        return self.run(x, "Linear", x.shape[1], features)

    def norm(self, x):
        return self.run(x, "BatchNorm{}d", x.shape[1])

    def relu(self, x):
        return self.run(x, "ReLU")

    def max_pool(self, x):
        return self.run(x, "MaxPool{}d", 2)

    def avg_pool(self, x):
        return self.run(x, "AvgPool{}d", 2)

    def mean(self, x):
        return self.run(x, "AdaptiveAvgPool{}d", 1).flatten(1)

    def add(self, a, b):
        return self.run(torch.stack([a, b], -1), "Sum")

    def flatten(self, x):
        return x.movedim(1, -1).flatten(1)

    def concatenate(self, a, b):
        return torch.cat([a, b], 1)


class FlaxNet:
    """Runs a `TorchNet`'s weights through stock Flax layers, and adds with a bare `+`."""

    Conv, ConvTranspose, BatchNorm = nnx.Conv, nnx.ConvTranspose, nnx.BatchNorm
    up_padding = 2

    def __init__(self, twin):
        self.twin = twin

    def __call__(self, x):
        self.weighted = (layer for layer in self.twin.layers if layer.state_dict())
        return self.twin.architecture(self, x)

    def run(self, x, kind, *args, **kwargs):
        arrays = {name: a.numpy() for name, a in next(self.weighted).state_dict().items()}
        weight = arrays["weight"]
        module = nnx.eval_shape(lambda: kind(x.shape[-1], *args, **kwargs, rngs=nnx.Rngs(0)))
        module.bias = nnx.Param(jnp.asarray(arrays["bias"]))
        if weight.ndim == 1:
            module.scale = nnx.Param(jnp.asarray(weight))
            module.mean = nnx.BatchStat(jnp.asarray(arrays["running_mean"]))
            module.var = nnx.BatchStat(jnp.asarray(arrays["running_var"]))
        else:
            module.kernel = nnx.Param(jnp.asarray(np.moveaxis(weight, (0, 1), (-1, -2))))
        return module(x)

    def conv(self, x, features, size=3, stride=1):
        window = (size,) * self.twin.rank
        return self.run(x, self.Conv, features, window, stride, padding=size // 2)

    def up(self, x, features):
        options = {"padding": self.up_padding, "transpose_kernel": True}
        return self.run(x, self.ConvTranspose, features, (4,) * self.twin.rank, 2, **options)

    def dense(self, x, features):
        return self.run(x, nnx.Linear, features)

    def norm(self, x):
        return self.run(x, self.BatchNorm, use_running_average=True)

    def max_pool(self, x):
        return nnx.max_pool(x, (2,) * self.twin.rank, (2,) * self.twin.rank)

    def avg_pool(self, x):
        return nnx.avg_pool(x, (2,) * self.twin.rank, (2,) * self.twin.rank)

    def mean(self, x):
        return x.mean(range(1, x.ndim - 1))

    def relu(self, x):
        return nnx.relu(x)

    def add(self, a, b):
        return a + b

    def flatten(self, x):
        return x.reshape(len(x), -1)

    def concatenate(self, a, b):
        return jnp.concatenate([a, b], -1)


class LayerkitNet(FlaxNet):
    Conv, ConvTranspose, BatchNorm = layerkit.Conv3D, layerkit.ConvTranspose3D, layerkit.BatchNorm
    up_padding = 1

    def max_pool(self, x):
        return layerkit.MaxPool3D(2)(x)

    def avg_pool(self, x):
        return layerkit.AvgPool3D(2)(x)


COMPOSITES = {
    "EpsilonPlus": (relevance.epsilon_plus, ()),
    "EpsilonAlpha2Beta1": (relevance.epsilon_alpha2_beta1, ()),
    "EpsilonPlusFlat": (relevance.epsilon_plus_flat, ()),
    "EpsilonAlpha2Beta1Flat": (relevance.epsilon_alpha2_beta1_flat, ()),
    "EpsilonGammaBox": (relevance.epsilon_gamma_box, (-4.0, 4.0)),
}


@functools.cache
def torch_model(architecture, rank):
    torch.manual_seed(0)
    x = torch.randn(2, 2, *(8, 4, 4) if rank == 3 else (12,) * rank, dtype=torch.float64)
    model = TorchNet(architecture, rank)
    return model, x, model(x).detach()


@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.parametrize(
    ("architecture", "rank", "library"),
    [(vgg, 2, FlaxNet), (resnet, 1, FlaxNet), (unet, 3, FlaxNet), (unet, 3, LayerkitNet)],
)
def test_matches_zennit(architecture, rank, library, name, float64):
    model, x, output = torch_model(architecture, rank)
    preset, bounds = COMPOSITES[name]
    canonizers = [zennit.canonizers.SequentialMergeBatchNorm()]
    composite = getattr(zennit.composites, name)(*bounds, canonizers=canonizers)
    start = torch.zeros_like(output)
    start[:, 1] = output[:, 1]
    with zennit.attribution.Gradient(model, composite) as attributor:
        _, expected = attributor(x, start)
    expected = expected.detach().movedim(1, -1).numpy()

    explain = functools.partial(relevance.explain, library(model), target=1, rules=preset(*bounds))
    explanation = jax.jit(explain)(x.movedim(1, -1).numpy())

    np.testing.assert_allclose(explanation.output, output.movedim(1, -1), atol=1e-10)
    assert np.abs(expected).max() > 1e-5
    np.testing.assert_allclose(
        explanation.relevance, expected, rtol=0, atol=1e-4 * np.abs(expected).max()
    )
    absorbed = sum(layer.absorbed for layer in explanation.layers)
    np.testing.assert_allclose(explanation.relevance.sum() + absorbed, explanation.start.sum())
