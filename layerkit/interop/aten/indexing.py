"""Reading and writing at positions that a tensor holds."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten import checks
from layerkit.interop.aten.elementwise import as_type, scaled
from layerkit.interop.aten.slopes import nonzero, scale_gradient
from layerkit.interop.aten.table import Array, is_integer, moves, translates

Indices = Sequence[Array | None]


def _as_index(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _checked(x: Array, indices: Indices) -> Indices:
    return [
        at if at is None else checks.indices_below(n, at, f"an index of axis {i}", from_end=True)
        for i, (at, n) in enumerate(zip(indices, x.shape, strict=False))
    ]


def _is_mask(index: Any) -> bool:
    """PyTorch reads bytes as a mask too."""
    return index is not None and str(index.dtype).endswith(("bool", "uint8"))


def _mixes_masks(x: Any, indices: Indices, *_: Any) -> bool:
    return any(map(_is_mask, indices)) and sum(index is not None for index in indices) > 1


@moves("_unsafe_index")
def unchecked_index(x: Array, indices: Indices) -> Array:
    return x.at[_as_index(indices)].get(mode="fill")


moves("index")(lambda x, indices: unchecked_index(x, _checked(x, indices)))


@moves("index_select", lifts_scalars=True)
def index_select(x: Array, axis: int, indices: Array) -> Array:
    return jnp.take(x, checks.indices_below(x.shape[axis], indices, "index_select's index"), axis)


@moves("gather", lifts_scalars=True)
def gather(x: Array, axis: int, indices: Array, *, sparse_grad: bool) -> Array:
    """Along the other axes, `indices` may be shorter than `x`."""
    indices = checks.indices_below(x.shape[axis], indices, "gather's index")
    ends = [x.shape[i] if i == axis % x.ndim else size for i, size in enumerate(indices.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, ends), indices, axis)


@translates(
    "index_put _unsafe_index_put",
    unless=_mixes_masks,
    keeps_half=lambda x, indices, values, accumulate: not accumulate,
)
def index_put(x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    values = values.astype(x.dtype)
    for axis, mask in enumerate(indices):
        if mask is not None and _is_mask(mask):
            return _put_where(x, axis, mask.astype(bool), values, accumulate)
    places = x.at[_as_index(_checked(x, indices))]
    # As in NumPy, the values may have more leading axes of size one than their places.
    rank = jax.eval_shape(unchecked_index, x, list(indices)).ndim
    values = values.reshape(values.shape[max(values.ndim - rank, 0) :])
    return places.add(values) if accumulate else places.set(values)


def _slices(x: Array, axis: int, indices: Array, what: str) -> Any:
    indices = checks.indices_below(x.shape[axis], indices, what)
    return x.at[_as_index([*[None] * (axis % x.ndim), indices])]


@translates("index_add", lifts_scalars=True)
def index_add(x: Array, axis: int, indices: Array, values: Array, *, alpha: float) -> Array:
    return _slices(x, axis, indices, "index_add's index").add(scaled(values, alpha))


@moves("index_copy", lifts_scalars=True)
def index_copy(x: Array, axis: int, indices: Array, values: Array) -> Array:
    return _slices(x, axis, indices, "index_copy's index").set(values)


def _put_where(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """`values` has one axis for all that the mask picks, or broadcasts along it."""
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    values = lax.broadcast_to_rank(values, flat.ndim)
    if values.shape[axis] != 1:
        count = values.shape[axis]
        complaint = f"a mask picks more or fewer entries than the {count} values that are written."
        mask = mask & checks.require(mask.sum() == count, complaint)
        values = _in_order(values, mask, axis)
    picked = mask.reshape(-1, *[1] * (flat.ndim - axis - 1))
    return jnp.where(picked, flat + values if accumulate else values, flat).reshape(x.shape)


def _in_order(values: Array, mask: Array, axis: int) -> Array:
    """For each entry that the mask picks, the next value."""
    return jnp.take(values, jnp.cumsum(mask.ravel()) - 1, axis, mode="clip")


@moves("masked_scatter")
def masked_scatter(x: Array, mask: Array, values: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    complaint = f"masked_scatter's mask picks more entries than its {values.size} values."
    mask = mask & checks.require(mask.sum() <= values.size, complaint)
    if not values.size:
        return jnp.where(mask, jnp.zeros_like(x), x)
    return jnp.where(mask, _in_order(values.ravel(), mask, 0).reshape(x.shape), x)


def _places(x: Array, axis: int, indices: Array) -> tuple[Array, ...]:
    indices = checks.indices_below(x.shape[axis], indices, "scatter's index")
    grid = list(jnp.indices(indices.shape, indices.dtype, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def _cropped(values: Any, indices: Array, dtype: Any) -> Array:
    if isinstance(values, Array):
        return values[tuple(map(slice, indices.shape))]
    return jnp.broadcast_to(as_type(values, dtype), indices.shape)


@jax.custom_jvp
def _scatter_product(x: Array, places: tuple[Array, ...], values: Array) -> Array:
    return x.at[places].multiply(values)


@_scatter_product.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A factor's slope is the product of the others. JAX has no rule for repeated places."""
    x, places, values = primals
    product = _scatter_product(nonzero(x), places, nonzero(values))
    zeros = (x == 0).astype(jnp.int32).at[places].add((values == 0).astype(jnp.int32))

    def slope(factor: Array, at: Any) -> Array:
        return jnp.where(
            zeros[at] > (factor == 0).astype(jnp.int32), 0, product[at] / nonzero(factor)
        )

    tangent = (slope(x, ...) * tangents[0]).at[places].add(slope(values, places) * tangents[2])
    return _scatter_product(*primals), tangent


