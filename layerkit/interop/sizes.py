"""Numbers that follow from the shapes of a call's inputs, as data that needs no torch."""

import dataclasses
import fractions
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Shapes = tuple[tuple[int, ...], ...]

# Its two operands are the position of an input, and one of its axes.
SIZE = "size"
# No size comes near this. It keeps a damaged file from computing with ever longer integers.
_LARGEST = 2**256


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > _LARGEST.bit_length():
        raise OverflowError(f"a size is raised to the power of {exponent}")
    return (fractions.Fraction(base) if exponent < 0 and type(base) is int else base) ** exponent


# Saved files hold these names, so none may change or go.
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *each: all(each),
    "or": lambda *each: any(each),
    "not": operator.not_,
    "ratio": fractions.Fraction,
    "abs": abs,
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
    "sqrt": math.sqrt,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """`SIZE` or one of `OPERATORS`, applied to numbers and to other formulas."""

    operator: str
    operands: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A tensor's shape, in numbers or formulas, and PyTorch's type for it."""

    shape: tuple[int | Formula, ...]
    dtype: np.dtype


class Sizes:
    """The values of formulas, for inputs of these shapes."""

    def __init__(self, shapes: Shapes = ()) -> None:
        self._shapes = shapes
        self._known: dict[Formula, Any] = {}

    def __call__(self, formula: Any) -> Any:
        if not isinstance(formula, Formula):
            return formula
        if formula not in self._known:
            operands = list(map(self, formula.operands))
            if formula.operator == SIZE:
                value = self._shapes[operands[0]][operands[1]]
            else:
                value = OPERATORS[formula.operator](*operands)
            if abs(value) > _LARGEST:
                raise OverflowError("a size is too large")
            is_whole = isinstance(value, fractions.Fraction) and value.denominator == 1
            self._known[formula] = int(value) if is_whole else value
        return self._known[formula]

    def satisfy(self, guards: Sequence[Formula]) -> bool:
        try:
            return all(map(self, guards))
        except (ArithmeticError, ValueError):
            # A guard may divide by a size that a later one keeps from zero.
            return False
