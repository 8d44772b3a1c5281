"""Arithmetic, comparisons and choices, with PyTorch's slopes at their kinks."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit.interop.aten import checks
from layerkit.interop.aten.slopes import nonzero, with_slopes
from layerkit.interop.aten.table import Array, Result, cast, is_float, is_integer, moves, translates


def unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def binary(function: Any) -> Callable[..., Any]:
    return lambda x, y: function(fitted(x, y), fitted(y, x))


def fitted(value: Any, x: Any) -> Any:
    """A number or a scalar, as PyTorch reads it beside the array `x`."""
    if is_float(value) and is_float(x) and x.ndim and not value.ndim:
        return value.astype(x.dtype)
    if not (isinstance(value, int) and isinstance(x, Array)):
        return value
    if is_integer(x) and x.dtype.itemsize < 4:
        return np.int64(value).astype(x.dtype)
    # JAX reads a Python int as an int32, which may be too small.
    return float(value) if jnp.issubdtype(x.dtype, jnp.inexact) else value


def as_type(value: Any, dtype: Any) -> Array:
    """The ends of PyTorch's 64-bit types, which stand for infinity, become those of 32-bit ones."""
    if isinstance(value, Array) or np.dtype(dtype).itemsize < 4:
        is_float_type = isinstance(value, int) and jnp.issubdtype(dtype, jnp.floating)
        return cast(float(value) if is_float_type else value, dtype)
    if isinstance(value, int) and jnp.issubdtype(dtype, jnp.integer):
        value = min(max(value, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max)
    elif isinstance(value, int | float) and jnp.issubdtype(dtype, jnp.floating):
        most = float(jnp.finfo(dtype).max)
        value = min(max(float(value), -most), most) if math.isfinite(value) else value
    return jnp.asarray(value, dtype)


def _rounds_once(x: Any, y: Any, alpha: float = 1) -> bool:
    """Whether a half type gives what float32 would, since it holds both operands exactly."""
    dtypes = {each.dtype for each in (x, y) if isinstance(each, Array)}
    if len(dtypes) != 1 or alpha != 1 or not (is_float(x) or is_float(y)):
        return False
    (dtype,) = dtypes
    numbers = [each for each in (x, y) if not isinstance(each, Array)]
    with np.errstate(over="ignore"):
        return all(n == float(np.float64(n.real).astype(dtype)) for n in numbers)


for _name, _function in {
    **{name: getattr(jnp, name) for name in ("ceil", "floor", "trunc")},
    **{name: getattr(jnp, name) for name in ("isnan", "isinf", "isfinite", "signbit")},
    "neg": jnp.negative,
    "logical_not": jnp.logical_not,
    "bitwise_not": jnp.invert,
    "real": jnp.real,
    "imag": jnp.imag,
    "conj _conj conj_physical _conj_physical": jnp.conj,
}.items():
    moves(_name)(unary(_function))

translates("square", promotes=True)(unary(jnp.square))
translates("reciprocal", promotes=True)(unary(jnp.reciprocal))
translates("mul", promotes=True, keeps_half=_rounds_once)(binary(jnp.multiply))
translates("complex")(lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)))

for _name, _function in {
    "maximum max.other": jnp.maximum,
    "minimum min.other": jnp.minimum,
    # The first operand takes the whole gradient of a tie.
    "fmax": lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
    "fmin": lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
    "copysign": with_slopes(jnp.copysign, lambda x, _, y: (y / nonzero(x), 0)),
    "nextafter": with_slopes(jnp.nextafter, lambda x, to, _: (jnp.where(x == to, 0, 1.0), 0)),
    "bitwise_and __and__": jnp.bitwise_and,
    "bitwise_or __or__": jnp.bitwise_or,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
}.items():
    moves(_name, promotes=True)(binary(_function))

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
}.items():
    moves(_name)(binary(_function))


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * fitted(int(factor) if is_integer(x) else factor, x)


@translates("add", promotes=True, keeps_half=_rounds_once)
def add(x: Array, y: Any, alpha: float = 1) -> Array:
    return jnp.add(x, fitted(scaled(y, alpha), x))


@translates("sub", promotes=True, keeps_half=_rounds_once)
def sub(x: Array, y: Any, alpha: float = 1) -> Array:
    return x - fitted(scaled(y, alpha), x)


