"""Writes what a step computes as a sum of products, so that equal formulas compare equal.

`(1 − z)·n + z·h` and `n + z·(h − n)` then are one formula, as are a gate's terms in any order.
"""

import dataclasses
import itertools
import operator
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
from jax import lax

from layerkit._graph import numbers
from layerkit._graph.graph import SEARCH_LIMIT, Node, Value
from layerkit._graph.layers import activation
from layerkit._graph.layers.recurrence.entries import Entries, along
from layerkit._graph.matching import MismatchError

# These copies leave the derivative as it is, and the others only the value.
_PLAIN_COPIES = ("convert_element_type", "copy", "pvary")
_EQUAL_COPIES = (*_PLAIN_COPIES, "stop_gradient", "name", "sharding_constraint")
NO_CELL = "its step is no LSTM, GRU or RNN cell"
_UNSHARED = "its weights differ from step to step, or between sequences"


@dataclasses.dataclass(frozen=True)
class Formula:
    """A sum of terms. Each is a set of factors, and the number that multiplies them."""

    terms: dict[frozenset[Any], float]

    @staticmethod
    def of(*factors: Any, number: float = 1.0) -> "Formula":
        return Formula.sum([(frozenset(factors), number)])

    @staticmethod
    def sum(terms: Iterable[tuple[frozenset[Any], float]]) -> "Formula":
        """Terms that cancel are kept, with a zero: they may hold NaN, and so must not be lost."""
        total: dict[frozenset[Any], float] = {}
        for factors, number in terms:
            total[factors] = total.get(factors, 0.0) + number
        if len(total) > SEARCH_LIMIT:
            raise MismatchError(NO_CELL)
        return Formula(dict(filter(any, total.items())))

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: "Formula") -> "Formula":
        return Formula.sum([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Formula") -> "Formula":
        return self + -other

    def __neg__(self) -> "Formula":
        return Formula.sum((factors, -number) for factors, number in self.terms.items())

    def __mul__(self, other: "Formula") -> "Formula":
        # A product with zero keeps its factors too.
        first, second = (each.terms or {frozenset(): 0.0} for each in (self, other))
        pairs = list(itertools.product(first.items(), second.items()))
        if any(a & b for (a, _), (b, _) in pairs):
            raise MismatchError(NO_CELL)
        return Formula.sum((a | b, m * n) for (a, m), (b, n) in pairs)

    def factors(self, kind: type = object) -> list[Any]:
        found = (each for factors in self.terms for each in factors if isinstance(each, kind))
        return list(dict.fromkeys(found))

    def only(self, kind: type) -> Any:
        """The factor of this kind that the formula just is, or else None."""
        return next((each for each in self.factors(kind) if self == Formula.of(each)), None)

    def by(self, factor: Any) -> tuple["Formula", "Formula"]:
        """What multiplies a factor, and the terms without it."""
        terms = self.terms.items()
        inner = Formula.sum((each - {factor}, n) for each, n in terms if factor in each)
        return inner, Formula.sum(term for term in terms if factor not in term[0])


ZERO, ONE = Formula.sum([]), Formula.of()


@dataclasses.dataclass(frozen=True)
class Product:
    """`operand @ weights`, where the weights are the same at every step."""

    operand: Formula
    weights: Entries


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    argument: Formula


@dataclasses.dataclass(frozen=True)
class Choice:
    """`where(flags, chosen, otherwise)`, with one flag for each sequence."""

    flags: Entries
    chosen: Formula
    otherwise: Formula


class Reader:
    """Reads the formulas in a loop's body. What does not depend on the state may stay `Entries`.

    Attributes:
      stateful: the values that depend on the state.
      varying: those that change from step to step.
      is_exact: a formula has the same derivatives as its equations, and not only their values.
    """

    def __init__(self, stateful: Container[Value], varying: Container[Value], is_exact: bool):
        self.stateful, self.varying, self.is_exact = stateful, varying, is_exact
        self._formulas: dict[Entries, Formula] = {}

    def choices(self) -> Iterator[Choice]:
        return filter(None, (formula.only(Choice) for formula in self._formulas.values()))

    def is_given(self, formula: Formula) -> bool:
        """Whether it is a sum of multiples of entries that do not depend on the state."""
        return all(len(factors) < 2 for factors in formula.terms) and all(
            isinstance(each, Entries) and each.value not in self.stateful
            for each in formula.factors()
        )

    def is_fixed(self, formula: Formula) -> bool:
        """Whether it is such a sum, and the same at every step."""
        return self.is_given(formula) and all(
            e.value not in self.varying for e in formula.factors()
        )

    def formula(self, entries: Entries, depth: int = 0) -> Formula:
        if entries not in self._formulas:
            origin, *others = self._origins(entries)
            try:
                if others:
                    origin = entries
                    raise MismatchError("its state is joined from several parts")
                self._formulas[entries] = self._expand(origin, depth + 1)
            except MismatchError:
                if origin.value in self.stateful:
                    raise
                self._formulas[entries] = Formula.of(origin)
        return self._formulas[entries]

    def flags(self, select: Node, entries: Entries) -> Entries:
        """The condition under which a `select_n` takes these entries from its last operand."""
        (flags, *others) = self._origins(Entries.at(select.inputs[0], *entries.coordinates()))
        is_plain = len(select.inputs) == 3 and flags.value.dtype == bool and not others
        if not is_plain or flags.value in self.stateful or not flags.columns_are_equal:
            raise MismatchError("it chooses by its state, or for each unit alone")
        return flags.first_column()

    def _origins(self, entries: Entries) -> list[Entries]:
        """The same entries before all moves and copies, in runs of columns."""
        while True:
            copy = entries.value.made_by(*(_PLAIN_COPIES if self.is_exact else _EQUAL_COPIES))
            if copy and copy.inputs[0].dtype == entries.value.dtype:
                entries = dataclasses.replace(entries, value=copy.inputs[0])
            elif len(parts := entries.sources()) == 1:
                entries = parts[0]
            else:
                return [each for part in parts for each in self._origins(part)] or [entries]

    def _expand(self, entries: Entries, depth: int) -> Formula:
        value, node = entries.value, entries.value.producer
        if value.dtype != np.float32:
            raise MismatchError(f"its type is {value.dtype}")
        written = node.inputs[0] if node and node.name == "convert_element_type" else value
        if written.producer is None and (number := numbers.literal(written)) is not None:
            return Formula.of(number=number)
        if node is None or value not in self.varying:
            return Formula.of(entries)
        if depth > SEARCH_LIMIT:
            raise MismatchError(NO_CELL)

        def read(operand: Value) -> Formula:
            return self.formula(Entries.at(operand, *entries.coordinates()), depth)

        if node.name == "dot_general":
            return self._product(node, entries, depth)
        if value in self.stateful and (function := self._function(node)):
            return Formula.of(Function(function[0], read(function[1])))
        if node.name in ("add", "sub", "neg"):
            return getattr(operator, node.name)(*map(read, node.inputs))
        if value in self.stateful and node.name == "mul":
            return read(node.inputs[0]) * read(node.inputs[1])
        if value in self.stateful and node.name == "div":
            divisor = read(node.inputs[1]).terms
            if divisor.keys() == ONE.terms.keys():
                return read(node.inputs[0]) * Formula.of(number=1 / divisor[frozenset()])
        if value in self.stateful and node.name == "select_n":
            flags, (otherwise, chosen) = self.flags(node, entries), map(read, node.inputs[1:])
            return chosen if chosen == otherwise else Formula.of(Choice(flags, chosen, otherwise))
        raise MismatchError(f"its step applies {_described(node)} to the state")

    def _function(self, node: Node) -> tuple[str, Value] | None:
        if node.name in ("tanh", "logistic"):
            return node.name.replace("logistic", "sigmoid"), node.inputs[0]
        if node.name in ("div", "mul", "add") and any(v not in self.varying for v in node.inputs):
            return activation.named(node.output, ["sigmoid"], activation.SMOOTH | {"exp"})
        function, x = activation.rectifier(node) or (None, None)
        if function and x and str(function) == "relu":
            if self.is_exact and function.slope_at_zero:
                raise MismatchError("its ReLU has a slope at zero, unlike jax.nn.relu")
            return "relu", x
        return None

    def _product(self, node: Node, entries: Entries, depth: int) -> Formula:
        (contracted, batch), precision = node.params["dimension_numbers"], node.params["precision"]
        is_float32 = all(each.dtype == np.float32 for each in node.inputs)
        if not is_float32 or not isinstance(precision, tuple | lax.Precision | None):
            raise MismatchError("its products are not in float32")
        if batch[0] or len(contracted[0]) != 1:
            raise MismatchError(_UNSHARED)
        split = [len(node.inputs[0].shape) - 1]
        rows, columns = (np.split(each, split) for each in entries.coordinates())
        # The sequences come from the data. With just one, that is what changes from step to step.
        side = int(rows[1].any() or (not rows[0].any() and node.inputs[0] not in self.varying))
        x, weights = node.inputs[side], node.inputs[1 - side]
        (own,), (other,) = contracted[side], contracted[1 - side]
        if not all(x.shape):
            raise MismatchError("it multiplies an empty array")
        if weights in self.varying:
            raise MismatchError(_UNSHARED)
        if rows[1 - side].any() or np.ptp(columns[side], 1).any():
            raise MismatchError("its step mixes the sequences with their features")
        operand = Entries.at(
            x,
            np.insert(rows[side], own, 0, 0),
            np.insert(columns[side][:, :1], own, 0, 0) + along(x, own),
        )
        inner, outer = along(weights, other), np.insert(columns[1 - side], other, 0, 0)
        total, first = ZERO, 0
        # A product with a concatenation, as of the input and the state, is one with each part.
        for part in self._origins(operand):
            last, is_state = first + part.shape[1], part.value in self.stateful
            formula = self.formula(part, depth) if is_state else Formula.of(part)
            total += Formula.of(Product(formula, Entries.at(weights, inner[:, first:last], outer)))
            first = last
        return total


def _described(node: Node) -> str:
    if node.name in ("custom_jvp_call", "custom_vjp_call"):
        return "a function with a derivative of its own"
    return getattr(node.name, "__name__", node.primitive.name)
