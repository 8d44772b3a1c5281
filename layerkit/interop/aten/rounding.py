"""Finds the steps whose last bit matters, because their result is rounded or compared.

XLA divides by a constant, or by a broadcast array, by multiplying with its reciprocal. That is
quicker, and off by one bit at most, but it makes `(82 / 41).floor()` 1.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

_STEPWISE = {"floor", "ceil", "trunc", "round", "bucketize", "searchsorted", "remainder", "fmod"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_COPIES = {
    "to",
    "_to_copy",
    "type_as",
    "prims::convert_element_type",
    "copy",
    "clone",
    "contiguous",
}
# A result of these is often a whole number just where their exact operand makes it one.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "true_divide", "neg", "abs", "mean", "sqrt", "log2"),
    *("log10", "clamp", "clip", "clamp_min", "clamp_max", "reshape", "cat", "stack"),
}


def with_exact_steps(steps: Sequence[Any]) -> list[Any]:
    """A program's steps and writes, with the `exactly` form of each step that needs it."""
    matters: set[int] = set()
    result = []
    for step in reversed(steps):
        translation = getattr(step, "translation", None)
        if translation is None:
            if id(step.target) in matters:
                matters.add(id(step.value))
        else:
            is_needed = id(step.name) in matters
            passes_on = step.is_view or translation.name in _COPIES | _ARITHMETIC
            if is_stepwise(step) or (is_needed and passes_on):
                matters.update(map(id, jax.tree.leaves(step.args)))
            if is_needed and translation.exactly:
                exact = dataclasses.replace(translation, function=translation.exactly)
                step = dataclasses.replace(step, translation=exact)
        result.append(step)
    return result[::-1]


def is_stepwise(step: Any) -> bool:
    name = step.translation.name
    if name in _COPIES:
        return jnp.issubdtype(step.result.dtype, jnp.integer)
    # Rounding changes no sign.
    return name in _STEPWISE or (name in _COMPARISONS and step.args[1] != 0)
