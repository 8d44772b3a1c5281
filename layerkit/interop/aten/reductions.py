"""Sums, extremes, spreads and orders along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.elementwise import absolute, exact_quotient
from layerkit.interop.aten.table import Array, cast, is_float, moves, translates
from layerkit.interop.aten.transcendental import log_add_exp

Axes = int | Sequence[int] | None


def _axes(x: Array, axes: Axes) -> Any:
    """To PyTorch, an empty list means every axis, and a scalar has an axis 0."""
    if axes is None or not x.ndim:
        return None
    return axes if isinstance(axes, int) else tuple(axes) or None


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda x, axes=None, keep=False: function(x, _axes(x, axes), keepdims=keep)


def _exact_mean(x: Array, axes: Axes = None, keep: bool = False) -> Array:
    total = x.sum(_axes(x, axes), keepdims=keep)
    return exact_quotient(total, x.size // total.size)


for _name, _function in {
    "sum": jnp.sum,
    "nansum": jnp.nansum,
    "prod": jnp.prod,
    "logsumexp": jax.nn.logsumexp,
}.items():
    translates(_name, promotes=True)(_reduction(_function))

translates("mean", promotes=True, exactly=_exact_mean)(_reduction(jnp.mean))

for _name, _function in {
    "amax max.default": jnp.max,
    "amin min.default": jnp.min,
    "argmax": jnp.argmax,
    "argmin": jnp.argmin,
}.items():
    moves(_name)(_reduction(_function))


def _logical(function: Any) -> Callable[..., Any]:
    """For these two alone, an empty list means no axis."""

    def reduce(x: Array, axes: Axes = None, keep: bool = False) -> Array:
        return function(cast(x, bool), () if axes == [] else _axes(x, axes), keepdims=keep)

    return reduce


moves("all")(_logical(jnp.all))
moves("any")(_logical(jnp.any))

translates("cumsum", promotes=True, lifts_scalars=True)(lambda x, axis: jnp.cumsum(x, axis))
translates("cumprod", promotes=True, lifts_scalars=True)(lambda x, axis: jnp.cumprod(x, axis))


@translates("logcumsumexp", lifts_scalars=True, unless=lambda x, _: x.is_complex())
def log_cumulative_sum_exp(x: Array, axis: int) -> Array:
    return lax.associative_scan(log_add_exp, x, axis=axis)


def _picked(x: Array, indices: Array, axis: int, keep: bool) -> list[Array]:
    """One entry takes the whole gradient, where `jnp.max` shares it among equals."""
    pair = [jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices]
    return pair if keep else [each.squeeze(axis) for each in pair]


@moves("max.dim", lifts_scalars=True)
def largest(x: Array, axis: int, keep: bool) -> list[Array]:
    return _picked(x, jnp.argmax(x, axis, keepdims=True), axis, keep)


@moves("min.dim", lifts_scalars=True)
def smallest(x: Array, axis: int, keep: bool) -> list[Array]:
    return _picked(x, jnp.argmin(x, axis, keepdims=True), axis, keep)


@moves("sort", lifts_scalars=True)
def sort(x: Array, axis: int, descending: bool, *, stable: bool | None = None) -> list[Array]:
    return _picked(x, jnp.argsort(x, axis, descending=descending), axis, keep=True)


@moves("sort.stable", lifts_scalars=True)
def stable_sort(x: Array, *, stable: bool | None, dim: int, descending: bool) -> list[Array]:
    return sort(x, dim, descending)


@moves("topk", lifts_scalars=True)
def top_k(x: Array, count: int, axis: int, is_largest: bool, _: bool) -> list[Array]:
    return [lax.slice_in_dim(each, 0, count, axis=axis) for each in sort(x, axis, is_largest)]


@moves("kthvalue", lifts_scalars=True)
def kth_value(x: Array, rank: int, axis: int, keep: bool) -> list[Array]:
    return [lax.index_in_dim(each, rank - 1, axis % x.ndim, keep) for each in sort(x, axis, False)]


@moves("median.dim", lifts_scalars=True)
def median(x: Array, axis: int, keep: bool) -> list[Array]:
    """The lower of two middle values, or else the first NaN."""
    _, middle = kth_value(x, (x.shape[axis] + 1) // 2, axis, True)
    is_nan = jnp.isnan(x)
    first_nan = is_nan.argmax(axis, keepdims=True)
    return _picked(x, jnp.where(is_nan.any(axis, keepdims=True), first_nan, middle), axis, keep)


@translates("median.default")
def median_of_all(x: Array) -> Array:
    """Equal entries share the gradient."""
    if not x.size:
        return jnp.array(jnp.nan)
    middle = lax.stop_gradient(median(x.ravel(), 0, False)[0])
    return jnp.where(x > middle, -jnp.inf, x).max() if is_float(x) else middle


def _running_extreme(accumulate: Callable[..., Array]) -> Callable[..., list[Array]]:
    """The last of equals wins, and a NaN beats every number."""

    def function(x: Array, axis: int) -> list[Array]:
        axis %= x.ndim
        wins = (x == accumulate(lax.stop_gradient(x), axis)) | jnp.isnan(x)
        positions = lax.broadcasted_iota(jnp.int32, x.shape, axis)
        return _picked(x, lax.cummax(jnp.where(wins, positions, 0), axis), axis, keep=True)

    return function


moves("cummax", lifts_scalars=True)(_running_extreme(lax.cummax))
moves("cummin", lifts_scalars=True)(_running_extreme(lax.cummin))


def _root(x: Array, order: float = 2) -> Array:
    """Its slope at zero is zero, as PyTorch's norms and deviations have it, and not infinite."""
    root = jnp.sqrt if order == 2 else lambda x: x ** (1 / order)
    return _with_flat_zero(root)(x)


