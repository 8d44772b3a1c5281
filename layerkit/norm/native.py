"""Normalisation as calls of the C++ kernels in `csrc/norm`.

The forward pass's last step, the scale and shift, is left to XLA. It fuses that with the activation
after it, which saves a pass and an array.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerkit._core.native import Library
from layerkit.norm import definition
from layerkit.norm.definition import NormSpec

Array = jax.Array


def moments(library: Library, spec: NormSpec, x: Array, mask: Array | None) -> list[Array]:
    matrices = _Matrices.of(library, spec, x)
    masks = [] if mask is None else [matrices.data(mask)]
    inputs = [matrices.data(x), *masks]
    mean, var = _call(
        library, "moments", [matrices.statistic_type] * 2, inputs, group_size=spec.group_size
    )
    if matrices.parts > 1:
        # As Chan et al. (1979) merge variances, without squaring a large mean.
        counts = masks[0].sum(1, dtype=jnp.float32) if masks else jnp.ones_like(mean)
        shares = counts / jnp.maximum(counts.sum(0, keepdims=True), 1)
        means, mean = mean, (shares * mean).sum(0, keepdims=True)
        mean += (shares * (means - mean)).sum(0, keepdims=True)
        var = (shares * (var + jnp.square(means - mean))).sum(0)
    return [each.reshape(definition.kept_shape(x, spec.axes)) for each in (mean, var)]


def gradient_sums(
    library: Library, spec: NormSpec, dy: Array, x: Array, mean: Array, mask: Array | None
) -> list[Array]:
    matrices = _Matrices.of(library, spec, x)
    masks = [] if mask is None else [matrices.data(mask)]
    inputs = [matrices.data(dy), matrices.data(x), matrices.statistic(mean), *masks]
    sums = _call(library, "gradient_sums", [matrices.statistic_type] * 2, inputs)
    return [(each.sum(0) if matrices.parts > 1 else each).reshape(mean.shape) for each in sums]


def input_gradient(library: Library, spec: NormSpec, dy: Array, x: Array, *terms: Array) -> Array:
    matrices = _Matrices.of(library, spec, x)
    if matrices.order != sorted(matrices.order):
        # Moving the axes there and back would cost more than this whole step.
        return definition.input_gradient(spec, dy, x, *terms)
    inputs = [matrices.data(dy), matrices.data(x), *map(matrices.statistic, terms)]
    result = jax.ShapeDtypeStruct(matrices.shape, x.dtype)
    return _call(library, "norm_input_gradient", [result], inputs)[0].reshape(x.shape)


def copies(library: Library, _: NormSpec, arrays: Sequence[Array]) -> Sequence[Array]:
    return library.call("copies", [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays], *arrays)


@dataclasses.dataclass(frozen=True)
class _Matrices:
    """`x` as the kernels read it: `(samples, rows, columns)`, of which the rows are reduced.

    Batch norm has one sample. For several devices, its rows are cut into `parts` samples.
    """

    x_shape: tuple[int, ...]
    order: list[int]
    shape: tuple[int, int, int]
    parts: int

    @classmethod
    def of(cls, library: Library, spec: NormSpec, x: Array) -> "_Matrices":
        kept = [axis for axis in range(x.ndim) if axis not in spec.axes]
        # The last kept axis always counts as columns, since vectors run along those.
        leading = [axis for axis in kept[:-1] if axis < min(spec.axes, default=x.ndim)]
        roles = leading, spec.axes, kept[len(leading) :]
        samples, rows, columns = (math.prod(x.shape[axis] for axis in role) for role in roles)
        parts = (
            math.gcd(x.shape[0], library.devices) if 0 in spec.axes and library.devices > 1 else 1
        )
        order = [axis for role in roles for axis in role]
        return cls(x.shape, order, (samples * parts, rows // parts, columns), parts)

    @property
    def statistic_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape[::2], jnp.float32)

    def data(self, array: Array) -> Array:
        return jnp.broadcast_to(array, self.x_shape).transpose(self.order).reshape(self.shape)

    def statistic(self, array: Array) -> Array:
        return jnp.broadcast_to(array, (self.parts, *array.shape)).reshape(self.shape[::2])


def _call(
    library: Library,
    kernel: str,
    results: list[jax.ShapeDtypeStruct],
    inputs: list[Array],
    **options: int,
) -> Sequence[Array]:
    batch_axes = [0] * len(inputs), [0] * len(results)
    return library.call(kernel, results, *inputs, options=options, batch_axes=batch_axes)
