"""The same two-level U-Net in layerkit, stock Flax and PyTorch, over one list of parameters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from flax import linen as nn

from benchmarks.torch_peer import KERNEL, VECTOR, normal
from layerkit.conv3d import conv3d, conv_transpose3d, max_pool3d
from layerkit.norm import batch_norm_train


@dataclasses.dataclass(frozen=True)
class Ops:
    conv: Callable[..., Any]
    norm: Callable[..., Any]
    relu: Callable[..., Any]
    pool: Callable[..., Any]
    up: Callable[..., Any]
    join: Callable[..., Any]


_CHANNELS_LAST = ("NDHWC", "DHWIO", "NDHWC")

LAYERKIT = Ops(
    conv3d,
    lambda x, scale, bias: batch_norm_train(x, scale, bias)[0],
    jax.nn.relu,
    lambda x: max_pool3d(x, 2),
    lambda x, kernel: conv_transpose3d(x, kernel, strides=2),
    lambda *parts: jnp.concatenate(parts, -1),
)
STOCK = dataclasses.replace(
    LAYERKIT,
    conv=lambda x, kernel: jax.lax.conv_general_dilated(
        x, kernel, (1, 1, 1), "SAME", dimension_numbers=_CHANNELS_LAST
    ),
    norm=lambda x, scale, bias: jax.nn.standardize(x, (0, 1, 2, 3)) * scale + bias,
    pool=lambda x: nn.max_pool(x, (2, 2, 2), (2, 2, 2)),
    up=lambda x, kernel: jax.lax.conv_transpose(
        x, kernel, (2, 2, 2), "VALID", dimension_numbers=_CHANNELS_LAST, transpose_kernel=True
    ),
)
TORCH = Ops(
    lambda x, kernel: F.conv3d(x, kernel, padding=1),
    lambda x, scale, bias: F.batch_norm(x, None, None, scale, bias, training=True),
    torch.relu_,
    lambda x: F.max_pool3d(x, 2),
    lambda x, kernel: F.conv_transpose3d(x, kernel, stride=2),
    lambda *parts: torch.cat(parts, 1),
)


def parameters(width: int) -> tuple[list[np.ndarray], list[Sequence[int]]]:
    """The arrays in the order of their use, and their layouts. Batch norm makes biases useless."""

    def block(inputs: int, outputs: int) -> list[tuple[int, ...]]:
        return [(3, 3, 3, inputs, outputs), (outputs,), (outputs,)]

    wide = 2 * width
    shapes = [
        *block(1, width), *block(width, width), *block(width, wide), *block(wide, wide),
        (2, 2, 2, width, wide), *block(wide, width), *block(width, width),
    ]  # fmt: skip
    return normal(*shapes), [KERNEL if len(shape) == 5 else VECTOR for shape in shapes]


def forward(ops: Ops, x: Any, *arrays: Any) -> Any:
    weights = iter(arrays)

    def two_blocks(x: Any) -> Any:
        for _ in range(2):
            x = ops.relu(ops.norm(ops.conv(x, next(weights)), next(weights), next(weights)))
        return x

    skip = two_blocks(x)
    bottom = two_blocks(ops.pool(skip))
    return two_blocks(ops.join(skip, ops.up(bottom, next(weights))))
