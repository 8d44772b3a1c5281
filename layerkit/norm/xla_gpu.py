"""The moments in plain JAX, in the form that moves the fewest bytes on a GPU or TPU."""

import math

import jax
import jax.numpy as jnp

from layerkit._core.arguments import accumulator_type
from layerkit.norm import definition
from layerkit.norm.definition import NormSpec

Array = jax.Array

# Longer blocks need less memory for their sums, but round worse.
_LONGEST_BLOCK = 256


def moments(spec: NormSpec, x: Array, mask: Array | None) -> tuple[Array, Array]:
    """One pass over `x`, where the definition takes three. It never squares a large mean.

    Each short block is measured from its own first value, which cannot lie far from the block's
    mean unless its variance is large too. Then the variance is the mean of the blocks' variances,
    plus the variance of their means. A mask could hide that first value.
    """
    if mask is not None or not spec.axes or jax.export.is_symbolic_dim(x.size) or x.size == 0:
        return definition.moments(spec, x, mask)
    blocks, shape = _in_blocks(spec.axes, x.astype(accumulator_type(x.dtype)))
    deviations = blocks - blocks[:, :1]
    shifts, squares = deviations.mean(1), jnp.square(deviations).mean(1)
    mean, between = definition.moments(spec, (blocks[:, 0] + shifts).reshape(shape), None)
    within = jnp.maximum(squares - jnp.square(shifts), 0).reshape(shape)
    return mean, between + spec.pooled(within.mean(spec.axes))


def _in_blocks(axes: tuple[int, ...], x: Array) -> tuple[Array, tuple[int, ...]]:
    """Cuts the last run of neighbouring reduced axes into `(blocks, length, columns)`.

    Also returns the shape, of `x`'s rank, that one value for each block and column has.
    """
    first, end = axes[-1], axes[-1] + 1
    # Axis 0 stays out of a longer run, since devices split it.
    while first > 1 and first - 1 in axes:
        first -= 1
    before, rows, after = x.shape[:first], math.prod(x.shape[first:end]), x.shape[end:]
    length = next(length for length in range(_LONGEST_BLOCK, 0, -1) if rows % length == 0)
    shape = (*before, rows // length, *[1] * (end - first - 1), *after)
    return x.reshape(-1, length, math.prod(after)), shape
