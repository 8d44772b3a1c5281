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
    if spec.axes != tuple(range(len(spec.axes))):
        # Moving the axes there and back would cost more than this whole step.
        return definition.input_gradient(spec, dy, x, *terms)
    shape = (math.prod(x.shape[: len(spec.axes)]), terms[0].size)
    (dx,) = library.call(
        "norm_input_gradient",
        [jax.ShapeDtypeStruct(shape, jnp.float32)],
        dy.reshape(shape),
        x.reshape(shape),
        *terms,
    )
    return dx.reshape(x.shape)


def _reduce(
    library: Library,
    spec: NormSpec,
    kernel: str,
    data: list[Array],
    statistics: list[Array],
    mask: Array | None,
) -> list[Array]:
    """Runs a kernel that sums the columns of matrices into two statistics."""
    shape = data[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in spec.axes]
    rows, columns = (math.prod(shape[axis] for axis in axes) for axes in (spec.axes, kept))

    def as_matrix(array: Array) -> Array:
        return array.transpose(*spec.axes, *kept).reshape(rows, columns)

    results = library.call(
        kernel,
        [jax.ShapeDtypeStruct((columns,), jnp.float32)] * 2,
        *map(as_matrix, data),
        *(statistic.reshape(columns) for statistic in statistics),
        *([] if mask is None else [as_matrix(jnp.broadcast_to(mask, shape))]),
    )
    return [result.reshape([shape[axis] for axis in kept]) for result in results]
