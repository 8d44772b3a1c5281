"""Recognises what a model takes from its own data to put that on a scale: divisors and extremes."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp

from layerkit._graph import matching, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import Node, Value
from layerkit._graph.layers import softmax
from layerkit._graph.matching import source
from layerkit._graph.operations import (
    BILINEAR,
    COPIES,
    ELEMENTWISE,
    ENTRY_BY_ENTRY,
    MOVES,
    SELECTIONS,
    SUMS,
    VIEWS,
)

_SCALED = {*COPIES, *MOVES, "mul", "div"}
_MAXIMA = ("max", "reduce_max", "reduce_window_max", "scatter-max", "cummax", "argmax")
_MINIMA = ("min", "reduce_min", "reduce_window_min", "scatter-min", "cummin", "argmin")
_REDUCTIONS = {*SUMS, *SELECTIONS, "cummax", "cummin"}


class Extreme(NamedTuple):
    kind: Literal["max", "min"]
    of: Value


def reduces(node: Node) -> bool:
    """Whether each entry of its result is a sum, an extreme or a rank of many entries."""
    if node.name in BILINEAR:
        return len(node.dependents) == 2
    if node.name == "gather":
        return bool(_picks_extreme(node))
    return node.name in _REDUCTIONS and node.name not in ELEMENTWISE


def normalizer(node: Node) -> Value | None:
    """The operand of a quotient that is a normaliser, or of a product that is one's reciprocal.

    A normaliser is reduced from other tensors. It is broadcast, or else the numerator is made of
    its terms. Any other ratio is a feature, in which the divisor matters as much as the numerator.
    """
    if node.name not in ("div", "mul", "dot_general") or len(set(node.dependents)) != 2:
        return None
    for other, operand in (node.inputs, node.inputs[::-1])[: 1 if node.name == "div" else 2]:
        divisor = _divisor(node, operand)
        if divisor and divisor.facts.reduced and _is_broadcast(operand, node.output):
            return operand
        if divisor and any(_feeds(term, other) for term in _terms(divisor)):
            return operand
    return None


def weights(node: Node) -> list[softmax.Exponential]:
    """The exponentials by whose sum it divides: those of a softmax that is written in pieces."""
    operand = normalizer(node)
    divisor = operand and not softmax.softmax(node) and _divisor(node, operand)
    terms = [source(term, _SCALED) for term in _terms(divisor)] if divisor else []
    return [raised for term in terms if (raised := softmax.exponential(term))]


def weighing(node: Node) -> tuple[Node, Value] | None:
    """The product in a weighted mean `Σ w·x / Σ w` that ends at `node`, and its `w`."""
    operand = normalizer(node)
    divisor = operand and _divisor(node, operand)
    numerator = next((value for value in node.dependents if value is not operand), None)
    total = divisor and numerator and source(numerator, VIEWS).made_by(*SUMS)
    product = total and source(total.dependents[0], VIEWS).made_by("mul")
    if not (divisor and product):
        return None
    roots = [_identity(term) for term in _terms(divisor)]
    return next(
        ((product, value) for value in product.dependents if _identity(value) in roots), None
    )


def _identity(value: Value) -> Value | softmax.Exponential:
    """The same for `exp(z)` each time that it is written."""
    return softmax.exponential(source(value, VIEWS)) or source(value, VIEWS)


def max_subtraction(exponential: Value) -> Node | None:
    """The subtraction in `exp(z − max(z))`, which only keeps the exponential from overflowing."""
    raised = softmax.exponential(exponential)
    if not (raised and raised.argument.dependent):
        return None
    node = source(raised.argument, COPIES | {"mul", "div", "select_n"}).made_by("sub")
    found = node and len(node.dependents) == 2 and _extreme(node.inputs[1])
    return node if found and found.kind == "max" else None


def restored_logarithm(node: Node) -> Value | None:
    """The logarithm in `log Σ exp(z − max(z)) + max(z)`, which is a log-sum-exp."""
    if node.name == "add" and len(node.dependents) == 2:
        for logarithm, maximum in (node.inputs, node.inputs[::-1]):
            if is_shifted_logarithm(logarithm) and _extreme(source(maximum, _SCALED - {"gather"})):
                return logarithm
    return None


def is_shifted_logarithm(value: Value) -> bool:
    """Matches `log Σ exp(z − max(z))`, perhaps scaled and shifted."""
    logarithm = source(value, _SCALED | {"add", "sub"}).made_by("log", "log2")
    return bool(
        logarithm and any(map(max_subtraction, softmax.summed_exponentials(logarithm.inputs[0])))
    )


def subtracts_minimum(node: Node) -> bool:
    """Matches `x − min(x)`, with which min-max scaling begins."""
    found = node.name == "sub" and len(node.dependents) == 2 and _extreme(node.inputs[1])
    is_own = found and found.of is source(node.inputs[0], VIEWS)
    return bool(found and is_own and found.kind == "min" and not node.inputs[1].made_by("min"))


def _divisor(node: Node, operand: Value) -> Value | None:
    if node.name == "div":
        return operand
    # A `div` that is stepped through would be the reciprocal itself.
    inverse = source(operand, _SCALED - {"div"} | {"min"}).producer
    if inverse and inverse.name == "div" and not inverse.inputs[0].dependent:
        return inverse.inputs[1]
    return inverse.inputs[0] if inverse and (matching.exponent(inverse) or 0) < 0 else None


def _is_broadcast(operand: Value, output: Value) -> bool:
    entries = math.prod(operand.shape[axis] for axis in varying_axes(operand))
    by_segment = source(operand, ENTRY_BY_ENTRY).made_by("gather")
    return entries < math.prod(output.shape) or bool(by_segment)


def _terms(total: Value) -> list[Value]:
    """What a value is a function of a sum or an extreme of, or of several in a row."""
    return matching.search(total, _own_terms)[1:]


def _own_terms(total: Value) -> list[Value]:
    while (node := total.producer) and not reduces(node):
        data = operations.signals(node)
        if node.name == "scan":
            accumulates = node.bodies[0].outputs[node.outputs.index(total)].made_by("add")
            return data if accumulates else []
        if len(data) != 1:
            break
        if node.name in BILINEAR:
            # Any dense layer is a sum, but only one of sizes, as in divisive normalisation, counts.
            term = source(data[0], _SCALED - {"mul"})
            is_size = term.facts.role == "square" or term.made_by("abs", "exp")
            return data if is_size else []
        if node.name == "abs" and data[0].has_type(jnp.complexfloating):
            return data
        if node.name not in ELEMENTWISE and node.name not in MOVES:
            return []
        total = data[0]
    return operations.signals(node) if node and (reduces(node) or node.name in _REDUCTIONS) else []


def _feeds(term: Value, numerator: Value) -> bool:
    """Whether the numerator is made from the term, or from what that is a function of."""
    found = matching.search(numerator, lambda v: v.producer.dependents if v.producer else ())
    return term in found or source(term, ENTRY_BY_ENTRY | {"pad"}) in found


def _extreme(value: Value) -> Extreme | None:
    """The maximum or minimum that a value is a copy of, taken in one step or in several."""
    found = None
    while (node := value.producer) and (data := operations.signals(node)):
        name = _picks_extreme(node) if node.name == "gather" else node.name
        # A `max` with a constant only guards against an empty axis.
        if name in (*_MAXIMA, *_MINIMA) and (name not in ELEMENTWISE or len(data) == 2):
            kind: Literal["max", "min"] = "max" if name in _MAXIMA else "min"
            if found and (name in ELEMENTWISE or kind != found.kind):
                break
            found = Extreme(kind, source(data[-1], VIEWS))
        elif (
            len(data) > 1
            or node.name not in VIEWS | {"gather", "select_n", "max", "min"}
            or (found and node.name not in VIEWS)
        ):
            break
        value = data[-1]
    return found


def _picks_extreme(gather: Node) -> str | None:
    """`"argmax"` or `"argmin"`, if it picks by that of its own operand, as PyTorch's `max` does."""
    for index in matching.history(gather.inputs[1], lambda n: n.output.has_type(jnp.integer)):
        if node := index.made_by("argmax", "argmin"):
            is_own = source(node.inputs[0], VIEWS) is source(gather.inputs[0], VIEWS)
            return node.name if is_own else None
    return None
