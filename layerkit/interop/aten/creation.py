"""New tensors, copies and casts. `result` has their shape and type, so most arguments go unread."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten import checks
from layerkit.interop.aten.elementwise import as_type
from layerkit.interop.aten.table import Array, Result, moves, translates


@moves(
    """alias clone contiguous detach lift_fresh_copy resolve_conj resolve_neg to
    _to_copy type_as requires_grad prims::convert_element_type"""
)
def same(x: Array, *_: Any, **__: Any) -> Array:
    return x


@moves("view.dtype")
def reinterpret(x: Array, _: Any, *, result: Result) -> Array:
    ratio = result.dtype.itemsize // x.dtype.itemsize
    parts = x.reshape(*result.shape, ratio) if ratio > 1 else x
    return lax.bitcast_convert_type(parts, result.dtype).reshape(result.shape)


@moves("copy fill full full_like")
def fill(_: Any, value: Any, non_blocking: bool = False, *, result: Result) -> Array:
    return jnp.broadcast_to(as_type(value, result.dtype), result.shape)


moves("new_full")(lambda x, size, value, *, result: fill(x, value, result=result))
moves("scalar_tensor")(lambda value, *, result: fill(None, value, result=result))


@moves(
    """zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided
    empty_permuted"""
)
def zeros(*_: Any, result: Result) -> Array:
    return jnp.zeros(result.shape, result.dtype)


@moves("ones ones_like new_ones")
def ones(*_: Any, result: Result) -> Array:
    return jnp.ones(result.shape, result.dtype)


@moves("eye")
def eye(*_: Any, result: Result) -> Array:
    return jnp.eye(result.shape[0], result.shape[1], dtype=result.dtype)


@translates("arange")
def arange(start: float, end: float | None = None, step: float = 1, *, result: Result) -> Array:
    indices = jnp.arange(result.size, dtype=result.dtype)
    if end is None:
        return indices
    return as_type(start, result.dtype) + as_type(step, result.dtype) * indices


@translates("linspace")
def linspace(start: Any, end: Any, steps: int) -> Array:
    return jnp.linspace(start, end, steps)


@translates("one_hot", unless=lambda _, classes: classes < 0)
def one_hot(indices: Array, classes: int) -> Array:
    indices = checks.indices_below(classes, indices, "a class in one_hot")
    return indices[..., None] == jnp.arange(classes, dtype=indices.dtype)
