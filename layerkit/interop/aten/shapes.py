"""Operations that move entries, and compute nothing."""

import builtins
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit.interop.aten.table import Array, Result, of_each_rank, translates


@translates(
    """view _unsafe_view view_as reshape reshape_as _reshape_alias flatten unflatten ravel squeeze
    unsqueeze"""
)
def reshape(x: Array, *_: Any, result: Result) -> Array:
    return x.reshape(result.shape)


@translates("expand expand_as broadcast_to")
def expand(x: Array, _: Any, *, implicit: bool = False, result: Result) -> Array:
    return jnp.broadcast_to(x, result.shape)


@translates("permute")
def permute(x: Array, axes: Sequence[int]) -> Array:
    return jnp.transpose(x, axes)


@translates("transpose swapaxes swapdims")
def transpose(x: Array, first: int, second: int) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


translates("t numpy_T")(lambda x: x.T)
translates("mT")(lambda x: x.mT)
translates("movedim moveaxis")(lambda x, source, target: jnp.moveaxis(x, source, target))
translates("flip")(lambda x, axes: jnp.flip(x, axes))
translates("repeat tile")(lambda x, counts: jnp.tile(x, counts))
translates("tril")(lambda x, offset: jnp.tril(x, offset))
translates("triu")(lambda x, offset: jnp.triu(x, offset))
translates("stack", promotes=True)(lambda arrays, axis: jnp.stack(arrays, axis))
translates("unbind")(lambda x, axis: jnp.unstack(x, axis=axis))
translates("prims::broadcast_in_dim")(lambda x, shape, axes: lax.broadcast_in_dim(x, shape, axes))


@translates("slice")
def sliced(x: Array, axis: int, start: int | None, end: int | None, step: int) -> Array:
    start, end, step = builtins.slice(start, end, step).indices(x.shape[axis])
    return lax.slice_in_dim(x, start, max(start, end), step, axis % x.ndim)


@translates("narrow.default")
def narrow(x: Array, axis: int, start: int, length: int) -> Array:
    start += x.shape[axis] if start < 0 else 0
    return sliced(x, axis, start, start + length, 1)


@translates("select")
def select(x: Array, axis: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)


@translates("split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split.sections")
def split(x: Array, _: Any, axis: int, *, result: Sequence[Result]) -> list[Array]:
    ends = np.cumsum([part.shape[axis] for part in result]).tolist()
    return [sliced(x, axis, start, end, 1) for start, end in zip([0, *ends], ends, strict=False)]


@translates("cat concat concatenate", promotes=True)
def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """PyTorch skips an empty vector, whatever the rank of the others."""
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays, axis)


@translates("roll")
def roll(x: Array, shifts: Sequence[int], axes: Sequence[int]) -> Array:
    return jnp.roll(x, tuple(shifts), tuple(axes) or None)


@translates("repeat_interleave.self_int")
def repeat_interleave(x: Array, count: int, axis: int | None, *, output_size: Any) -> Array:
    return jnp.repeat(x, count, axis)


@translates("diagonal")
def diagonal(x: Array, offset: int, first: int, second: int, *, result: Result) -> Array:
    steps = np.arange(result.shape[-1])
    matrices = jnp.moveaxis(x, (first, second), (-2, -1))
    return matrices[..., steps + max(-offset, 0), steps + max(offset, 0)]


@translates("unfold")
def unfold(x: Array, axis: int, size: int, step: int) -> Array:
    axis %= x.ndim
    windows = np.arange(0, x.shape[axis] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, axis, mode="clip"), axis + 1, -1)


def _reaches_outside(x: Any, shape: Any, strides: Any, offset: int | None) -> bool:
    """Strides count in memory, of which JAX knows only the tensor's own entries, in order."""
    last = (offset or 0) + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return not x.is_contiguous() or x.storage_offset() or last >= x.numel()


@translates("as_strided", unless=_reaches_outside)
def as_strided(x: Array, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Array:
    steps = zip(jnp.indices(shape, sparse=True), strides, strict=True)
    return x.ravel()[(offset or 0) + sum(index * stride for index, stride in steps)]


_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@translates("pad")
def pad(x: Array, amounts: Sequence[int], mode: str, value: float | None = None) -> Array:
    """`amounts` start at the last axis, and a negative one crops."""
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2)
    pairs += reversed(list(zip(amounts[::2], amounts[1::2], strict=True)))
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value or 0, x.dtype), [(*pair, 0) for pair in pairs])
    grow, crop = np.maximum(pairs, 0), [(min(low, 0), min(high, 0), 0) for low, high in pairs]
    zero = jnp.zeros((), x.dtype)
    if mode == "circular":
        return jnp.pad(lax.pad(x, zero, crop) if np.any(crop) else x, grow, "wrap")
    x = jnp.pad(x, grow, _PAD_MODES[mode])
    return lax.pad(x, zero, crop) if np.any(crop) else x


translates("constant_pad_nd")(lambda x, amounts, value: pad(x, amounts, "constant", value))
translates(of_each_rank("reflection_pad{}d"))(lambda x, amounts: pad(x, amounts, "reflect"))
translates(of_each_rank("replication_pad{}d"))(lambda x, amounts: pad(x, amounts, "replicate"))
