"""What the NNX and the Linen convolutions both do with their parameters, free of Flax."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.arguments import Size, Triple
from layerkit._core.dispatch import Implementation
from layerkit.conv3d import geometry
from layerkit.conv3d.convolution import checks, definition
from layerkit.conv3d.convolution.checks import Options


class Settings(Protocol):
    kernel_size: Any
    strides: Any
    padding: Any
    kernel_dilation: Any
    feature_group_count: int
    mask: Any
    dtype: DTypeLike | None
    precision: Any
    implementation: Implementation


class TransposeSettings(Settings, Protocol):
    transpose_kernel: bool
    output_padding: Any


def check_options(op: str, layer: Settings) -> Options:
    return Options.check(
        op,
        # Flax's modules take None for 1.
        1 if layer.strides is None else layer.strides,
        layer.padding,
        1 if layer.kernel_dilation is None else layer.kernel_dilation,
        layer.feature_group_count,
        layer.precision,
        layer.implementation,
        extra_modes=tuple(checks.PAD_MODES) if op == "Conv3D" else (),
    )


def kernel_shape(
    op: str, layer: Settings, in_features: int, out_features: int, *, swapped: bool = False
) -> tuple[int, ...]:
    """Checks a layer's settings, and returns the shape of its kernel."""
    groups = check_options(op, layer).groups
    features = {
        "in_features": arguments.integer(op, "in_features", in_features),
        "out_features": arguments.integer(op, "out_features", out_features),
    }
    checks.check_groups(op, groups, features)
    rows, columns = reversed(features.values()) if swapped else features.values()
    shape = (*arguments.triple(op, "kernel_size", layer.kernel_size), rows // groups, columns)
    if layer.mask is not None and arguments.as_array(op, "mask", layer.mask).shape != shape:
        raise ValueError(
            f"{op}: mask has shape {layer.mask.shape}. Pass one shaped like the kernel, {shape}."
        )
    return shape


def conv(layer: Settings, x: ArrayLike, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    options = check_options("Conv3D", layer)
    return checks.conv(options, *_operands(options, layer, x, kernel, bias))


def conv_transpose(
    layer: TransposeSettings,
    x: ArrayLike,
    kernel: jax.Array,
    bias: jax.Array | None,
    output_size: Size | None,
) -> jax.Array:
    options = check_options("ConvTranspose3D", layer)
    x, kernel, bias = _operands(options, layer, x, kernel, bias)
    if not layer.transpose_kernel:
        kernel = definition.swap_channels(jnp.flip(kernel, (0, 1, 2)), options.groups)
    if output_size is None:
        options = _with_default_size(options, layer, x.shape[-4:-1], kernel.shape[:3])
    return checks.transpose(options, x, kernel, bias, output_size)


def check_output_padding(layer: TransposeSettings) -> Triple:
    options = check_options("ConvTranspose3D", layer)
    extra = arguments.triple(options.op, "output_padding", layer.output_padding, minimum=0)
    if any(extra) and options.padding == "SAME":
        raise ValueError(
            f"{options.op}: output_padding is {extra}, but padding 'SAME' already fixes the size. "
            "Pass numeric padding, or pass output_size to the call."
        )
    limits = tuple(map(max, options.strides, options.dilation))
    if any(amount >= limit for amount, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"{options.op}: output_padding is {extra}. It must be less than the larger of "
            f"strides and kernel_dilation, {limits}."
        )
    return extra


def _with_default_size(
    options: Options, layer: TransposeSettings, size: tuple[int, ...], window: tuple[int, ...]
) -> Options:
    """Options that give Flax's output size for a named padding, and PyTorch's for numbers."""
    extra = check_output_padding(layer)
    if options.padding == "SAME":
        return options
    pads = []
    for index, stride in enumerate(options.strides):
        span = geometry.extent(window[index], options.dilation[index])
        low, high = geometry.axis_pads(options.padding, index, size[index], span, stride)
        gap = max(stride - span, 0) if options.padding == "VALID" else 0
        # Less padding at the end, even below zero, makes the smallest output that much longer.
        pads.append((low, high - max(extra[index], gap)))
    return dataclasses.replace(options, padding=tuple(pads))


def _operands(
    options: Options, layer: Settings, x: ArrayLike, kernel: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    if layer.mask is not None:
        kernel = kernel * arguments.as_array(options.op, "mask", layer.mask).astype(kernel.dtype)
    return checks.operands(options.op, x, kernel, bias, options.groups, dtype=layer.dtype)
