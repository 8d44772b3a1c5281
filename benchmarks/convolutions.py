"""A benchmark row for any convolution."""

import functools
from typing import Any

import jax
import numpy as np
import torch.nn.functional as F

from benchmarks.timing import Row
from benchmarks.torch_peer import KERNEL, VECTOR, VOLUME, jax_step, normal, torch_steps
from layerkit.conv3d import conv3d, conv_transpose3d

Size = int | tuple[int, int, int]


def triple(size: Size) -> tuple[int, ...]:
    return tuple(np.broadcast_to(size, 3).tolist())


def label(size: Size) -> str:
    return f"{size}³" if isinstance(size, int) else "×".join(map(str, size))


def convolution_row(
    batch: int,
    size: Size,
    inputs: int,
    outputs: int,
    window: Size = 3,
    strides: Size = 1,
    *,
    transposed: bool = False,
    depthwise: bool = False,
    padding: int | None = None,
    prefix: str = "",
    groups: tuple[str, ...] = (),
    with_stock_jax: bool = True,
) -> Row:
    """Padding is half the window, unless given."""
    pads = tuple(length // 2 for length in triple(window)) if padding is None else (padding,) * 3
    count = inputs if depthwise else 1
    channels = (outputs, inputs) if transposed else (inputs // count, outputs)
    options = {"strides": strides, "padding": pads, "feature_group_count": count}

    def stock(x: Any, kernel: Any, bias: Any) -> Any:
        numbers = {"dimension_numbers": ("NDHWC", "DHWIO", "NDHWC")}
        if transposed:
            pairs = [(k - 1 - p,) * 2 for k, p in zip(triple(window), pads, strict=True)]
            return bias + jax.lax.conv_transpose(
                x, kernel, triple(strides), pairs, transpose_kernel=True, **numbers
            )
        pairs = [(pad, pad) for pad in pads]
        return bias + jax.lax.conv_general_dilated(
            x, kernel, triple(strides), pairs, feature_group_count=count, **numbers
        )

    def build() -> Any:
        ours = functools.partial(conv_transpose3d if transposed else conv3d, **options)
        theirs = functools.partial(
            F.conv_transpose3d if transposed else F.conv3d,
            stride=strides,
            padding=pads,
            groups=count,
        )
        args = normal((batch, *triple(size), inputs), (*triple(window), *channels), (outputs,))
        (cotangent,) = normal(jax.eval_shape(ours, *args).shape, seed=1)
        peers = torch_steps(theirs, args, (VOLUME, KERNEL, VECTOR), cotangent)
        if with_stock_jax:
            peers["JAX"] = jax_step(stock, args, cotangent)
        return jax_step(ours, args, cotangent), peers

    kind = "transposed" if transposed else "depthwise" if depthwise else "conv"
    stride = "" if strides == 1 else f", stride {label(strides).rstrip('³')}"
    name = f"{prefix}{kind} {label(window)}{stride}: {batch}, {label(size)}, {inputs}→{outputs}"
    return Row(name, build, groups)
