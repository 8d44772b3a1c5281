"""Divides each sample into patches, which are ranked and removed whole."""

import math

import jax
import jax.numpy as jnp

from layerkit._core import arguments
from layerkit._graph.axes import moved_axis
from layerkit._graph.graph import Graph
from layerkit.relevance.engine import roles
from layerkit.relevance.metrics.shapes import Shape

# By default an image of 224² then has patches of 16², and a volume of 128³ patches of 16³.
_MOST_PATCHES = 512


def patch_shape(op: str, patch_size: arguments.Size | None, graph: Graph) -> Shape:
    """A patch's size along each axis of a sample. `graph` is the model's, tagged."""
    sample, channels = graph.inputs[0].shape[1:], _channel_axis(graph)
    spatial = [size for axis, size in enumerate(sample, 1) if axis != channels]
    if patch_size is None:
        patch_size = 1
        while math.prod(math.ceil(size / patch_size) for size in spatial) > _MOST_PATCHES:
            patch_size *= 2
    given = patch_size if arguments.is_sequence(patch_size) else [patch_size] * len(spatial)
    sizes = [arguments.integer(op, "patch_size", size) for size in given]  # type: ignore[union-attr]
    if channels and len(sizes) == len(spatial):
        sizes.insert(channels - 1, sample[channels - 1])
    if len(sizes) != len(sample):
        beside = f", or for each of the {len(spatial)} beside the channels" if channels else ""
        raise ValueError(
            f"{op}: patch_size is {patch_size!r}, but a sample has shape {sample}. Pass one int, "
            f"or one for each of its {len(sample)} axes{beside}."
        )
    return tuple(map(min, sizes, sample))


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


def _channel_axis(graph: Graph) -> int | None:
    """The last axis of `x`, unless the first convolution shows another, or that there is none."""
    x = graph.inputs[0]
    last = len(x.shape) - 1
    if last < 2:
        return None
    # For each value that `x` has become, where the axes of `x` lie in it.
    places = {x: {axis: axis for axis in range(1, last + 1)}}
    for node in graph.nodes:
        value = next((value for value in node.dependents if value in places), None)
        if value is None or node.bodies:
            continue
        if roles.looked_up_tokens(node):
            return None
        if not roles.is_weighted(node):
            moved = {own: moved_axis(node, value, axis) for own, axis in places[value].items()}
            places[node.output] = {own: axis for own, axis in moved.items() if axis is not None}
        elif node.name == "conv_general_dilated" and value is node.inputs[0]:
            _, features, *spatial = node.params["dimension_numbers"].lhs_spec
            read = [own for own, axis in places[value].items() if axis == features]
            return read[0] if read else None if places[value].get(last) in spatial else last
        else:
            break
    return last
