"""Convolutions and their transposes, of one to three axes, on layerkit's kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.conv3d import conv3d, conv_transpose3d
from layerkit.interop.aten import checks
from layerkit.interop.aten.table import Array, Result, is_integer, of_each_rank, translates
from layerkit.interop.aten.volumes import from_volume, to_volume, triple

Sizes = Sequence[int]

# Up to this size of a sum's terms, the kernels' rounding in float32 stays well under a half.
_LARGEST_EXACT_SUM = 2**16

_on_kernels = functools.partial(translates, promotes=True, keeps_half=True)


def _in_any_type(function: Callable[..., Array]) -> Callable[..., Array]:
    """The kernels take real floats only."""

    @functools.wraps(function)
    def either(x: Array, weight: Array, bias: Array | None, *args: Any, **kwargs: Any) -> Array:
        def of(*operands: Any) -> Array:
            return function(*operands, *args, **kwargs)

        if is_integer(x):
            floats = jax.tree.map(lambda each: each.astype(jnp.float32), (x, weight, bias))
            is_exact = of(*jax.tree.map(jnp.abs, floats)) <= _LARGEST_EXACT_SUM
            complaint = f"a convolution of integers sums past {_LARGEST_EXACT_SUM}. Use floats."
            return checks.provided(is_exact, jnp.round(of(*floats)), complaint)
        if not jnp.iscomplexobj(x):
            return of(x, weight, bias)
        real, imaginary = (None, None) if bias is None else (bias.real, bias.imag)
        return lax.complex(
            of(x.real, weight.real, real) - of(x.imag, weight.imag, None),
            of(x.real, weight.imag, imaginary) + of(x.imag, weight.real, None),
        )

    return either


def _kernel(weight: Array) -> Array:
    """From `(A, B, *window)` to `(kd, kh, kw, B, A)`, which is right for a transposed one too."""
    kernel = jnp.moveaxis(weight, (0, 1), (-1, -2))
    return kernel.reshape((1,) * (5 - kernel.ndim) + kernel.shape)


@_on_kernels(of_each_rank("conv{}d") + " _convolution_mode")
@_in_any_type
def convolve(
    x: Array,
    weight: Array,
    bias: Array | None,
    strides: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    y = conv3d(
        to_volume(x, rank),
        _kernel(weight),
        bias,
        strides=triple(strides, rank),
        padding=padding if isinstance(padding, str) else triple(padding, rank, 0),
        kernel_dilation=triple(dilation, rank),
        feature_group_count=groups,
    )
    return from_volume(y, rank)


@_on_kernels(of_each_rank("conv_transpose{}d"))
@_in_any_type
def convolve_transposed(
    x: Array,
    weight: Array,
    bias: Array | None,
    strides: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
    *,
    result: Result,
) -> Array:
    rank = weight.ndim - 2
    volume, strides = to_volume(x, rank), triple(strides, rank)
    # Under dilation the output padding may pass a stride, as if zeros followed the input.
    extras = [n // s for n, s in zip(triple(output_padding, rank, 0), strides, strict=True)]
    if any(extras):
        volume = jnp.pad(volume, [(0, n) for n in (*[0] * (volume.ndim - 4), *extras, 0)])
    y = conv_transpose3d(
        volume,
        _kernel(weight),
        bias,
        output_size=triple(result.shape[-rank:], rank),
        strides=strides,
        padding=triple(padding, rank, 0),
        kernel_dilation=triple(dilation, rank),
        feature_group_count=groups,
    )
    return from_volume(y, rank)


@_on_kernels("convolution _convolution")
def convolve_either_way(
    x: Array,
    weight: Array,
    bias: Array | None,
    strides: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
    *_: Any,
    result: Result,
) -> Array:
    if not is_transposed:
        return convolve(x, weight, bias, strides, padding, dilation, groups)
    options = strides, padding, output_padding, groups, dilation
    return convolve_transposed(x, weight, bias, *options, result=result)
