"""Convolutions, pooling and a U-Net, against PyTorch and stock JAX."""

import functools
from typing import Any

import torch.nn.functional as F
from flax import linen as nn

from benchmarks import unet
from benchmarks.convolutions import convolution_row
from benchmarks.timing import Row
from benchmarks.torch_peer import VOLUME, contenders, normal
from layerkit.conv3d import max_pool3d

TEN = ("The ten convolutions",)
DENSE = (*TEN, "3³ at stride 1, 16 channels or more")
SHAPE = (4, 32, 32, 32, 32)


def max_pool(window: int) -> Any:
    return contenders(
        lambda x: max_pool3d(x, window, strides=2),
        lambda x: nn.max_pool(x, (window,) * 3, (2, 2, 2)),
        lambda x: F.max_pool3d(x, window, 2),
        normal(SHAPE),
        [VOLUME],
    )


def unet_step(batch: int, size: int) -> Any:
    weights, layouts = unet.parameters(width=16)
    models = (functools.partial(unet.forward, o) for o in (unet.LAYERKIT, unet.STOCK, unet.TORCH))
    inputs = [*normal((batch, size, size, size, 1), seed=2), *weights]
    return contenders(*models, inputs, [VOLUME, *layouts])


ROWS = [
    convolution_row(4, 32, 1, 16, groups=TEN),
    convolution_row(4, 32, 16, 16, groups=DENSE),
    convolution_row(2, 32, 32, 32, groups=DENSE),
    convolution_row(4, 16, 64, 64, groups=DENSE),
    convolution_row(8, 8, 128, 128, groups=DENSE),
    convolution_row(4, 32, 32, 64, 3, 2, groups=TEN),
    convolution_row(4, 24, 8, 16, 5, groups=TEN),
    convolution_row(2, (8, 28, 28), 48, 72, (1, 3, 3), groups=TEN),
    convolution_row(4, 16, 64, 32, 2, 2, transposed=True, padding=0, groups=TEN),
    convolution_row(4, 16, 64, 32, 4, 2, transposed=True, padding=1, groups=TEN),
    convolution_row(2, (8, 28, 28), 48, 48, depthwise=True),
    Row("max pool 2³, stride 2: 4, 32³, 32", lambda: max_pool(2)),
    Row("max pool 3³, stride 2: 4, 32³, 32", lambda: max_pool(3)),
    # Rounding flips a few ReLUs and pooling winners, and each flip moves gradients by a whole term.
    Row("U-Net step: 2, 32³, width 16", lambda: unet_step(2, 32), tolerance=0.1),
]
