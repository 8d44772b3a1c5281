"""Gives a function PyTorch's derivative, where JAX would derive another one from its formula."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from layerkit.interop.aten.table import Array


def with_slopes(
    function: Callable[..., Array], slopes: Callable[..., Sequence[Any]]
) -> Callable[..., Array]:
    """An entrywise function, with `slopes(*arguments, result)` as its partial derivatives."""
    custom = jax.custom_jvp(lambda *args: function(*args))

    def rule(args: Any, tangents: Any) -> tuple[Array, Array]:
        result = custom(*args)
        # An infinite slope must not meet the zeros of an argument that nobody differentiates.
        pairs = zip(slopes(*args, result), tangents, strict=True)
        terms = [slope * each for slope, each in pairs if not isinstance(each, SymbolicZero)]
        return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)

    custom.defjvp(rule, symbolic_zeros=True)

    def call(*args: Any) -> Array:
        dtype = jnp.result_type(*args)
        return custom(*jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in args)))

    return call


def nonzero(x: Array) -> Array:
    """With ones for its zeros, so that the branch that a `where` leaves out stays finite."""
    return jnp.where(x == 0, 1, x)


scale_gradient = with_slopes(lambda x, factor: x, lambda x, factor, _: (factor, 0))
