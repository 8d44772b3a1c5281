"""Gathers the weights, the input and the flags of a cell, as layerkit's own layer takes them."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._graph.layers.recurrence.cells import Condition, Match
from layerkit._graph.layers.recurrence.entries import Entries, side_by_side
from layerkit._graph.layers.recurrence.formulas import ZERO, Formula
from layerkit.recurrent.cells import GRUParams, LSTMParams, RNNParams

Array = jax.Array
# Gives the matrix of each step. The first axis has size one if all steps share it.
Read = Callable[[Entries], Array]


def needed(match: Match) -> Iterator[Entries]:
    """All that the cell reads beside its state."""
    for part in match.parts:
        yield from (condition.flags for condition in (part.valid, part.restart) if condition)
        yield from part.initial.factors(Entries)
    for hidden, weights, *others in match.gates:
        yield from weights
        yield from (
            each for f in (hidden, *weights.values(), *others) for each in f.factors(Entries)
        )


def weights_and_input(match: Match, read: Read, steps: int, precision: Any) -> tuple[Any, Array]:
    """The parameters of layerkit's layer, and its input of shape `(T, B, F)`."""
    gates, (batch, size) = match.gates, match.parts[0].old.shape

    def matrix(formulas: Sequence[Formula]) -> Array:
        return joined(formulas, read, size)[0]

    def vector(formulas: Sequence[Formula]) -> Array | None:
        if all(formula == ZERO for formula in formulas):
            return None
        return joined(formulas, lambda each: read(each.first_row()), size)[0, 0]

    inputs, bias = match.inputs, vector([gate.bias for gate in gates])
    if inputs:
        # What comes from before the loop has the rows of all steps in one matrix.
        x = _concatenated([read(each).reshape(-1, batch, each.shape[1]) for each in inputs])
        kernel = jnp.concatenate(
            [matrix([gate.weights[each] for gate in gates]) for each in inputs]
        )
    else:
        # The gates share no one input, so the layer is given their sums.
        x, kernel = joined([gate.others for gate in gates], read, size), None
        if any(gate.weights for gate in gates):
            dot = functools.partial(jnp.matmul, precision=precision)
            sums = [[dot(read(e), matrix([w])[None]) for e, w in g.weights.items()] for g in gates]
            x += _concatenated([_sum(terms, size) for terms in sums])
        x, bias = x if bias is None else x + bias[None, None], None
    weights: Any = [kernel, matrix([gate.hidden for gate in gates]), bias]
    if match.kind == "GRU":
        weights.append(vector([gate.hidden_bias for gate in gates]))
    elif (peephole := vector([gate.peephole for gate in gates[:2] + gates[3:]])) is not None:
        weights.append(peephole.reshape(3, size))
    params = {"RNN": RNNParams, "GRU": GRUParams, "LSTM": LSTMParams}[match.kind](*weights)
    return params, jnp.broadcast_to(x, (steps, batch, x.shape[-1]))


def flags(condition: Condition | None, read: Read, steps: int) -> Array | None:
    """Where it holds, as `(B, T)`."""
    if condition is None:
        return None
    holds = read(condition.flags)[..., 0].T
    return jnp.broadcast_to(holds if condition.when else ~holds, (len(holds), steps))


def joined(formulas: Sequence[Formula], read: Read, size: int) -> Array:
    """The values of some sums of `Entries`, each with `size` columns, side by side."""
    singles = [formula.only(Entries) for formula in formulas]
    if all(singles) and (whole := side_by_side(singles)):
        return read(whole)

    def term(factors: frozenset[Entries], number: float) -> Array:
        array = read(*factors) if factors else jnp.ones((1, 1, size), jnp.float32)
        return array if number == 1 else number * array

    return _concatenated([_sum([term(*each) for each in f.terms.items()], size) for f in formulas])


def _sum(terms: Sequence[Array], size: int) -> Array:
    return functools.reduce(operator.add, terms) if terms else jnp.zeros((1, 1, size), jnp.float32)


def _concatenated(arrays: Sequence[Array]) -> Array:
    leading = jnp.broadcast_shapes(*(array.shape[:2] for array in arrays))
    return jnp.concatenate([jnp.broadcast_to(a, (*leading, a.shape[2])) for a in arrays], 2)
