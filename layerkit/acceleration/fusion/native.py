"""The fused ops as calls of the C++ kernels in `csrc/conv` and `csrc/norm`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.native import Library, Options, float_bits
from layerkit._graph.layers.activation import Activation
from layerkit.acceleration.fusion.definition import (
    ActivateSpec,
    Affine,
    FusedSpec,
    Operands,
)
from layerkit.conv3d.convolution import native as convolutions

Array = jax.Array


class Expansion(NamedTuple):
    """A pointwise convolution between a kernel's prologue and its own convolution."""

    kernel: Array
    bias: Array | None
    activation: Activation


def fused_conv(
    library: Library, spec: FusedSpec, operands: Operands, expansion: Expansion | None = None
) -> Array:
    x, affine, kernel, scale, bias, residual = operands
    shape = convolutions.output_shape(spec.conv, x, kernel, transposed=spec.transposed)
    if spec.is_partial and residual is not None:
        # The kernel adds no half type to an output in float32.
        residual = residual.astype(spec.output_type(x))
    of_samples = _present(x, _stacked(affine), residual)
    packed, of_weights = convolutions.weights(
        library, spec.conv, x, kernel, transposed=spec.transposed
    )
    options = {
        **of_weights,
        **_prologue("input", spec.before, affine),
        **_named("output_activation", spec.after),
        "has_residual": residual is not None,
        "has_bias": bias is not None,
        "has_scale": scale is not None,
    }
    widening = []
    if expansion:
        zeros = jnp.zeros(expansion.kernel.shape[-1], jnp.float32)
        widening = [expansion.kernel, zeros if expansion.bias is None else expansion.bias]
        options |= {"has_expansion": True, **_named("expansion_activation", expansion.activation)}
    return library.call(
        "conv_transpose" if spec.transposed else "conv",
        [jax.ShapeDtypeStruct(shape, spec.output_type(x))],
        *of_samples,
        *widening,
        *_present(kernel, bias, scale, *packed),
        options=options,
        sample_inputs=len(of_samples),
    )[0]


def kernel_grad(
    library: Library, spec: FusedSpec, x: Array, affine: Affine | None, dy: Array
) -> Array:
    """A transposed convolution's input takes the place of a convolution's output."""
    stacked = _present(_stacked(affine))
    if spec.transposed:
        prologue = _prologue("dy", spec.before, affine)
        return convolutions.kernel_grad(library, spec.conv, dy, x, ((), stacked), prologue)
    prologue = _prologue("x", spec.before, affine)
    return convolutions.kernel_grad(library, spec.conv, x, dy, (stacked, ()), prologue)


def activate(library: Library, spec: ActivateSpec, x: Array, affine: Affine | None) -> Array:
    return _on_matrices(library, "activate", spec, [x], affine)[0].reshape(x.shape)


def through_activation(
    library: Library, spec: ActivateSpec, dy: Array, x: Array, affine: Affine | None
) -> Array:
    return _on_matrices(library, "through_activation", spec, [dy, x], affine)[0].reshape(x.shape)


def gradient_sums(
    library: Library, spec: ActivateSpec, dy: Array, x: Array, affine: Affine
) -> list[Array]:
    sums = _on_matrices(library, "activated_gradient_sums", spec, [dy, x], affine)
    return [each.reshape(-1, *affine.gain.shape).sum(0) for each in sums]


def _on_matrices(
    library: Library, kernel: str, spec: ActivateSpec, arrays: list[Array], affine: Affine | None
) -> list[Array]:
    """Calls a kernel on `(samples, rows, columns)`. The norm's axes are neighbours: the rows."""
    x, axes = arrays[-1], spec.norm.axes
    columns = math.prod(x.shape[axes[-1] + 1 :]) if affine else 1
    samples = math.prod(x.shape[: axes[0]]) if affine else 1
    # Where all samples share the map, each device's part counts as one.
    parts = math.gcd(x.shape[0], library.devices) if samples == 1 else 1
    identity = [np.full((1, 1), value, np.float32) for value in (0, 1, 0)]
    statistic = jax.ShapeDtypeStruct((samples * parts, columns), np.float32)
    inputs = [array.reshape(samples * parts, -1, columns) for array in arrays]
    inputs += [
        jnp.broadcast_to(each.reshape(samples, columns), statistic.shape)
        for each in affine or identity
    ]
    is_sum = kernel.endswith("sums")
    results = [statistic] * 2 if is_sum else [jax.ShapeDtypeStruct(inputs[0].shape, x.dtype)]
    batch_axes = [0] * len(inputs), [0] * len(results)
    options = _named("activation", spec.activation)
    return list(library.call(kernel, results, *inputs, options=options, batch_axes=batch_axes))


def _present(*arrays: Array | None) -> list[Array]:
    return [array for array in arrays if array is not None]


def _stacked(affine: Affine | None) -> Array | None:
    return None if affine is None else jnp.stack(affine, 1)


def _prologue(volume: str, activation: Activation, affine: Affine | None) -> Options:
    return {
        f"{volume}_has_affine": affine is not None,
        **_named(f"{volume}_activation", activation),
    }


def _named(name: str, activation: Activation) -> Options:
    slopes = float_bits(activation.slope, activation.slope_at_zero)
    return {name: activation.kind, f"{name}_slopes": slopes}
