"""Batch, group and instance norm, against PyTorch and stock JAX."""

import functools
from typing import Any

import numpy as np
import torch.nn.functional as F
from flax import linen as nn

from benchmarks import unet
from benchmarks.convolutions import Size, label, triple
from benchmarks.timing import Row
from benchmarks.torch_peer import VECTOR, VOLUME, contenders, normal
from layerkit import accelerate
from layerkit.norm import group_norm


def in_groups(groups: int) -> tuple[Any, Any, Any]:
    def stock(x: Any, scale: Any, bias: Any) -> Any:
        return nn.GroupNorm(groups).apply({"params": {"scale": scale, "bias": bias}}, x)

    def theirs(x: Any, scale: Any, bias: Any) -> Any:
        # F.instance_norm takes twice as long as this does with a group for each channel.
        return F.group_norm(x, groups, scale, bias, 1e-6)

    return functools.partial(group_norm, num_groups=groups), stock, theirs


def with_relu(norms: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Stock Flax under `accelerate` is ours, since that is what fuses the two."""
    _, stock, theirs = norms

    def both(*args: Any) -> Any:
        return nn.relu(stock(*args))

    return accelerate(both), both, lambda *args: theirs(*args).relu_()


def norm_row(
    kind: str, batch: int, size: Size, channels: int, norms: Any, relu: bool = False
) -> Row:
    def build() -> Any:
        inputs = normal((batch, *triple(size), channels), (channels,), (channels,))
        if not relu:
            return contenders(*norms, inputs, [VOLUME, VECTOR, VECTOR])
        # Rounding may put an entry at the kink on either side, so those have no gradient.
        is_clear = np.abs(norms[0](*inputs)) > 1e-3
        return contenders(*with_relu(norms), inputs, [VOLUME, VECTOR, VECTOR], is_clear)

    return Row(f"{kind}: {batch}, {label(size)}, {channels}", build)


ROWS = [
    norm_row("batch norm", 4, 32, 32, (unet.LAYERKIT.norm, unet.STOCK.norm, unet.TORCH.norm)),
    norm_row("group norm, 8 groups", 4, 32, 32, in_groups(8)),
    norm_row("instance norm", 2, 48, 32, in_groups(32)),
    norm_row("instance norm", 1, (21, 37, 29), 108, in_groups(108)),
    norm_row("group norm and ReLU", 4, 32, 32, in_groups(8), relu=True),
    norm_row("instance norm and ReLU", 2, 48, 32, in_groups(32), relu=True),
    norm_row("instance norm and ReLU", 1, (21, 37, 29), 108, in_groups(108), relu=True),
]
