"""New tensors, copies and casts. `result` has their shape and type, so most arguments go unread."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.elementwise import in_range
from layerkit.interop.aten.table import Array, Result, translates


@translates(
    """alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg to
    _to_copy type_as requires_grad prims::convert_element_type"""
)
def same(x: Array, *_: Any, **__: Any) -> Array:
    return x


@translates("view.dtype")
def reinterpret(x: Array, _: Any, *, result: Result) -> Array:
    ratio = result.dtype.itemsize // x.dtype.itemsize
    parts = x.reshape(*result.shape, ratio) if ratio > 1 else x
    return lax.bitcast_convert_type(parts, result.dtype).reshape(result.shape)


@translates("copy fill full full_like")
def fill(_: Any, value: Any, non_blocking: bool = False, *, result: Result) -> Array:
    value = jnp.asarray(in_range(value, result.dtype)).astype(result.dtype)
    return jnp.broadcast_to(value, result.shape)


translates("new_full")(lambda x, size, value, *, result: fill(x, value, result=result))
translates("scalar_tensor")(lambda value, *, result: fill(None, value, result=result))


@translates(
    """zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided
    empty_permuted"""
)
def zeros(*_: Any, result: Result) -> Array:
    return jnp.zeros(result.shape, result.dtype)


@translates("ones ones_like new_ones")
def ones(*_: Any, result: Result) -> Array:
    return jnp.ones(result.shape, result.dtype)


@translates("eye")
def eye(*_: Any, result: Result) -> Array:
    return jnp.eye(result.shape[0], result.shape[1], dtype=result.dtype)


@translates("arange")
def arange(start: float, end: float | None = None, step: float = 1, *, result: Result) -> Array:
    indices = jnp.arange(result.size, dtype=result.dtype)
    return indices if end is None else start + step * indices


@translates("linspace")
def linspace(start: Any, end: Any, steps: int) -> Array:
    return jnp.linspace(start, end, steps)


@translates("one_hot", unless=lambda _, classes: classes < 0)
def one_hot(indices: Array, classes: int) -> Array:
    return indices[..., None] == jnp.arange(classes)
