"""Tells an LSTM, a GRU or a plain RNN by the formulas of its state, and finds its gates."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerkit._graph.graph import Value
from layerkit._graph.layers.recurrence.entries import Entries
from layerkit._graph.layers.recurrence.formulas import (
    NO_CELL,
    ONE,
    ZERO,
    Choice,
    Formula,
    Function,
    Product,
    Reader,
)
from layerkit._graph.matching import MismatchError, history
from layerkit._graph.operations import VIEWS
from layerkit.recurrent.definition import Cell


class Gate(NamedTuple):
    """The sum that a gate squashes. Each formula here is a sum of multiples of `Entries`.

    Attributes:
      hidden: the weights of the state.
      weights: those of each input.
      bias: what is the same for every step and sequence.
      others: the terms that are none of these, such as a product that was made before the loop.
      hidden_bias: for a GRU's candidate, the bias that the reset gate multiplies.
    """

    hidden: Formula
    weights: dict[Entries, Formula]
    bias: Formula
    others: Formula
    peephole: Formula
    hidden_bias: Formula = ZERO


class Condition(NamedTuple):
    """It holds for a sequence whose flag has this value."""

    flags: Entries
    when: bool


class Part(NamedTuple):
    """One part of the state, and what a step does to it.

    Attributes:
      new: it is `unmasked` where `valid` holds, and else `old`.
      start: what the cell reads. It is `initial` where `restart` holds, and else `old`.
    """

    old: Entries
    new: Formula
    unmasked: Formula
    valid: Condition | None
    start: Formula
    initial: Formula
    restart: Condition | None


class Match(NamedTuple):
    """The gates and the parts are in the order of layerkit's own layer."""

    kind: str
    cell: Cell
    gates: list[Gate]
    parts: Sequence[Part]

    @property
    def inputs(self) -> list[Entries]:
        """What every gate reads through weights, if that is all that they read."""
        first = self.gates[0].weights
        is_all = all(g.weights.keys() == first.keys() and g.others == ZERO for g in self.gates)
        return list(first) if is_all else []


def match(reader: Reader, carries: Sequence[tuple[Entries, Entries]]) -> Match:
    """`carries` holds each part of the state before and after a step."""
    parts = [_part(reader, old, reader.formula(new)) for old, new in carries]
    if len({(part.valid, part.restart) for part in parts}) > 1:
        raise MismatchError("the parts of its state have different masks")
    if len(parts) == 1:
        found = _rnn(reader, *parts) or _gru(reader, *parts)
    else:
        found = _lstm(reader, *parts) or _lstm(reader, *parts[::-1])
    if found is None:
        raise MismatchError(NO_CELL)
    return found


def with_earlier_product(found: Match, sequences: Mapping[Value, Value]) -> Match | None:
    """The same cell, reading the input of a product that is made for all steps before the loop.

    The kernels make that product a few steps at a time, and so never store it. `sequences` maps the
    body's inputs to the scan's operands.
    """
    gates = []
    for gate in found.gates:
        sums = gate.others.only(Entries)
        if gate.weights or sums is None or (operand := sequences.get(sums.value)) is None:
            return None
        behind = history(operand, lambda node: node.name in ("add", "sub", *VIEWS))
        varying = {value for value in behind if math.prod(value.shape) == math.prod(operand.shape)}
        reader = Reader((), varying, is_exact=True)
        try:
            outer = _gate(reader, reader.formula(sums.at_each_step(operand)), None)
        except MismatchError:
            return None
        bias = gate.bias + outer.bias
        gates.append(gate._replace(weights=outer.weights, bias=bias, others=outer.others))
    found = found._replace(gates=gates)
    return found if found.inputs else None


def _part(reader: Reader, old: Entries, new: Formula) -> Part:
    def alternative(choice: Choice | None) -> tuple[Formula, Condition] | None:
        """What it takes in place of the old state, and when."""
        if choice is None or Formula.of(old) not in (choice.chosen, choice.otherwise):
            return None
        when = choice.otherwise == Formula.of(old)
        return choice.chosen if when else choice.otherwise, Condition(choice.flags, when)

    unmasked, valid = alternative(new.only(Choice)) or (new, None)
    for choice in reader.choices():
        if (reset := alternative(choice)) and reader.is_fixed(reset[0]):
            return Part(old, new, unmasked, valid, Formula.of(choice), *reset)
    return Part(old, new, unmasked, valid, Formula.of(old), ZERO, None)


