"""Convolutions, pooling, norms and a U-Net, against PyTorch and stock JAX."""

import functools
from typing import Any

import jax
import torch.nn.functional as F
from flax import linen as nn

from benchmarks import unet
from benchmarks.convolutions import convolution_row
from benchmarks.timing import Row
from benchmarks.torch_peer import VECTOR, VOLUME, jax_step, normal, torch_steps
from layerkit.conv3d import max_pool3d
from layerkit.norm import group_norm

TEN = ("The ten convolutions",)
DENSE = (*TEN, "3³ at stride 1, 16 channels or more")
SHAPE = (4, 32, 32, 32, 32)


def contenders(ours: Any, stock: Any, torch: Any, inputs: Any, layouts: Any) -> Any:
    (cotangent,) = normal(jax.eval_shape(ours, *inputs).shape, seed=1)
    peers = torch_steps(torch, inputs, layouts, cotangent)
    return jax_step(ours, inputs, cotangent), peers | {"JAX": jax_step(stock, inputs, cotangent)}


def max_pool(window: int) -> Any:
    return contenders(
        lambda x: max_pool3d(x, window, strides=2),
        lambda x: nn.max_pool(x, (window,) * 3, (2, 2, 2)),
        lambda x: F.max_pool3d(x, window, 2),
        normal(SHAPE),
        [VOLUME],
    )


def batch_norm() -> Any:
    inputs = normal(SHAPE, SHAPE[-1:], SHAPE[-1:])
    norms = (ops.norm for ops in (unet.LAYERKIT, unet.STOCK, unet.TORCH))
    return contenders(*norms, inputs, [VOLUME, VECTOR, VECTOR])


def grouped_norm(shape: tuple[int, ...], groups: int) -> Any:
    def stock(x: Any, scale: Any, bias: Any) -> Any:
        return nn.GroupNorm(groups).apply({"params": {"scale": scale, "bias": bias}}, x)

    def by_group(x: Any, scale: Any, bias: Any) -> Any:
        return F.group_norm(x, groups, scale, bias, 1e-6)

    def by_instance(x: Any, scale: Any, bias: Any) -> Any:
        return F.instance_norm(x, weight=scale, bias=bias, eps=1e-6)

    case = normal(shape, shape[-1:], shape[-1:]), [VOLUME, VECTOR, VECTOR]
    ours, peers = contenders(
        functools.partial(group_norm, num_groups=groups), stock, by_group, *case
    )
    if groups == shape[-1]:
        others = torch_steps(by_instance, *case, *normal(shape, seed=1))
        peers |= {f"{name} instance_norm": peer for name, peer in others.items()}
    return ours, peers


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
    Row("batch norm: 4, 32³, 32", batch_norm),
    Row("group norm, 8 groups: 4, 32³, 32", lambda: grouped_norm(SHAPE, 8)),
    Row("instance norm: 2, 48³, 32", lambda: grouped_norm((2, 48, 48, 48, 32), 32)),
    Row("instance norm: 1, 21×37×29, 108", lambda: grouped_norm((1, 21, 37, 29, 108), 108)),
    # Rounding flips a few ReLUs and pooling winners, and each flip moves gradients by a whole term.
    Row("U-Net step: 2, 32³, width 16", lambda: unet_step(2, 32), tolerance=0.1),
]
