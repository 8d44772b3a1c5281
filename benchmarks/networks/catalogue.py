"""The seven networks, with their inputs and widths."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from flax import nnx
from monai.networks import blocks, nets

from benchmarks.networks import nnunet, resnet


class Size(NamedTuple):
    # The input's, in PyTorch's layout.
    shape: tuple[int, ...]
    width: int


@dataclasses.dataclass(frozen=True)
class Network:
    """`in_torch` takes the input's channels and the width. `in_jax` takes a kit before them.

    Without `in_jax`, the network comes from PyTorch through `from_torch`.
    """

    name: str
    in_torch: Callable[..., torch.nn.Module]
    full: Size
    small: Size
    in_jax: Callable[..., nnx.Module] | None = None


def segresnet(channels, width):
    return nets.SegResNet(init_filters=width, in_channels=channels, out_channels=3)


def densenet(channels, growth):
    """With blocks of 6 and 8 layers."""
    return nets.DenseNet(3, channels, 2, 2 * growth, growth, (6, 8), bn_size=4)


def mednext(channels, width):
    """Three blocks, between MedNeXt's pointwise stem and head."""
    middle = (blocks.MedNeXtBlock(width, width, 4, kernel_size=3) for _ in range(3))
    stem, head = torch.nn.Conv3d(channels, width, 1), torch.nn.Conv3d(width, 3, 1)
    return torch.nn.Sequential(stem, *middle, head)


NETWORKS = [
    Network(
        "nnU-Net",
        nnunet.in_torch,
        Size((2, 1, 48, 48, 48), 32),
        Size((2, 1, 16, 16, 16), 4),
        nnunet.in_jax,
    ),
    Network(
        "SegResNet",
        segresnet,
        Size((1, 4, 64, 64, 64), 16),
        Size((1, 4, 16, 16, 16), 8),
    ),
    Network(
        "R3D-18",
        functools.partial(resnet.in_torch, 3),
        Size((1, 3, 8, 112, 112), 64),
        Size((1, 3, 4, 48, 48), 4),
    ),
    Network(
        "DenseNet",
        densenet,
        Size((2, 1, 64, 64, 64), 32),
        Size((2, 1, 16, 16, 16), 4),
    ),
    Network(
        "MedNeXt",
        mednext,
        Size((1, 1, 48, 48, 48), 32),
        Size((1, 1, 8, 8, 8), 4),
    ),
    Network(
        "ResNet-18",
        functools.partial(resnet.in_torch, 2),
        Size((8, 3, 224, 224), 64),
        Size((2, 3, 64, 64), 4),
        resnet.in_jax,
    ),
    Network(
        "ResNet-18 in 1D",
        functools.partial(resnet.in_torch, 1),
        Size((32, 12, 2048), 64),
        Size((2, 12, 128), 4),
    ),
]