def _with_flat_zero(root: Callable[[Array], Array]) -> Callable[[Array], Array]:
    function = jax.custom_jvp(lambda x: root(x))

    @function.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (x,), is_zero = primals, primals[0] == 0
        tangent = jax.jvp(root, (jnp.where(is_zero, 1, x),), tangents)[1]
        return function(x), jnp.where(is_zero, 0, tangent)

    return function


def _squared_size(x: Array) -> Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


@translates("var.correction")
def variance(x: Array, axes: Axes, *, correction: float | None, keepdim: bool) -> Array:
    lost = 1 if correction is None else correction
    axes = _axes(x, axes)
    squares = _squared_size(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
    return squares / max(x.size // max(squares.size, 1) - lost, 0)


@translates("std.correction")
def deviation(x: Array, axes: Axes, *, correction: float | None, keepdim: bool) -> Array:
    return _root(variance(x, axes, correction=correction, keepdim=keepdim))


def _with_mean(spread: Callable[..., Array]) -> Callable[..., Any]:
    return lambda x, axes, *, correction, keepdim: (
        spread(x, axes, correction=correction, keepdim=keepdim),
        x.mean(_axes(x, axes), keepdims=keepdim),
    )


translates("var_mean.correction")(_with_mean(variance))
translates("std_mean.correction")(_with_mean(deviation))


@translates("linalg_vector_norm norm")
def vector_norm(x: Array, order: float | None, axes: Axes = None, keep: bool = False) -> Array:
    order, axes = 2 if order is None else order, _axes(x, axes)
    if order == 2 and not jnp.iscomplexobj(x):
        return _root(jnp.square(x).sum(axes, keepdims=keep))
    if math.isinf(order):
        return (jnp.max if order > 0 else jnp.min)(absolute(x), axes, keepdims=keep)
    if order == 0:
        return (x != 0).sum(axes, keepdims=keep)
    return _root((absolute(x) ** order).sum(axes, keepdims=keep), order)


@translates("_weight_norm")
def weight_norm(direction: Array, length: Array, axis: int) -> Array:
    """An axis of -1 stands for none."""
    axes = [i for i in range(direction.ndim) if axis == -1 or i != axis % direction.ndim]
    return direction * (length / _root(jnp.square(direction).sum(axes, keepdims=True)))
