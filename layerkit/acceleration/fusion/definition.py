"""The fused ops, as the plain composites that they stand for."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from layerkit._core.arguments import accumulator_type
from layerkit._graph.layers.activation import Activation
from layerkit.conv3d.convolution import gradient as convolutions
from layerkit.conv3d.convolution.definition import ConvSpec
from layerkit.norm.definition import NormSpec

Array = jax.Array


class Affine(NamedTuple):
    """`(x − centre)·gain + shift`. Each has the shape of a norm's statistics, in float32."""

    centre: Array
    gain: Array
    shift: Array


@dataclasses.dataclass(frozen=True)
class ActivateSpec:
    activation: Activation
    # Along its axes, the affine map is the same.
    norm: NormSpec


@dataclasses.dataclass(frozen=True)
class FusedSpec:
    conv: ConvSpec
    transposed: bool
    before: Activation
    after: Activation
    # Another convolution goes on with its sums. In a half type, those could overflow or cancel.
    is_partial: bool = False

    def output_type(self, x: Array) -> np.dtype:
        return accumulator_type(x.dtype) if self.is_partial else x.dtype

    @property
    def of_input(self) -> ActivateSpec:
        """The affine map of a convolution's input has a row for each sample."""
        return ActivateSpec(self.before, NormSpec((1, 2, 3), 0.0, self.conv.backend))

    @property
    def of_output(self) -> ActivateSpec:
        return ActivateSpec(self.after, NormSpec((0, 1, 2, 3), 0.0, self.conv.backend))


class Operands(NamedTuple):
    x: Array
    affine: Affine | None
    kernel: Array
    scale: Array | None
    bias: Array | None
    residual: Array | None


Specs = tuple[FusedSpec, FusedSpec]
# Computes two fused convolutions in a row. The second's `x` is None, and stands for the first's
# output.
Join = Callable[[Specs, Operands, Operands], Array]


def _mapped(spec: ActivateSpec, x: Array, affine: Affine | None) -> Array:
    z = x.astype(accumulator_type(x.dtype))
    if affine is None:
        return z
    centre, gain, shift = map(spec.norm.spread, affine)
    return (z - centre) * gain + shift


def activate(spec: ActivateSpec, x: Array, affine: Affine | None) -> Array:
    return spec.activation(_mapped(spec, x, affine)).astype(x.dtype)


def _through_activation(spec: ActivateSpec, dy: Array, x: Array, affine: Affine | None) -> Array:
    z = _mapped(spec, x, affine)
    return jax.jvp(spec.activation, [z], [dy.astype(z.dtype)])[1]


def through_activation(spec: ActivateSpec, dy: Array, x: Array, affine: Affine | None) -> Array:
    return _through_activation(spec, dy, x, affine).astype(x.dtype)


def activate_backward(spec: ActivateSpec, dy: Array, x: Array, affine: Affine | None) -> Array:
    dz = _through_activation(spec, dy, x, affine)
    return (dz if affine is None else dz * spec.norm.spread(affine.gain)).astype(x.dtype)


def gradient_sums(spec: ActivateSpec, dy: Array, x: Array, affine: Affine) -> tuple[Array, Array]:
    """`Σ dz` and `Σ dz·(x − centre)`."""
    dz, axes = _through_activation(spec, dy, x, affine), spec.norm.axes
    return dz.sum(axes), (dz * (x.astype(dz.dtype) - spec.norm.spread(affine.centre))).sum(axes)


def fused_conv(spec: FusedSpec, operands: Operands) -> Array:
    """`after(conv(before(affine(x)), kernel)·scale + bias + residual)`."""
    x, affine, kernel, scale, bias, residual = operands
    layer = convolutions.transpose if spec.transposed else convolutions.conv
    wide = accumulator_type(x.dtype)
    z = layer(spec.conv, activate(spec.of_input, x, affine).astype(wide), kernel.astype(wide), None)
    if scale is not None:
        z *= spec.of_output.norm.spread(scale)
    if bias is not None:
        z += spec.of_output.norm.spread(bias)
    return spec.after(z if residual is None else z + residual).astype(spec.output_type(x))


def kernel_grad(spec: FusedSpec, x: Array, affine: Affine | None, dy: Array) -> Array:
    volumes = activate(spec.of_input, x, affine), dy
    return convolutions.kernel_grad(spec.conv, *volumes[:: -1 if spec.transposed else 1])
