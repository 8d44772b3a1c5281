"""Normalisation as calls of the C++ kernels in `csrc/norm`.

The forward pass's last step, the scale and shift, is left to XLA. It fuses that with the activation
after it, which saves a pass and an array.
"""

import math

import jax
import jax.numpy as jnp

from layerkit._core.native import Library
from layerkit.norm import definition
from layerkit.norm.definition import NormSpec

Array = jax.Array


def moments(library: Library, spec: NormSpec, x: Array, mask: Array | None) -> list[Array]:
    return _reduce(library, spec, "moments", [x], [], mask)


def gradient_sums(
    library: Library, spec: NormSpec, dy: Array, x: Array, mean: Array, mask: Array | None
) -> list[Array]:
    return _reduce(library, spec, "gradient_sums", [dy, x], [mean], mask)


def input_gradient(library: Library, spec: NormSpec, dy: Array, x: Array, *terms: Array) -> Array:
    order, shape = _as_matrices(spec, x)
    if order != sorted(order):
        # Moving the axes there and back would cost more than this whole step.
        return definition.input_gradient(spec, dy, x, *terms)
    (dx,) = library.call(
        "norm_input_gradient",
        [jax.ShapeDtypeStruct(shape, jnp.float32)],
        dy.reshape(shape),
        x.reshape(shape),
        *terms,
    )
    return dx.reshape(x.shape)


def _as_matrices(spec: NormSpec, x: Array) -> tuple[list[int], tuple[int, ...]]:
    """The order of axes and the shape `(samples, rows, columns)` in which rows are reduced."""
    kept = [axis for axis in range(x.ndim) if axis not in spec.axes]
    # The last kept axis always counts as columns, since vectors run along those.
    leading = [axis for axis in kept[:-1] if axis < min(spec.axes, default=x.ndim)]
    parts = leading, spec.axes, kept[len(leading) :]
    order = [axis for part in parts for axis in part]
    return order, tuple(math.prod(x.shape[axis] for axis in part) for part in parts)


def _reduce(
    library: Library,
    spec: NormSpec,
    kernel: str,
    data: list[Array],
    statistics: list[Array],
    mask: Array | None,
) -> list[Array]:
    """Runs a kernel that sums the columns of matrices into two statistics."""
    x = data[0]
    order, shape = _as_matrices(spec, x)

    def as_matrices(array: Array) -> Array:
        return jnp.broadcast_to(array, x.shape).transpose(order).reshape(shape)

    result = jax.ShapeDtypeStruct(definition.kept_shape(x, spec.axes), jnp.float32)
    masks = [] if mask is None else [as_matrices(mask)]
    inputs = *map(as_matrices, data), *statistics, *masks
    return list(library.call(kernel, [result, result], *inputs, options=[spec.group_size]))
