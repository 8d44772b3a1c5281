"""Divides each sample into patches, which are ranked and removed whole."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerkit._core import arguments
from layerkit._graph.graph import Graph
from layerkit.relevance.engine import channels

Shape = tuple[int, ...]

# By default an image of 224² then has patches of 16², and a volume of 128³ patches of 16³.
_MOST_PATCHES = 512


def patch_shape(op: str, patch_size: arguments.Size | None, graph: Graph) -> Shape:
    """A patch's size along each axis of a sample. `graph` is the model's, tagged."""
    x = graph.inputs[0]
    sample, features = x.shape[1:], channels.input_axis(graph, x) if len(x.shape) > 2 else None
    spatial = [size for axis, size in enumerate(sample, 1) if axis != features]
    if patch_size is None:
        patch_size = default_size(spatial)
    given = patch_size if arguments.is_sequence(patch_size) else [patch_size] * len(spatial)
    sizes = [arguments.integer(op, "patch_size", size) for size in given]  # type: ignore[union-attr]
    if features and len(sizes) == len(spatial):
        sizes.insert(features - 1, sample[features - 1])
    if len(sizes) != len(sample):
        beside = f", or for each of the {len(spatial)} beside the channels" if features else ""
        raise ValueError(
            f"{op}: patch_size is {patch_size!r}, but a sample has shape {sample}. Pass one int, "
            f"or one for each of its {len(sample)} axes{beside}."
        )
    return tuple(map(min, sizes, sample))


def default_size(sizes: Sequence[int]) -> int:
    """The least power of two that divides axes of these sizes into few enough patches."""
    side = 1
    while math.prod(math.ceil(size / side) for size in sizes) > _MOST_PATCHES:
        side *= 2
    return side


def pool(array: jax.Array, patch: Shape) -> jax.Array:
    """The sum over each patch. Those at the far edges may be smaller."""
    window = (1, *map(min, patch, array.shape[1:]))
    padded = jnp.pad(array, [(0, -n % size) for n, size in zip(array.shape, window, strict=True)])
    split = [each for n, k in zip(padded.shape, window, strict=True) for each in (n // k, k)]
    return padded.reshape(split).sum(range(1, len(split), 2))


def spread(pooled: jax.Array, patch: Shape, shape: Shape) -> jax.Array:
    """Each patch's value at all its entries, in an array that broadcasts to `shape`."""
    for axis, size in enumerate(patch, 1):
        if size > 1 and pooled.shape[axis] > 1:
            pooled = jax.lax.slice_in_dim(pooled.repeat(size, axis), 0, shape[axis], axis=axis)
    return pooled
