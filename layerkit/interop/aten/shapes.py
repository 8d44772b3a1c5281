"""Operations that move entries, and compute nothing."""

import builtins
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit.interop.aten.elementwise import as_type
from layerkit.interop.aten.table import Array, Result, moves, of_each_rank


@moves(
    """view _unsafe_view view_as reshape reshape_as _reshape_alias flatten unflatten ravel squeeze
    unsqueeze"""
)
def reshape(x: Array, *_: Any, result: Result) -> Array:
    return x.reshape(result.shape)


@moves("expand expand_as broadcast_to")
def expand(x: Array, _: Any, *, implicit: bool = False, result: Result) -> Array:
    return jnp.broadcast_to(x, result.shape)


@moves("permute")
def permute(x: Array, axes: Sequence[int]) -> Array:
    return jnp.transpose(x, axes)


@moves("transpose swapaxes swapdims")
def transpose(x: Array, first: int, second: int) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


moves("t numpy_T")(lambda x: x.T)
moves("mT")(lambda x: x.mT)
moves("movedim moveaxis")(lambda x, source, target: jnp.moveaxis(x, source, target))
moves("flip", lifts_scalars=True)(lambda x, axes: jnp.flip(x, axes))
moves("repeat tile")(lambda x, counts: jnp.tile(x, counts))
moves("tril")(lambda x, offset: jnp.tril(x, offset))
moves("triu")(lambda x, offset: jnp.triu(x, offset))
moves("stack", promotes=True)(lambda arrays, axis: jnp.stack(arrays, axis))
moves("unbind")(lambda x, axis: jnp.unstack(x, axis=axis))
moves("prims::broadcast_in_dim")(lambda x, shape, axes: lax.broadcast_in_dim(x, shape, axes))


@moves("slice")
def sliced(x: Array, axis: int, start: int | None, end: int | None, step: int) -> Array:
    start, end, step = builtins.slice(start, end, step).indices(x.shape[axis])
    return lax.slice_in_dim(x, start, max(start, end), step, axis % x.ndim)


@moves("narrow.default")
def narrow(x: Array, axis: int, start: int, length: int) -> Array:
    start += x.shape[axis] if start < 0 else 0
    return sliced(x, axis, start, start + length, 1)


@moves("select")
def select(x: Array, axis: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)


@moves("split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split.sections")
def split(x: Array, _: Any, axis: int, *, result: Sequence[Result]) -> list[Array]:
    ends = np.cumsum([part.shape[axis] for part in result]).tolist()
    return [sliced(x, axis, start, end, 1) for start, end in zip([0, *ends], ends, strict=False)]


@moves("cat concat concatenate", promotes=True)
def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """PyTorch skips an empty vector, whatever the rank of the others."""
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays, axis)


@moves("roll")
def roll(x: Array, shifts: Sequence[int], axes: Sequence[int]) -> Array:
    return jnp.roll(x, tuple(shifts), tuple(axes) or None)


@moves("repeat_interleave.self_int")
def repeat_interleave(x: Array, count: int, axis: int | None, *, output_size: Any) -> Array:
    return jnp.repeat(x, count, axis)


def _diagonal_places(length: int, offset: int) -> tuple[Any, ...]:
    steps = np.arange(length)
    return ..., steps + max(-offset, 0), steps + max(offset, 0)


@moves("diagonal")
def diagonal(x: Array, offset: int, first: int, second: int, *, result: Result) -> Array:
    return jnp.moveaxis(x, (first, second), (-2, -1))[_diagonal_places(result.shape[-1], offset)]


@moves("diagonal_scatter", promotes=True)
def diagonal_scatter(x: Array, values: Array, offset: int, first: int, second: int) -> Array:
    places = jnp.moveaxis(x, (first, second), (-2, -1)).at[
        _diagonal_places(values.shape[-1], offset)
    ]
    return jnp.moveaxis(places.set(values), (-2, -1), (first, second))


@moves("unfold", lifts_scalars=True)
def unfold(x: Array, axis: int, size: int, step: int) -> Array:
    axis %= x.ndim
    windows = np.arange(0, x.shape[axis] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, axis, mode="clip"), axis + 1, -1)


def _reaches_outside(x: Any, shape: Any, strides: Any, offset: int | None) -> bool:
    """Strides count in memory, of which JAX knows only the tensor's own entries, in order."""
    last = (offset or 0) + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return not x.is_contiguous() or x.storage_offset() or last >= x.numel()


@moves("as_strided", unless=_reaches_outside)
def as_strided(x: Array, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Array:
    steps = zip(jnp.indices(shape, sparse=True), strides, strict=True)
    return x.ravel()[(offset or 0) + sum(index * stride for index, stride in steps)]


_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@moves("pad")
def pad(x: Array, amounts: Sequence[int], mode: str, value: float | None = None) -> Array:
    """`amounts` start at the last axis, and a negative one crops."""
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2)
    pairs += reversed(list(zip(amounts[::2], amounts[1::2], strict=True)))
    if mode == "constant":
        return lax.pad(x, as_type(value or 0, x.dtype), [(*pair, 0) for pair in pairs])
    grow, crop = np.maximum(pairs, 0), [(min(low, 0), min(high, 0), 0) for low, high in pairs]
    zero = jnp.zeros((), x.dtype)
    if mode == "circular":
        return jnp.pad(lax.pad(x, zero, crop) if np.any(crop) else x, grow, "wrap")
    x = jnp.pad(x, grow, _PAD_MODES[mode])
    return lax.pad(x, zero, crop) if np.any(crop) else x


moves("constant_pad_nd")(lambda x, amounts, value: pad(x, amounts, "constant", value))
moves(of_each_rank("reflection_pad{}d"))(lambda x, amounts: pad(x, amounts, "reflect"))
moves(of_each_rank("replication_pad{}d"))(lambda x, amounts: pad(x, amounts, "replicate"))
