"""The seven networks, with their inputs and widths."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from flax import nnx

from benchmarks.networks import densenet, mednext, nnunet, resnet, segresnet


class Size(NamedTuple):
    # The input's, in PyTorch's layout.
    shape: tuple[int, ...]
    width: int


@dataclasses.dataclass(frozen=True)
class Network:
    """`in_torch` takes the input's channels and the width. `in_jax` takes a kit before them."""

    name: str
    in_torch: Callable[..., torch.nn.Module]
    in_jax: Callable[..., nnx.Module]
    full: Size
    small: Size


NETWORKS = [
    Network(
        "nnU-Net",
        nnunet.in_torch,
        nnunet.in_jax,
        Size((2, 1, 48, 48, 48), 32),
        Size((2, 1, 16, 16, 16), 4),
    ),
    Network(
        "SegResNet",
        segresnet.in_torch,
        segresnet.in_jax,
        Size((1, 4, 64, 64, 64), 16),
        Size((1, 4, 16, 16, 16), 8),
    ),
    Network(
        "R3D-18",
        functools.partial(resnet.in_torch, 3),
        resnet.in_jax,
        Size((1, 3, 8, 112, 112), 64),
        Size((1, 3, 4, 48, 48), 4),
    ),
    Network(
        "DenseNet",
        densenet.in_torch,
        densenet.in_jax,
        Size((2, 1, 64, 64, 64), 32),
        Size((2, 1, 16, 16, 16), 4),
    ),
    Network(
        "MedNeXt",
        mednext.in_torch,
        mednext.in_jax,
        Size((1, 1, 48, 48, 48), 32),
        Size((1, 1, 8, 8, 8), 4),
    ),
    Network(
        "ResNet-18",
        functools.partial(resnet.in_torch, 2),
        resnet.in_jax,
        Size((8, 3, 224, 224), 64),
        Size((2, 3, 64, 64), 4),
    ),
    Network(
        "ResNet-18 in 1D",
        functools.partial(resnet.in_torch, 1),
        resnet.in_jax,
        Size((32, 12, 2048), 64),
        Size((2, 12, 128), 4),
    ),
]
