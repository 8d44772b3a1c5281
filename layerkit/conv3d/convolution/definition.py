"""The three convolutions in the plainest JAX: one `conv_general_dilated` each."""

import dataclasses
from typing import Any

import jax
from jax import lax

from layerkit._core.arguments import accumulator_type
from layerkit._core.dispatch import Backend
from layerkit.conv3d.geometry import Geometry

_CHANNELS_LAST = ("NDHWC", "DHWIO", "NDHWC")


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """One convolution from `x` to `y`. Its transpose and kernel gradient share the description."""

    geometry: Geometry
    groups: int
    precision: Any
    backend: Backend

    @property
    def is_exact(self) -> bool:
        """Whether each output must be the plain sum of its own terms."""
        return lax.Precision.HIGHEST in (self.precision or ())


def conv(spec: ConvSpec, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = lax.conv_general_dilated(
        x,
        kernel,
        spec.geometry.strides,
        [(axis.low, axis.high) for axis in spec.geometry],
        rhs_dilation=spec.geometry.dilation,
        dimension_numbers=_CHANNELS_LAST,
        feature_group_count=spec.groups,
        precision=spec.precision,
    )
    return add_bias(y, bias)


def transpose(spec: ConvSpec, y: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    # XLA finds cuDNN's backward-data kernel only if the reversal comes last, and the dimension
    # numbers exchange the channels. Otherwise it convolves the zeros that the stride inserts.
    if spec.groups > 1:
        kernel = swap_channels(kernel, spec.groups).swapaxes(3, 4)
    x = lax.conv_general_dilated(
        y,
        lax.rev(kernel, (0, 1, 2)),
        (1, 1, 1),
        [(axis.extent - 1 - axis.low, axis.extent - 1 - axis.reach) for axis in spec.geometry],
        lhs_dilation=spec.geometry.strides,
        rhs_dilation=spec.geometry.dilation,
        dimension_numbers=("NDHWC", "DHWOI", "NDHWC"),
        feature_group_count=spec.groups,
        precision=spec.precision,
    )
    return add_bias(x, bias)


def kernel_grad(spec: ConvSpec, x: jax.Array, dy: jax.Array) -> jax.Array:
    # `dy` slides over `x`, with the samples in the role of the channels that are summed.
    return lax.conv_general_dilated(
        x,
        dy,
        spec.geometry.dilation,
        [(axis.low, axis.reach) for axis in spec.geometry],
        rhs_dilation=spec.geometry.strides,
        dimension_numbers=("CDHWN", "IDHWO", "DHWNC"),
        batch_group_count=spec.groups,
        precision=spec.precision,
    )


def bias_grad(spec: ConvSpec, dy: jax.Array) -> jax.Array:
    return dy.sum((0, 1, 2, 3), dtype=accumulator_type(dy.dtype)).astype(dy.dtype)


def swap_channels(kernel: jax.Array, groups: int) -> jax.Array:
    """Turns a `(..., A // groups, B)` kernel into `(..., B // groups, A)`, group by group."""
    *window, rows, columns = kernel.shape
    grouped = kernel.reshape(*window, rows, groups, columns // groups)
    return grouped.swapaxes(-1, -3).reshape(*window, columns // groups, groups * rows)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + bias.reshape(1, 1, 1, 1, -1)