@translates("rsub", promotes=True, keeps_half=_rounds_once)
def rsub(x: Array, y: Any, alpha: float = 1) -> Array:
    return fitted(y, x) - scaled(x, alpha)


def exact_quotient(x: Any, y: Any) -> Array:
    """The barrier keeps XLA from multiplying by the reciprocal."""
    x, y = jnp.broadcast_arrays(x, jnp.asarray(y, jnp.result_type(x, y)))
    return x / lax.optimization_barrier(y)


def _division(function: Callable[..., Array]) -> Callable[..., Array]:
    def divide(x: Any, y: Any) -> Array:
        is_whole = is_integer(x) or is_integer(y)
        return binary(function)(x, checks.divisor(y) if is_whole else y)

    return divide


def _truncated_quotient(x: Array, y: Any) -> Array:
    if is_integer(x):
        return lax.div(*jnp.broadcast_arrays(x, jnp.asarray(y, x.dtype)))
    return jnp.trunc(exact_quotient(x, y))


for _name in ("floor_divide", "remainder", "fmod"):
    translates(_name, promotes=True)(_division(getattr(jnp, _name)))


def _div(quotient: Callable[..., Array]) -> Callable[..., Array]:
    def div(x: Array, y: Any, *, rounding_mode: str | None = None) -> Array:
        if rounding_mode is None:
            return quotient(x, fitted(y, x))
        return _division(jnp.floor_divide if rounding_mode == "floor" else _truncated_quotient)(
            x, y
        )

    return div


translates("div true_divide", promotes=True, keeps_half=_rounds_once, exactly=_div(exact_quotient))(
    _div(jnp.true_divide)
)


@moves("abs")
def absolute(x: Array) -> Array:
    """Its slope at zero is zero, where JAX's is one."""
    return jnp.where(x == 0, 0, jnp.abs(x))


@moves("sign sgn")
def sign(x: Array) -> Array:
    """A real NaN has the sign zero. JAX's complex sign has no derivative."""
    if jnp.iscomplexobj(x):
        return jnp.where(x == 0, 0, x / jnp.abs(nonzero(x)))
    return x if x.dtype == bool else jnp.sign(jnp.where(jnp.isnan(x), 0, x))


@translates("round")
def rounded(x: Array, *, decimals: int = 0) -> Array:
    if not decimals:
        return jnp.round(x)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return exact_quotient(jnp.round(x * scale), scale)
    return jnp.round(exact_quotient(x, scale)) * scale


def _bounded(x: Array, bound: Any, is_past: Callable[..., Array]) -> Array:
    if bound is None:
        return x
    bound = fitted(bound, x)
    is_replaced = is_past(x, bound)
    if is_float(bound) or (isinstance(bound, float) and math.isnan(bound)):
        is_replaced |= jnp.isnan(bound)
    return jnp.where(is_replaced, bound, x)


@translates("clamp clip", promotes=True)
def clamp(x: Array, low: Any, high: Any) -> Array:
    """At a bound the slope is one, where that of `jnp.clip` is a half."""
    if is_float(low) and is_float(high):
        # PyTorch gives a lower bound no gradient where it meets the upper one.
        low = jnp.where(low == high, lax.stop_gradient(low), low)
    return _bounded(_bounded(x, low, jnp.less), high, jnp.greater)


translates("clamp_min", promotes=True)(lambda x, low: clamp(x, low, None))
translates("clamp_max", promotes=True)(lambda x, high: clamp(x, None, high))


@moves("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def where(condition: Array, x: Any, y: Any, *, result: Result) -> Array:
    return jnp.where(condition, as_type(x, result.dtype), as_type(y, result.dtype))


@moves("masked_fill")
def masked_fill(x: Array, mask: Array, value: Any, *, result: Result) -> Array:
    return where(mask, value, x, result=result)


@moves("nan_to_num")
def nan_to_num(x: Array, nan: float | None, high: float | None, low: float | None) -> Array:
    return jnp.nan_to_num(x, nan=nan or 0.0, posinf=high, neginf=low)


@translates("lerp", promotes=True)
def lerp(start: Array, end: Array, weight: Any) -> Array:
    return (1 - weight) * start + weight * end
