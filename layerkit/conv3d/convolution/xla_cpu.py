"""The three convolutions in plain JAX, in the forms that XLA's CPU backend runs fastest.

They serve where the native kernels cannot: without a compiler, in float64, and across devices.
XLA is slow at 3D and grouped convolutions, and multiplies the zeros that a stride inserts. Where
nothing is gained, these call the definition.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit.conv3d.convolution import definition
from layerkit.conv3d.convolution.definition import ConvSpec
from layerkit.conv3d.geometry import Axis, Geometry

Array = jax.Array

# More taps than this would take longer to compile, one by one, than they save.
_MOST_UNROLLED_TAPS = 128
# Below so many channels, a 2D convolution gains from having the depth taps as channels too. Above,
# three 2D convolutions of a large volume take twice as long as one in 3D.
_FEW_CHANNELS = 16
# From so many channels on, XLA's own kernel gradient is as fast as matrix products.
_MANY_CHANNELS = 64


def conv(spec: ConvSpec, x: Array, kernel: Array, bias: Array | None) -> Array:
    """Shifted copies if it is depthwise, and else a 2D convolution for each tap in depth."""
    geometry = spec.geometry
    if _is_depthwise(spec, x, kernel) and math.prod(geometry.window) <= _MOST_UNROLLED_TAPS:
        padded, weights = _pad(geometry, x), kernel[..., None, None, None, None, 0, :]
        terms = [_under_tap(geometry, padded, t) * weights[t] for t in np.ndindex(geometry.window)]
        return definition.add_bias(sum(terms[1:], terms[0]), bias)
    depth = geometry.axes[0]
    most_taps = _MOST_UNROLLED_TAPS if x.shape[-1] <= _FEW_CHANNELS else 2
    if spec.groups > 1 or depth.stride > 1 or depth.window > most_taps:
        return definition.conv(spec, x, kernel, bias)

    padded = _pad(geometry, x)
    planes = [
        padded[:, tap * depth.dilation :][:, : depth.output_size] for tap in range(depth.window)
    ]
    kernels = list(kernel)
    if x.shape[-1] < _FEW_CHANNELS:
        planes, kernels = [jnp.concatenate(planes, -1)], [jnp.concatenate(kernels, -2)]
    terms = [
        lax.conv_general_dilated(
            lax.collapse(plane, 0, 2),
            weights,
            geometry.strides[1:],
            "VALID",
            rhs_dilation=geometry.dilation[1:],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=spec.precision,
        )
        for plane, weights in zip(planes, kernels, strict=True)
    ]
    y = sum(terms[1:], terms[0]).reshape(x.shape[0], *geometry.output_size, kernel.shape[-1])
    return definition.add_bias(y, bias)


def transpose(spec: ConvSpec, y: Array, kernel: Array, bias: Array | None) -> Array:
    """By phases, so that no inserted zero is multiplied."""
    if any(axis.stride > 1 and axis.dilation > 1 for axis in spec.geometry):
        return definition.transpose(spec, y, kernel, bias)
    if all(axis.window % axis.stride == 0 for axis in spec.geometry):
        return _by_phases(spec, y, kernel, bias)
    # Zeros fill up the phases that have fewer taps. They would carry a NaN or an infinity to
    # voxels that it does not reach.
    forms = (functools.partial(form, spec) for form in (_by_phases, definition.transpose))
    return lax.cond(_all_finite(y), *forms, y, kernel, bias)


@jax.custom_batching.custom_vmap
def _all_finite(x: Array) -> Array:
    return jnp.isfinite(x).all()


# One answer serves all that `vmap` maps. With an answer for each, `cond` would run both branches.
_all_finite.def_vmap(lambda _size, _is_mapped, x: (_all_finite(x), False))


def _by_phases(spec: ConvSpec, y: Array, kernel: Array, bias: Array | None) -> Array:
    """The transpose as one convolution at stride 1, with an output channel for each phase."""
    geometry, strides = spec.geometry, spec.geometry.strides
    fills = [(0, -axis.window % axis.stride) for axis in geometry]
    # Tap `t` serves the phase `t % stride`, as its tap `t // stride`.
    kernel = definition.swap_channels(jnp.pad(kernel, [*fills, (0, 0), (0, 0)]), spec.groups)
    taps = [size // stride for size, stride in zip(kernel.shape[:3], strides, strict=True)]
    inputs, outputs = kernel.shape[3:]
    kernel = kernel.reshape(*np.ravel([taps, strides], "F"), inputs, outputs)
    kernel = jnp.flip(kernel.transpose(0, 2, 4, 6, 7, 1, 3, 5), (0, 1, 2))

    axes = []
    for axis, count in zip(geometry, taps, strict=True):
        first, end = axis.low // axis.stride, -(-(axis.low + axis.size) // axis.stride)
        low = (count - 1) * axis.dilation - first
        axes.append(
            Axis(
                axis.output_size, end - first, count, 1, axis.dilation, low, end - axis.output_size
            )
        )
    dense = dataclasses.replace(spec, geometry=Geometry(tuple(axes)))
    phases = conv(dense, y, kernel.reshape(*taps, inputs, -1), None)

    batch, *size, _ = phases.shape
    x = phases.reshape(batch, *size, outputs, *strides).transpose(0, 1, 5, 2, 6, 3, 7, 4)
    x = x.reshape(batch, *np.multiply(size, strides), outputs)
    depth, height, width = (slice(a.low % a.stride, a.low % a.stride + a.size) for a in geometry)
    return definition.add_bias(x[:, depth, height, width], bias)


def kernel_grad(spec: ConvSpec, x: Array, dy: Array) -> Array:
    """One product over all voxels for each tap."""
    geometry, is_depthwise = spec.geometry, _is_depthwise(spec, x, dy)
    inputs, outputs = x.shape[-1] // spec.groups, dy.shape[-1] // spec.groups
    if min(inputs, outputs) >= _MANY_CHANNELS and geometry.strides == (1, 1, 1):
        return definition.kernel_grad(spec, x, dy)
    padded, voxels = _pad(geometry, x), math.prod(dy.shape[:-1])
    columns = dy.reshape(voxels, spec.groups, outputs).transpose(1, 2, 0)

    def of_tap(tap: Array) -> Array:
        under = _under_tap(geometry, padded, tap)
        if is_depthwise:
            return (under * dy).sum((0, 1, 2, 3))
        rows = under.reshape(voxels, spec.groups, inputs)
        return jnp.einsum("gov,vgi->goi", columns, rows, precision=spec.precision).transpose(
            2, 0, 1
        )

    taps = jnp.asarray(list(np.ndindex(geometry.window)))
    return lax.map(of_tap, taps).reshape(*geometry.window, inputs, dy.shape[-1])


def _is_depthwise(spec: ConvSpec, x: Array, output: Array) -> bool:
    return x.shape[-1] == output.shape[-1] == spec.groups


def _pad(geometry: Geometry, x: Array) -> Array:
    pads = [(0, 0, 0), *((axis.low, axis.reach, 0) for axis in geometry), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), pads)


def _under_tap(geometry: Geometry, padded: Array, tap: Array | tuple[int, ...]) -> Array:
    """The voxel under one tap of every window."""
    for index, axis in enumerate(geometry):
        span = (axis.output_size - 1) * axis.stride + 1
        padded = lax.dynamic_slice_in_dim(padded, tap[index] * axis.dilation, span, index + 1)
    return lax.slice(padded, (0,) * 5, padded.shape, (1, *geometry.strides, 1))
