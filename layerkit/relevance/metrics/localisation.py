"""How well a map agrees with a mask of where the evidence is."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.relevance.metrics.shapes import aligned_shape, as_batch

Array = jax.Array


def relevance_mass(relevance: ArrayLike, mask: ArrayLike) -> Array:
    """The part of the positive relevance that lies inside a mask (Arras et al. 2022).

    It is 0 for a sample with no positive relevance.

    Args:
      relevance: `(N, ...)`.
      mask: has the leading axes of `relevance`, which is first summed over the others (channels).
        So it is over an axis on which the mask has size 1.

    Examples:
      >>> relevance_mass(jnp.array([[3.0, 1.0, -5.0]]), jnp.array([[True, False, False]])).tolist()
      [0.75]
    """
    scores, inside = _pooled("relevance_mass", relevance, mask)
    positive, axes = jax.nn.relu(scores), range(1, scores.ndim)
    total = positive.sum(axes)
    return jnp.where(inside, positive, 0).sum(axes) / jnp.where(total == 0, 1, total)


def pointing_game(
    relevance: ArrayLike,
    mask: ArrayLike,
    *,
    tolerance: float = 0,
    spacing: Sequence[float] | None = None,
) -> Array:
    """Whether the relevance peaks inside a mask, or near it (Zhang et al. 2018).

    The first of equal peaks counts. Relevance that is constant, or holds a NaN, misses.

    Args:
      relevance: `(N, ...)`.
      mask: has the leading axes of `relevance`, which is first summed over the others (channels).
        So it is over an axis on which the mask has size 1.
      tolerance: the greatest Euclidean distance from the peak to the mask that is still a hit.
      spacing: a voxel's size along each of the mask's axes after the first. By default 1.

    Examples:
      >>> relevance, mask = jnp.array([[0.0, 1.0, 7.0]]), jnp.array([[True, False, False]])
      >>> [pointing_game(relevance, mask, tolerance=t).item() for t in (1, 2)]
      [False, True]
    """
    op = "pointing_game"
    scores, inside = _pooled(op, relevance, mask)
    tolerance = arguments.real(op, "tolerance", tolerance, minimum=0)
    grid = jnp.shape(mask)[1:]
    sizes = (1.0,) * len(grid) if spacing is None else spacing
    if not arguments.is_sequence(sizes) or len(sizes) != len(grid):
        raise ValueError(
            f"{op}: spacing is {spacing!r}, but mask has {len(grid)} axes after the batch axis. "
            "Pass one size for each."
        )
    steps = [arguments.real(op, "spacing", size, minimum=0) for size in sizes]

    def hits(scores: Array, inside: Array) -> Array:
        peak = jnp.unravel_index(scores.argmax(), grid)
        offsets = zip(jnp.indices(grid, sparse=True), peak, steps, strict=True)
        squared = sum(((position - at).astype(float) * step) ** 2 for position, at, step in offsets)
        near = jnp.any(inside.reshape(grid) & (squared <= tolerance**2 * (1 + 1e-6)))
        return near & (scores.max() > scores.min()) & ~jnp.isnan(scores).any()

    return jax.vmap(hits)(scores, inside)


def _pooled(op: str, relevance: ArrayLike, mask: ArrayLike) -> tuple[Array, Array]:
    scores, inside = as_batch(op, "relevance", relevance), as_batch(op, "mask", mask)
    shape = aligned_shape(op, "mask", inside.shape, "relevance", scores.shape)
    with jax.numpy_dtype_promotion("standard"):
        scores = scores.astype(arguments.accumulator_type(arguments.float_type(scores)))
    channels = [axis for axis, size in enumerate(shape) if size != scores.shape[axis]]
    return scores.sum(channels, keepdims=True), inside.reshape(shape).astype(bool)
