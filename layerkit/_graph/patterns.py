"""Recognises what several equations compute together, starting from the last of them."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from layerkit._graph import numbers, operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.operations import COPIES

VIEWS = COPIES | {"reshape", "squeeze", "broadcast_in_dim", "transpose"}
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
POWERS = frozenset({*_EXPONENTS, "pow", "integer_pow"})


class Softmax(NamedTuple):
    """The softmax of `rate · logits`."""

    logits: Value
    axes: tuple[int, ...]
    rate: float


class Exponential(NamedTuple):
    """`exp(rate · argument)`."""

    argument: Value
    rate: float


def source(value: Value, through: Collection[str] = COPIES) -> Value:
    """Steps back through the named operations, while just one of their operands is data."""
    while value.producer and value.producer.name in through:
        sources = {v for v in operations.data(value.producer) if v.dependent}
        if len(sources) != 1:
            break
        value = sources.pop()
    return value


def viewed(value: Value) -> Value:
    """What a value is a view of. Unlike `source`, it steps back through constants too."""
    while view := value.made_by(*VIEWS):
        value = view.inputs[0]
    return value


def exponential(value: Value) -> Exponential | None:
    """Matches `exp(z)`, `exp2(z)` and `c ** z`."""
    if node := value.made_by("exp", "exp2"):
        return Exponential(node.inputs[0], 1 if node.name == "exp" else math.log(2))
    if (node := value.made_by("pow")) and (base := _literal(node.inputs[0]) or 0) > 0:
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


def hypotenuse(node: Node) -> list[Value] | None:
    """Matches the product that `jnp.hypot` ends with, and returns the lengths of the two sides."""
    is_called = any(call.params.get("name") == "hypot" for call in node.equations[1:])
    larger = node.inputs[0].made_by("max") if is_called and node.name == "mul" else None
    return larger.inputs if larger and len(larger.dependents) == 2 else None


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


def mean_from(total: Node, consumers: Mapping[Value, Node]) -> list[Node] | None:
    """The equations from a sum to its division by a constant, if that is all it is used for."""
    steps = [total]
    while (node := consumers.get(steps[-1].output)) and operations.is_reshape(node):
        steps.append(node)
    return [*steps, node] if node and node.name == "div" and is_scaling(node) else None


def centring(node: Node) -> tuple[Value, list[Node]] | None:
    """Matches `x − mean(x)`, and returns `x` with the equations that lead from it to `node`."""
    if node.name != "sub" or len(node.dependents) != 2:
        return None
    minuend, mean = (_linear_history(value) for value in node.inputs)
    for value, steps in mean.items():
        if value in minuend and any(step.name == "reduce_sum" for step in steps):
            return value, [*minuend[value], *steps, node]
    return None


def _linear_history(value: Value) -> dict[Value, list[Node]]:
    """The values that `value` is a mean or a view of, each with the equations between."""
    history: dict[Value, list[Node]] = {value: []}
    while (node := value.producer) and len(history) < 16:
        linear = node.name in VIEWS or node.name == "reduce_sum" or is_scaling(node)
        sources = [operand for operand in operations.data(node) if operand.dependent]
        if not linear or len(sources) != 1:
            break
        history[sources[0]] = [node, *history[value]]
        value = sources[0]
    return history


def is_scaling(node: Node) -> bool:
    """Whether it multiplies or divides by a constant."""
    if node.name == "div":
        return not node.inputs[1].dependent
    return node.name == "mul" and len(node.dependents) == 1


def is_square(node: Node) -> bool:
    if node.name in ("mul", "dot_general"):
        same = source(node.inputs[0]) is source(node.inputs[1])
        return same and (node.name == "mul" or _is_inner_product(node))
    return exponent(node) == 2


def _is_inner_product(node: Node) -> bool:
    (contracted, other), (batch, _) = node.params["dimension_numbers"]
    return contracted == other and len(contracted) + len(batch) == len(node.inputs[0].shape)


def is_root(node: Node) -> bool:
    return exponent(node) in (0.5, -0.5)


def exponent(node: Node) -> float | None:
    """The number that it raises its first operand to, if it does."""
    if node.name == "integer_pow":
        return node.params["y"]
    return _literal(node.inputs[1]) if node.name == "pow" else _EXPONENTS.get(node.name)


def _literal(value: Value) -> float | None:
    return numbers.literal(viewed(value))
