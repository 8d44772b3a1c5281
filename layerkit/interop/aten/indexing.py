"""Reading and writing at positions that a tensor holds."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.reductions import vector_norm
from layerkit.interop.aten.table import Array, translates

Indices = Sequence[Array | None]


def _as_index(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _is_mask(index: Any) -> bool:
    return index is not None and str(index.dtype).endswith("bool")


def _mixes_masks(x: Any, indices: Indices, *_: Any) -> bool:
    return any(map(_is_mask, indices)) and sum(index is not None for index in indices) > 1


@translates("index _unsafe_index")
def index(x: Array, indices: Indices) -> Array:
    return x[_as_index(indices)]


@translates("index_select")
def index_select(x: Array, axis: int, indices: Array) -> Array:
    return jnp.take(x, jnp.atleast_1d(indices), axis)


@translates("gather")
def gather(x: Array, axis: int, indices: Array, *, sparse_grad: bool) -> Array:
    """Along the other axes, `indices` may be shorter than `x`."""
    ends = [x.shape[i] if i == axis % x.ndim else size for i, size in enumerate(indices.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, ends), indices, axis)


@translates("index_put _unsafe_index_put", unless=_mixes_masks)
def index_put(x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    values = values.astype(x.dtype)
    for axis, mask in enumerate(indices):
        if mask is not None and _is_mask(mask):
            return _put_where(x, axis, mask, values, accumulate)
    places = x.at[_as_index(indices)]
    # As in NumPy, the values may have more leading axes of size one than their places.
    rank = jax.eval_shape(index, x, list(indices)).ndim
    values = values.reshape(values.shape[max(values.ndim - rank, 0) :])
    return places.add(values) if accumulate else places.set(values)


def _put_where(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """`values` has one axis for all that the mask picks, or broadcasts along it."""
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    values = lax.broadcast_to_rank(values, flat.ndim)
    if values.shape[axis] != 1:
        values = jnp.take(values, jnp.cumsum(mask.ravel()) - 1, axis, mode="clip")
    picked = mask.reshape(-1, *[1] * (flat.ndim - axis - 1))
    return jnp.where(picked, flat + values if accumulate else values, flat).reshape(x.shape)


@translates("masked_scatter")
def masked_scatter(x: Array, mask: Array, values: Array) -> Array:
    return _put_where(x, 0, jnp.broadcast_to(mask, x.shape), values.ravel(), accumulate=False)


def _places(axis: int, indices: Array) -> tuple[Array, ...]:
    grid = list(jnp.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def _cropped(values: Any, indices: Array) -> Any:
    return values[tuple(map(slice, indices.shape))] if isinstance(values, Array) else values


@translates("scatter")
def scatter(x: Array, axis: int, indices: Array, values: Any, *, reduce: str = "set") -> Array:
    """`reduce` is `"add"` or `"multiply"`, which are also JAX's names."""
    return getattr(x.at[_places(axis, indices)], reduce)(_cropped(values, indices))


translates("scatter_add")(lambda x, axis, at, values: scatter(x, axis, at, values, reduce="add"))


@translates("scatter_reduce")
def scatter_reduce(
    x: Array, axis: int, indices: Array, values: Array, reduce: str, *, include_self: bool
) -> Array:
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        ends = jnp.iinfo(x.dtype) if jnp.issubdtype(x.dtype, jnp.integer) else jnp.finfo(x.dtype)
        neutral = {"add": 0, "multiply": 1, "max": ends.min, "min": ends.max}[method]
        x = scatter(x, axis, indices, neutral)
    total = scatter(x, axis, indices, values, reduce=method)
    if reduce != "mean":
        return total
    counts = scatter(jnp.full_like(x, include_self), axis, indices, 1, reduce="add")
    divide = jnp.floor_divide if jnp.issubdtype(x.dtype, jnp.integer) else jnp.divide
    return divide(total, jnp.maximum(counts, 1))


@translates("embedding")
def embedding(
    table: Array, indices: Array, padding: int, scales_by_frequency: bool = False, _: bool = False
) -> Array:
    """The padding's row gets no gradient."""
    if padding >= 0:
        is_padding = (jnp.arange(len(table)) == padding)[:, None]
        table = jnp.where(is_padding, lax.stop_gradient(table), table)
    if scales_by_frequency:
        counts = jnp.maximum(jnp.bincount(indices.ravel(), length=len(table)), 1)
        frozen = lax.stop_gradient(table)
        table = frozen + (table - frozen) / counts[:, None].astype(table.dtype)
    return jnp.take(table, indices, 0)


@translates("embedding_renorm")
def embedding_renorm(table: Array, indices: Array, most: float, order: float) -> Array:
    norms = vector_norm(table, order, [1], True)
    is_used = jnp.zeros(norms.shape, bool).at[indices].set(True)
    return jnp.where(is_used & (norms > most), table * most / (norms + 1e-7), table)


@translates("embedding_bag")
def embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array,
    scales_by_frequency: bool,
    mode: int,
    _: bool,
    weights: Array | None,
    has_last_offset: bool,
    padding: int | None = None,
    *,
    result: Any,
) -> list[Array]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum. The rest serve autograd."""
    count = len(offsets) - has_last_offset
    bags = jnp.searchsorted(offsets, jnp.arange(len(indices)), side="right") - 1
    if padding is not None:
        bags = jnp.where(indices == padding % len(table), count, bags)
    rows = embedding(table, indices, -1, scales_by_frequency)
    rows = rows if weights is None else rows * weights[:, None]
    sizes = jnp.bincount(bags, length=count)[:, None]
    if mode == 2:
        pooled = jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0)
    else:
        pooled = jax.ops.segment_sum(rows, bags, count) / (jnp.maximum(sizes, 1) if mode else 1)
    return [pooled, *(jnp.zeros(each.shape) for each in result[1:])]


@translates("bucketize")
def bucketize(x: Array, edges: Array, *, out_int32: bool, right: bool) -> Array:
    return jnp.searchsorted(edges, x, side="right" if right else "left")