def _applied(formula: Formula, name: str) -> list[Function]:
    return [each for each in formula.factors(Function) if each.name == name]


def _rnn(reader: Reader, state: Part) -> Match | None:
    function = state.unmasked.only(Function)
    if function is None or function.name == "sigmoid":
        return None
    cell = Cell(activation=jnp.tanh if function.name == "tanh" else jax.nn.relu)
    return Match("RNN", cell, [_gate(reader, function.argument, state.start)], [state])


def _gru(reader: Reader, state: Part) -> Match | None:
    new, h = state.unmasked, state.start
    for z, n in itertools.product(_applied(new, "sigmoid"), _applied(new, "tanh")):
        update, candidate = Formula.of(z), Formula.of(n)
        # Some write it with the share that is kept, and some with the share that is replaced.
        for keeps, kept in ((z.argument, update), (-z.argument, ONE - update)):
            if new == kept * h + (ONE - kept) * candidate:
                return _gru_with(reader, state, _gate(reader, keeps, h), n.argument)
    return None


def _gru_with(reader: Reader, state: Part, update: Gate, total: Formula) -> Match | None:
    """Finds the reset gate, after or before the product in the candidate's sum."""
    h = state.start
    for r in _applied(total, "sigmoid"):
        inner, outer = total.by(r)
        recurrent, inputs = _gate(reader, inner, h), _gate(reader, outer, None)
        if not recurrent.weights and recurrent.others == ZERO:
            candidate = inputs._replace(hidden=recurrent.hidden, hidden_bias=recurrent.bias)
            return Match("GRU", Cell(), [_gate(reader, r.argument, h), update, candidate], [state])
    for r in (
        r for product in total.factors(Product) for r in _applied(product.operand, "sigmoid")
    ):
        gates = [_gate(reader, r.argument, h), update, _gate(reader, total, Formula.of(r) * h)]
        return Match("GRU", Cell(reset_after=False), gates, [state])
    return None


def _lstm(reader: Reader, cell: Part, hidden: Part) -> Match | None:
    c, h, squashed = cell.unmasked, hidden.unmasked, Function("tanh", cell.unmasked)
    sigmoids = _applied(c, "sigmoid")
    for i, f, g, o in itertools.product(
        sigmoids, sigmoids, _applied(c, "tanh"), _applied(h, "sigmoid")
    ):
        if c == Formula.of(f) * cell.start + Formula.of(i, g) and h == Formula.of(o, squashed):
            pairs = zip((i, f, g, o), (cell.start, cell.start, None, c), strict=True)
            gates = [_gate(reader, gate.argument, hidden.start, peeped) for gate, peeped in pairs]
            return Match("LSTM", Cell(), gates, [cell, hidden])
    return None


def _input(reader: Reader, operand: Formula) -> Entries | None:
    return operand.only(Entries) if reader.is_given(operand) else None


def _gate(
    reader: Reader, total: Formula, state: Formula | None, peeped: Formula | None = None
) -> Gate:
    """Sorts the terms of a sum. It may read a `state` through weights, and a cell by a peephole."""
    hidden = bias = others = peephole = rest = ZERO
    weights: dict[Entries, Formula] = {}
    for factors, number in total.terms.items():
        term = Formula.sum([(factors, number)])
        (factor,) = factors if len(factors) == 1 else (None,)
        if isinstance(factor, Product) and factor.operand == state:
            hidden += Formula.of(factor.weights, number=number)
        elif isinstance(factor, Product) and (x := _input(reader, factor.operand)):
            weights[x] = weights.get(x, ZERO) + Formula.of(factor.weights, number=number)
        elif reader.is_fixed(term) and all(each.rows_are_equal for each in factors):
            bias += term
        elif reader.is_given(term):
            others += term
        else:
            rest += term
    for each in rest.factors(Entries) if peeped else ():
        is_weight = reader.is_fixed(Formula.of(each)) and each.rows_are_equal
        if peeped and is_weight and rest == Formula.of(each) * peeped:
            peephole, rest = Formula.of(each), ZERO
    if rest != ZERO or (state and hidden == ZERO):
        raise MismatchError("a gate reads the state in another way than by a matrix of weights")
    return Gate(hidden, weights, bias, others, peephole)
