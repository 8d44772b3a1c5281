"""The seventeen networks, with their inputs and widths."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from flax import nnx
from monai.networks import blocks, nets

from benchmarks.networks import convnext, nnunet, resnet, signals


class Size(NamedTuple):
    # The input's, in PyTorch's layout.
    shape: tuple[int, ...]
    width: int


@dataclasses.dataclass(frozen=True)
class Network:
    """`in_torch` takes the input's channels and the width. `in_jax` takes a kit before them.

    Without `in_jax`, the network comes from PyTorch through `from_torch`. With `fixes_size`,
    `in_torch` takes the input's whole shape in place of its channels.
    """

    name: str
    in_torch: Callable[..., torch.nn.Module]
    full: Size
    small: Size
    in_jax: Callable[..., nnx.Module] | None = None
    fixes_size: bool = False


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


def unetr(shape, width):
    return nets.UNETR(shape[1], 3, shape[2:], width, 24 * width, 96 * width, num_heads=6)


def swin_unetr(channels, width):
    return nets.SwinUNETR(channels, 3, feature_size=width)


def resnet50(channels, width):
    widths = [width, 2 * width, 4 * width, 8 * width]
    return nets.ResNet("bottleneck", [3, 4, 6, 3], widths, 2, channels, conv1_t_stride=2)


def efficientnet(channels, _):
    """Without dropout, whose draws the contenders would not share."""
    net = nets.EfficientNetBN("efficientnet-b0", False, in_channels=channels)
    net._dropout.p = 0.0
    for block in net.modules():
        if hasattr(block, "drop_connect_rate"):
            block.drop_connect_rate = 0.0
    return net


class ViT(nets.ViT):
    """ViT-S/16, which returns only its logits."""

    def __init__(self, shape, width):
        options = {"classification": True, "post_activation": None, "qkv_bias": True}
        super().__init__(
            shape[1], shape[2:], 16, width, 4 * width, 12, 6, spatial_dims=2, **options
        )

    def forward(self, x):
        return super().forward(x)[0]


CONVOLUTIONAL = [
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

MIXED = [
    Network(
        "UNETR", unetr, Size((1, 1, 64, 64, 64), 16), Size((1, 1, 32, 32, 32), 2), fixes_size=True
    ),
    Network("SwinUNETR", swin_unetr, Size((1, 1, 64, 64, 64), 24), Size((1, 1, 32, 64, 64), 12)),
    Network("ResNet-50", resnet50, Size((1, 3, 224, 224), 64), Size((2, 3, 64, 64), 4)),
    Network("EfficientNet-B0", efficientnet, Size((4, 3, 224, 224), 0), Size((2, 3, 64, 64), 0)),
    Network("ConvNeXt-T", convnext.in_torch, Size((2, 3, 224, 224), 96), Size((2, 3, 32, 32), 8)),
    Network("ViT-S", ViT, Size((4, 3, 224, 224), 384), Size((2, 3, 32, 32), 12), fixes_size=True),
    Network("EEGNet", signals.eegnet, Size((32, 64, 512), 8), Size((2, 4, 64), 2)),
    Network("TCN", signals.tcn, Size((16, 12, 1024), 64), Size((2, 3, 32), 4)),
    Network(
        "Convolution and LSTM",
        functools.partial(signals.ConvRecurrent, torch.nn.LSTM),
        Size((16, 12, 512), 128),
        Size((2, 3, 32), 4),
    ),
    Network(
        "Convolution and GRU",
        functools.partial(signals.ConvRecurrent, torch.nn.GRU),
        Size((1, 12, 1024), 128),
        Size((1, 3, 32), 4),
    ),
]

NETWORKS = CONVOLUTIONAL + MIXED
