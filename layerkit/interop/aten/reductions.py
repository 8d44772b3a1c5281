"""Sums, extremes, spreads and orders along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.elementwise import absolute
from layerkit.interop.aten.table import Array, translates

Axes = int | Sequence[int] | None


def _axes(x: Array, axes: Axes) -> Any:
    """To PyTorch, an empty list means every axis, and a scalar has an axis 0."""
    if axes is None or not x.ndim:
        return None
    return axes if isinstance(axes, int) else tuple(axes) or None


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda x, axes=None, keep=False: function(x, _axes(x, axes), keepdims=keep)


for _name, _function in {
    "sum": jnp.sum,
    "nansum": jnp.nansum,
    "mean": jnp.mean,
    "prod": jnp.prod,
    "amax max.default": jnp.max,
    "amin min.default": jnp.min,
    "logsumexp": jax.nn.logsumexp,
}.items():
    translates(_name, promotes=True)(_reduction(_function))

for _name in ("all", "any", "argmax", "argmin"):
    translates(_name)(_reduction(getattr(jnp, _name)))

translates("cumsum", promotes=True)(lambda x, axis: jnp.cumsum(x, axis))
translates("cumprod", promotes=True)(lambda x, axis: jnp.cumprod(x, axis))
translates("logcumsumexp")(lambda x, axis: lax.cumlogsumexp(x, axis % x.ndim))


def _picked(x: Array, indices: Array, axis: int, keep: bool) -> list[Array]:
    """One entry takes the whole gradient, where `jnp.max` shares it among equals."""
    pair = [jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices]
    return pair if keep else [each.squeeze(axis) for each in pair]


@translates("max.dim")
def largest(x: Array, axis: int, keep: bool) -> list[Array]:
    return _picked(x, jnp.argmax(x, axis, keepdims=True), axis, keep)


@translates("min.dim")
def smallest(x: Array, axis: int, keep: bool) -> list[Array]:
    return _picked(x, jnp.argmin(x, axis, keepdims=True), axis, keep)


@translates("sort")
def sort(x: Array, axis: int, descending: bool, *, stable: bool | None = None) -> list[Array]:
    return _picked(x, jnp.argsort(x, axis, descending=descending), axis, keep=True)


@translates("sort.stable")
def stable_sort(x: Array, *, stable: bool | None, dim: int, descending: bool) -> list[Array]:
    return sort(x, dim, descending)


@translates("topk")
def top_k(x: Array, count: int, axis: int, is_largest: bool, _: bool) -> list[Array]:
    return [lax.slice_in_dim(each, 0, count, axis=axis) for each in sort(x, axis, is_largest)]


@translates("kthvalue")
def kth_value(x: Array, rank: int, axis: int, keep: bool) -> list[Array]:
    return [lax.index_in_dim(each, rank - 1, axis % x.ndim, keep) for each in sort(x, axis, False)]


@translates("median.dim")
def median(x: Array, axis: int, keep: bool) -> list[Array]:
    """The lower of two middle values."""
    return kth_value(x, (x.shape[axis] + 1) // 2, axis, keep)


translates("median.default")(lambda x: median(x.ravel(), 0, False)[0])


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


@translates("var.correction")
def variance(x: Array, axes: Axes, *, correction: float | None, keepdim: bool) -> Array:
    lost = 1 if correction is None else correction
    axes = _axes(x, axes)
    squares = jnp.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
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
