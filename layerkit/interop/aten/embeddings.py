"""Looking rows up in a table, alone or in bags."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten import checks
from layerkit.interop.aten.reductions import vector_norm
from layerkit.interop.aten.slopes import scale_gradient
from layerkit.interop.aten.table import Array, moves, translates, widened

# PyTorch's numbers for the modes of a bag.
_SUM, _MEAN, _MAX = range(3)


def _rows_of(table: Array, indices: Array) -> Array:
    return checks.indices_below(len(table), indices, "an embedding's index")


@moves("embedding")
def embedding(
    table: Array, indices: Array, padding: int, scales_by_frequency: bool = False, _: bool = False
) -> Array:
    """The padding's row gets no gradient."""
    indices = _rows_of(table, indices)
    if padding >= 0:
        is_padding = (jnp.arange(len(table)) == padding)[:, None]
        table = jnp.where(is_padding, lax.stop_gradient(table), table)
    if scales_by_frequency:
        counts = jnp.maximum(jnp.bincount(indices.ravel(), length=len(table)), 1)
        table = scale_gradient(table, (1 / counts[:, None]).astype(table.dtype))
    return jnp.take(table, indices, 0)


@translates("embedding_renorm")
def embedding_renorm(table: Array, indices: Array, most: float, order: float) -> Array:
    norms = vector_norm(table, order, [1], True)
    is_used = jnp.zeros(norms.shape, bool).at[_rows_of(table, indices)].set(True)
    return jnp.where(is_used & (norms > most), table * most / (norms + 1e-7), table)


@moves("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array,
    scales_by_frequency: bool,
    mode: int,
    _: bool,
    weights: Array | None,
    has_last_offset: bool,
    padding: int,
    *,
    result: Any,
) -> list[Array]:
    """Only the first result is computed, since the others serve PyTorch's backward."""
    offsets = checks.provided(
        (offsets[:1] == 0) & (offsets <= len(indices)),
        offsets,
        f"a bag's offsets must start at 0, and cannot pass the {len(indices)} indices.",
    )
    count = len(offsets) - has_last_offset
    bags = jnp.searchsorted(offsets, jnp.arange(len(indices)), side="right") - 1
    if padding >= 0:
        bags = jnp.where(indices == padding, count, bags)
    rows = embedding(table, indices, -1, scales_by_frequency).astype(widened(table.dtype))
    rows = rows if weights is None else rows * weights[:, None]
    sizes = jnp.bincount(bags, length=count)[:, None]
    if mode == _MAX and len(rows):
        pooled = jnp.where(sizes > 0, _first_largest(rows, bags, count), 0)
    else:
        pooled = jax.ops.segment_sum(rows, bags, count)
        pooled = pooled / jnp.maximum(sizes, 1) if mode == _MEAN else pooled
    return [pooled, *(jnp.zeros(each.shape) for each in result[1:])]


@moves("embedding_bag")
def public_embedding_bag(table: Array, *args: Any, result: Any) -> list[Array]:
    """Here a negative `padding` counts from the end, and in the other form it stands for none."""
    padding = args[7] if len(args) > 7 else None
    row = -1 if padding is None else padding % len(table)
    options: Any = (*args[:7], row)
    return embedding_bag(table, *options, result=result)


def _first_largest(rows: Array, bags: Array, count: int) -> Array:
    """The first of equals takes the whole gradient. A NaN wins only as its bag's first entry."""
    positions = jnp.arange(len(rows))[:, None]
    is_first = positions == jax.ops.segment_min(positions, bags, count)[bags]
    keys = lax.stop_gradient(rows)
    keys = jnp.where(jnp.isnan(keys), jnp.where(is_first, jnp.inf, -jnp.inf), keys)
    is_largest = keys == jax.ops.segment_max(keys, bags, count)[bags]
    winners = jax.ops.segment_min(jnp.where(is_largest, positions, len(rows)), bags, count)
    return jnp.take_along_axis(rows, winners, 0, mode="clip")
