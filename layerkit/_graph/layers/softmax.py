"""Softmaxes and their logarithms, each from its last equation. Only their values must match."""

import math
from typing import NamedTuple

import numpy as np

from layerkit._graph import numbers, operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.matching import number, source
from layerkit._graph.operations import COPIES, VIEWS


class Softmax(NamedTuple):
    """The softmax of `rate · logits`."""

    logits: Value
    axes: tuple[int, ...]
    rate: float


class Exponential(NamedTuple):
    """`exp(rate · argument)`."""

    argument: Value
    rate: float


def exponential(value: Value) -> Exponential | None:
    """Matches `exp(z)`, `exp2(z)` and `c ** z`."""
    if node := value.made_by("exp", "exp2"):
        return Exponential(node.inputs[0], 1 if node.name == "exp" else math.log(2))
    if (node := value.made_by("pow")) and (base := number(node.inputs[0]) or 0) > 0:
        return Exponential(node.inputs[1], math.log(base))
    return None


def softmax(node: Node) -> Softmax | None:
    """Matches `exp(z) / Σ exp(z)`, and the exponential of a log-softmax."""
    if raised := exponential(node.output):
        argument = source(raised.argument).producer
        return log_softmax(argument) if argument else None
    if node.name != "div":
        return None
    raised = exponential(source(node.inputs[0], COPIES | {"select_n"}))
    total = source(node.inputs[1], VIEWS | {"add", "max"}).made_by("reduce_sum")
    summed = total and _summed_exponential(total)
    if not (raised and total and summed == raised):
        return None
    return _along(total, node, raised.argument, raised.rate)


def log_softmax(node: Node) -> Softmax | None:
    """Matches `z − log Σ exp(z)`, with or without a shift by the maximum."""
    if node.name != "sub" or len(node.dependents) != 2:
        return None
    normalizer = source(node.inputs[1], VIEWS)
    shifted_back = normalizer.made_by("add")
    for term in shifted_back.inputs if shifted_back else [normalizer]:
        # `jnp.log2` is a scaled `log` in some versions of JAX.
        logarithm = source(term, VIEWS | {"div"}).made_by("log", "log2")
        total = logarithm and source(logarithm.inputs[0], VIEWS | {"abs"}).made_by("reduce_sum")
        raised = total and _summed_exponential(total)
        if total and raised and _undoes(source(term, VIEWS), raised.rate):
            summed, given = (
                source(_unshifted(value), COPIES | {"select_n"})
                for value in (raised.argument, node.inputs[0])
            )
            return _along(total, node, node.inputs[0], raised.rate) if summed is given else None
    return None


def _undoes(logarithm: Value, rate: float) -> bool:
    """Whether a logarithm has the base `exp(rate)`."""
    node = source(logarithm, VIEWS | {"div"}).producer
    assert node
    unit = numbers.entrywise(logarithm, {node.inputs[0]: np.exp(np.float64(rate))})
    return unit is not None and math.isclose(unit, 1, rel_tol=1e-3)


def _summed_exponential(total: Node) -> Exponential | None:
    return exponential(source(total.inputs[0], COPIES | {"select_n"}))


def summed_exponentials(value: Value) -> list[Value]:
    """The exponentials that it is a sum or a mean of, if it is one."""
    guards = {"abs", "add", "max", "select_n"}
    total = source(value, VIEWS | guards | {"div", "mul"}).made_by(*operations.SUMS)
    weighed = {*COPIES, *operations.MOVES, "mul", "div"}
    terms = [source(term, weighed) for term in total.dependents] if total else []
    return [term for term in terms if exponential(term)]


def log_add_exp(node: Node) -> list[Value] | None:
    """Matches `max(a, b) + log1p(exp(−|a − b|))`, and returns `a` and `b`."""
    larger = node.inputs[0].made_by("max") if node.name == "add" else None
    if not (larger and len(larger.dependents) == 2):
        return None
    value = node.inputs[1]
    for name in ("log1p", "exp", "neg", "abs"):
        if not (step := value.made_by(name)):
            return None
        value = step.inputs[0]
    gap = value.made_by("sub")
    is_same = gap and {source(v, VIEWS) for v in gap.inputs} == {
        source(v, VIEWS) for v in larger.inputs
    }
    return larger.inputs if is_same else None


def _along(total: Node, last: Node, shifted: Value, rate: float) -> Softmax | None:
    logits = _unshifted(shifted)
    if not logits.dependent or logits.shape != last.output.shape:
        return None
    return Softmax(logits, tuple(map(int, total.params["axes"])), rate)


def _unshifted(value: Value) -> Value:
    """`z`, if `value` is `z − max(z)`."""
    shift = source(value).made_by("sub")
    if shift and source(shift.inputs[1], VIEWS | {"max", "select_n"}).made_by("reduce_max"):
        return shift.inputs[0]
    return value
