"""PyTorch's int64, where JAX has only int32.

Arithmetic that may leave the range of int32 is done in 64 bits, and its result stays so wide until
another kind of operation reads it. There it is checked to fit. Not everything can stay wide, since
JAX compiles some operations only for the types that are enabled globally.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.failures import require

_ARITHMETIC = """add sub rsub mul pow square bitwise_left_shift __lshift__ sum nansum prod cumsum
    cumprod scatter scatter_add scatter_reduce index_add index_put"""
_PRODUCTS = "matmul mm bmm mv dot addmm addmv baddbmm addbmm einsum linear"
_CASTS = "to _to_copy type_as copy prims::convert_element_type"
_OTHERS = """div floor_divide remainder fmod neg abs sign bitwise_and __and__ bitwise_or __or__
    bitwise_xor __xor__ bitwise_not bitwise_right_shift __rshift__ eq ne lt le gt ge clamp clip
    clamp_min clamp_max maximum minimum amax amin where masked_fill fill full full_like
    new_full scalar_tensor arange constant clone detach getitem cat stack"""
_SAME = {
    "max.default": "amax",
    "min.default": "amin",
    "max.other": "maximum",
    "min.other": "minimum",
}
_GROWING = frozenset(_ARITHMETIC.split())
_EXACT = frozenset(f"{_ARITHMETIC} {_CASTS} {_OTHERS}".split())
_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)
REMEDY = "To keep 64 bits, call jax.config.update('jax_enable_x64', True) first."


def has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def is_wide(x: Any) -> bool:
    """Whether it is a JAX array of a type that JAX, as it is set up, would not make."""
    return isinstance(x, jax.Array) and x.dtype == np.int64 and not has_x64()


def allowing(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if any(map(is_wide, arrays)) else contextlib.nullcontext()


def narrowed(x: Any, name: str) -> Any:
    """As int32, if it is wide. A value that does not fit raises when the program runs."""
    if not is_wide(x):
        return x
    with jax.enable_x64(True):
        result = x.astype(np.int32)
        fits = (result == x).all()
    return _provided(fits, result, name)


def as_type(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array as JAX holds it. Rounding is fine, but a 64-bit value must not wrap or overflow."""
    if array.dtype.itemsize < 8 or array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    is_lost = result != array if dtype.kind in "iu" else np.isfinite(array) & ~np.isfinite(result)
    if is_lost.any():
        raise ValueError(
            f"from_torch: {name} holds {array[is_lost].flat[0]}, which does not fit in {dtype}. "
            f"{REMEDY}"
        )
    return result


def run(name: str, apply: Callable[..., Any], args: Any, result: Any, *, is_view: bool) -> Any:
    """`apply(args, result)`, in the width that it needs. `result` has PyTorch's own types."""
    if has_x64():
        return apply(args, result)
    name = _SAME.get(name, name).partition(".")[0]
    operands = jax.tree.leaves(args)
    has_wide = any(map(is_wide, operands))
    if not ((name in _EXACT or is_view) and (has_wide or _may_grow(name, operands, result))):
        args = (
            jax.tree.map(lambda x: narrowed(x, f"an operand of {name}"), args) if has_wide else args
        )
        value = apply(args, jax.tree.map(_canonical, result))
        is_product = name in _PRODUCTS.split() and result.dtype == np.int64
        return _checked_in_floats(name, value, apply, args) if is_product else value
    result = jax.tree.map(lambda x: x if x.dtype == np.int64 else _canonical(x), result)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x.astype(np.int64) if _is_int32(x) else x, args)
        return apply(args if is_view else wide, result)


def _checked_in_floats(name: str, value: jax.Array, apply: Callable[..., Any], args: Any) -> Any:
    """JAX cannot map a wide matrix product. One in int32 is right if its true value fits."""
    floats = jax.tree.map(lambda x: x.astype(np.float32) if _is_int32(x) else x, args)
    rough = apply(floats, jax.ShapeDtypeStruct(value.shape, np.float32))
    return _provided((jnp.abs(rough - value) < 2.0**31).all(), value, f"the result of {name}")


def _provided(fits: jax.Array, x: jax.Array, name: str) -> jax.Array:
    holds = require(fits, f"from_torch: {name} does not fit in int32. {REMEDY}")
    return jnp.where(holds, x, _INT32.min)


def _canonical(result: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(result.dtype)
    return result if dtype == result.dtype else result.update(dtype=dtype)


def _is_int32(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype == np.int32


def _may_grow(name: str, operands: Sequence[Any], result: Any) -> bool:
    gives_int64 = any(each.dtype == np.int64 for each in jax.tree.leaves(result))
    arrays = [x for x in operands if isinstance(x, jax.Array)]
    is_integral = gives_int64 or any(map(_is_int32, arrays))
    if name in _EXACT and is_integral and any(map(_is_large, operands)):
        return True
    if not gives_int64:
        return False
    if name in _CASTS.split():
        return any(jnp.issubdtype(x.dtype, jnp.floating) or x.dtype == np.uint32 for x in arrays)
    # Counting in steps of one, or counting booleans, takes two billion entries to overflow.
    numbers = [x for x in operands if isinstance(x, int)]
    counts = (
        name in ("add", "sub", "rsub") and len(arrays) == 1 and all(abs(n) <= 1 for n in numbers)
    )
    return name in _GROWING and not counts and not all(x.dtype == bool for x in arrays)


def _is_large(number: Any) -> bool:
    """As numbers, the ends of int64 stand for infinity, and become those of int32."""
    if isinstance(number, np.ndarray | np.generic) and number.dtype == np.int64:
        return bool((number.astype(np.int32) != number).any())
    is_large = isinstance(number, int) and not _INT32.min <= number <= _INT32.max
    return is_large and number not in (_INT64.min, _INT64.max)