def _scattered(x: Array, places: tuple[Array, ...], values: Array, method: str) -> Array:
    if method == "multiply":
        return _scatter_product(x, places, values)
    return getattr(x.at[places], method)(values)


@moves("scatter.src scatter.value", lifts_scalars=True)
@translates("scatter.reduce scatter.value_reduce", lifts_scalars=True)
def scatter(x: Array, axis: int, indices: Array, values: Any, *, reduce: str = "set") -> Array:
    """`reduce` is `"add"` or `"multiply"`, which are also JAX's names."""
    if not indices.size:
        return x
    return _scattered(x, _places(x, axis, indices), _cropped(values, indices, x.dtype), reduce)


@translates("scatter_add", lifts_scalars=True)
def scatter_add(x: Array, axis: int, indices: Array, values: Array) -> Array:
    return scatter(x, axis, indices, values, reduce="add")


def _neutral(method: str, x: Array) -> Any:
    if method in ("add", "multiply") or x.dtype == bool:
        return x.dtype.type(method in ("multiply", "min"))
    if is_integer(x):
        return jnp.iinfo(x.dtype).min if method == "max" else jnp.iinfo(x.dtype).max
    return -jnp.inf if method == "max" else jnp.inf


@translates("scatter_reduce", lifts_scalars=True)
def scatter_reduce(
    x: Array, axis: int, indices: Array, values: Array, reduce: str, *, include_self: bool
) -> Array:
    if not indices.size:
        return x
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    places, values = _places(x, axis, indices), _cropped(values, indices, x.dtype)
    start = x if include_self else x.at[places].set(_neutral(method, x))
    total = _scattered(start, places, values, method)
    if reduce == "mean":
        counts = jnp.maximum(jnp.full(x.shape, include_self, jnp.int32).at[places].add(1), 1)
        return total // counts if is_integer(x) else total / counts.astype(x.dtype)
    if method in ("max", "min") and not include_self and jnp.issubdtype(x.dtype, jnp.floating):
        # PyTorch lets an entry of `x` that ties with the winners take a share of their gradient.
        winners = jnp.zeros_like(x).at[places].add((values == total[places]).astype(x.dtype))
        share = jnp.where((x == total) & (winners > 0), winners / (winners + 1), 1)
        return scale_gradient(total, share)
    return total


@moves("bucketize")
def bucketize(x: Any, edges: Array, *, out_int32: bool, right: bool) -> Array:
    return search_sorted(edges, x, out_int32=out_int32, right=right, side=None, sorter=None)


@moves("searchsorted")
def search_sorted(
    edges: Array, x: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    """`edges` is one sorted row, or one for each row of `x`."""
    if sorter is not None:
        edges = gather(edges, -1, sorter, sparse_grad=False)
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _ in range(edges.ndim - 1):
        search = jax.vmap(search)
    return search(edges, jnp.asarray(x))
