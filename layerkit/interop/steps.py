"""The steps of a program that are none of ATen's operations, and how any step is found by name."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit.interop import aten, derivatives
from layerkit.interop.aten import checks
from layerkit.interop.aten.table import Translation


def _constant(value: Any, *, result: Any) -> jax.Array:
    return jnp.broadcast_to(value, result.shape)


def _either(true: Any, false: Any, condition: Any, operands: Sequence[Any], *, key: Any) -> Any:
    branches = (lambda branch=branch: branch(operands, key)[0] for branch in (true, false))
    return jax.lax.cond(jnp.reshape(condition, ()), *branches)


ELEMENT = Translation("getitem", operator.getitem)
CONSTANT = Translation("constant", _constant)
ASSERTION = Translation("assertion", checks.provided)
COND = Translation("cond", _either)
BACKWARD = Translation("backward", derivatives.with_backward)
NO_BACKWARD = Translation("no_backward", lambda *args: derivatives.without_derivative(*args))

_OWN = {each.name: each for each in (ELEMENT, CONSTANT, ASSERTION, COND, BACKWARD, NO_BACKWARD)}


def named(operation: str) -> Translation | None:
    """`operation` is one of the steps above, or ATen's name with its overload: `add.Tensor`."""
    name, _, overload = operation.partition(".")
    return aten.entry(name, overload) if overload else _OWN.get(name)
