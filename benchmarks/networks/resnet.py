"""ResNet-18 for signals, images and videos.

The last is R3D-18: its stem spans three frames and keeps them all, and no pool follows it.
"""

import numpy as np
from flax import nnx
from torch import nn

from benchmarks.networks.kits import global_mean

# By the number of spatial axes: PTB-XL's diagnoses, ImageNet's classes and Kinetics' actions.
CLASSES = {1: 71, 2: 1000, 3: 400}
STEMS = {1: (7, 2), 2: (7, 2), 3: ((3, 7, 7), (1, 2, 2))}


def _blocks(width):
    """The input channels, output channels and stride of each."""
    yield from [(width, width, 1)] * 2
    for outputs in (2 * width, 4 * width, 8 * width):
        yield from [(outputs // 2, outputs, 2), (outputs, outputs, 1)]


class TorchBlock(nn.Module):
    def __init__(self, unit, inputs, outputs, stride):
        super().__init__()
        first, second = unit(inputs, outputs, 3, stride), unit(outputs, outputs, 3, 1)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def in_torch(axes, channels, width):
    names = "Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool"
    conv, norm, max_pool, mean = (getattr(nn, f"{name}{axes}d") for name in names)

    def unit(inputs, outputs, size, stride):
        padding = (np.array(size) // 2).tolist()
        layer = conv(inputs, outputs, size, stride, padding, bias=False)
        return nn.Sequential(layer, norm(outputs))

    return nn.Sequential(
        unit(channels, width, *STEMS[axes]),
        nn.ReLU(inplace=True),
        max_pool(3, 2, padding=1) if axes < 3 else nn.Identity(),
        *(TorchBlock(unit, *block) for block in _blocks(width)),
        nn.Sequential(mean(1), nn.Flatten()),
        nn.Linear(8 * width, CLASSES[axes]),
    )


class Block(nnx.Module):
    def __init__(self, unit, inputs, outputs, stride):
        first, second = unit(inputs, outputs, 3, stride), unit(outputs, outputs, 3, 1)
        self.branch = nnx.Sequential(first, nnx.relu, second)
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nnx.identity

    def __call__(self, x):
        return nnx.relu(self.branch(x) + self.shortcut(x))


def in_jax(kit, channels, width):
    def unit(inputs, outputs, size, stride):
        layer = kit.conv(inputs, outputs, size, stride, bias=False)
        return nnx.Sequential(layer, kit.batch_norm(outputs))

    return nnx.Sequential(
        unit(channels, width, *STEMS[kit.axes]),
        nnx.relu,
        kit.max_pool(3, 2, padding=1) if kit.axes < 3 else nnx.identity,
        *(Block(unit, *block) for block in _blocks(width)),
        global_mean,
        nnx.Linear(8 * width, CLASSES[kit.axes], rngs=kit.rngs),
    )
