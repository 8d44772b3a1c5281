"""Arithmetic, comparisons and special functions, with PyTorch's slopes at their kinks."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from layerkit.interop.aten.table import Array, Result, translates


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Any) -> Callable[..., Any]:
    return lambda x, y: function(x, _fitted(y, x))


def _fitted(number: Any, x: Any) -> Any:
    """JAX reads a Python int as an int32, which may be too small."""
    is_float = isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return float(number) if is_float and isinstance(number, int) else number


_AS_IN_NUMPY = """acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log log10
    log1p log2 reciprocal sign sin sinc sinh sqrt square tan tanh trunc"""
for _name, _function in {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": lax.digamma,
    "i0": special.i0,
}.items():
    translates(_name, promotes=True)(_unary(_function))

for _name, _function in {
    **{name: getattr(jnp, name) for name in ("isnan", "isinf", "isfinite", "signbit", "angle")},
    "logical_not": jnp.logical_not,
    "bitwise_not": jnp.invert,
    "real": jnp.real,
    "imag": jnp.imag,
    "conj _conj conj_physical _conj_physical": jnp.conj,
}.items():
    translates(_name)(_unary(_function))

_AS_IN_NUMPY = "atan2 copysign floor_divide fmax fmin fmod hypot logaddexp nextafter remainder"
for _name, _function in {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    "mul": jnp.multiply,
    "maximum max.other": jnp.maximum,
    "minimum min.other": jnp.minimum,
    "xlogy": special.xlogy,
    "bitwise_and __and__": jnp.bitwise_and,
    "bitwise_or __or__": jnp.bitwise_or,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
}.items():
    translates(_name, promotes=True)(_binary(_function))

for _name, _function in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "complex": lax.complex,
}.items():
    translates(_name)(_binary(_function))


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


@translates("add", promotes=True)
def add(x: Array, y: Any, alpha: float = 1) -> Array:
    return jnp.add(x, scaled(_fitted(y, x), alpha))


@translates("sub", promotes=True)
def sub(x: Array, y: Any, alpha: float = 1) -> Array:
    return x - scaled(_fitted(y, x), alpha)


@translates("rsub", promotes=True)
def rsub(x: Array, y: Any, alpha: float = 1) -> Array:
    return _fitted(y, x) - scaled(x, alpha)


@translates("div true_divide", promotes=True)
def div(x: Array, y: Any, *, rounding_mode: str | None = None) -> Array:
    y = _fitted(y, x)
    if rounding_mode == "trunc" and jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        return lax.div(*jnp.broadcast_arrays(x, jnp.asarray(y, jnp.result_type(x))))
    if rounding_mode == "trunc":
        return jnp.trunc(x / y)
    return x // y if rounding_mode == "floor" else x / y


@translates("pow", promotes=True)
def power(x: Any, exponent: Any) -> Array:
    """A square is written as one, so that `explain` knows a variance when it sees it."""
    if isinstance(exponent, float) and exponent.is_integer():
        exponent = int(exponent)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return jnp.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    return jnp.power(x, exponent)


@translates("abs")
def absolute(x: Array) -> Array:
    """Its slope at zero is zero, where JAX's is one."""
    return jnp.where(x == 0, 0, jnp.abs(x))


@translates("sgn")
def sgn(x: Array) -> Array:
    return jnp.sign(x)


@translates("round")
def rounded(x: Array, *, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


@translates("clamp clip", promotes=True)
def clamp(x: Array, low: Any, high: Any) -> Array:
    """At a bound the slope is one, where that of `jnp.clip` is a half."""
    if low is not None:
        x = jnp.where(x < _fitted(low, x), _fitted(low, x), x)
    if high is not None:
        x = jnp.where(x > _fitted(high, x), _fitted(high, x), x)
    return x


translates("clamp_min", promotes=True)(lambda x, low: clamp(x, low, None))
translates("clamp_max", promotes=True)(lambda x, high: clamp(x, None, high))


def in_range(value: Any, dtype: Any) -> Any:
    """The ends of PyTorch's 64-bit types, which stand for infinity, become those of `dtype`."""
    if isinstance(value, int) and jnp.issubdtype(dtype, jnp.integer):
        return min(max(value, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max)
    if isinstance(value, int | float) and jnp.issubdtype(dtype, jnp.floating):
        most = float(jnp.finfo(dtype).max)
        return min(max(float(value), -most), most) if math.isfinite(value) else value
    return value


@translates("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def where(condition: Array, x: Any, y: Any, *, result: Result) -> Array:
    x, y = (jnp.asarray(in_range(each, result.dtype), result.dtype) for each in (x, y))
    return jnp.where(condition, x, y)


@translates("masked_fill")
def masked_fill(x: Array, mask: Array, value: Any, *, result: Result) -> Array:
    return where(mask, value, x, result=result)


@translates("nan_to_num")
def nan_to_num(x: Array, nan: float | None, high: float | None, low: float | None) -> Array:
    return jnp.nan_to_num(x, nan=nan or 0.0, posinf=high, neginf=low)


@translates("lerp", promotes=True)
def lerp(start: Array, end: Array, weight: Any) -> Array:
    return (1 - weight) * start + weight * end
