"""Recognises what several equations compute together, starting from the last of them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from layerkit._graph import numbers, operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.operations import COPIES

VIEWS = COPIES | {"reshape", "squeeze", "broadcast_in_dim", "transpose"}


class Softmax(NamedTuple):
    logits: Value
    axes: tuple[int, ...]


def source(value: Value, through: Collection[str] = COPIES) -> Value:
    """Steps back through the named operations, while just one of their operands is data."""
    while value.producer and value.producer.name in through:
        sources = {v for v in operations.data(value.producer) if v.dependent}
        if len(sources) != 1:
            break
        value = sources.pop()
    return value


def softmax(node: Node) -> Softmax | None:
    """Matches `exp(z) / Σ exp(z)`, and the exponential of a log-softmax."""
    if node.name == "exp":
        argument = source(node.inputs[0]).producer
        return log_softmax(argument) if argument else None
    if node.name != "div":
        return None
    exponential = source(node.inputs[0], COPIES | {"select_n"}).made_by("exp")
    total = source(node.inputs[1], VIEWS | {"add", "max"}).made_by("reduce_sum")
    summed = total and _summed_exponential(total)
    if not (exponential and total and summed and summed.inputs == exponential.inputs):
        return None
    return _along(total, node, exponential.inputs[0])


def log_softmax(node: Node) -> Softmax | None:
    """Matches `z − log Σ exp(z)`, with or without a shift by the maximum."""
    if node.name != "sub" or len(node.dependents) != 2:
        return None
    normalizer = source(node.inputs[1], VIEWS)
    shifted_back = normalizer.made_by("add")
    for term in shifted_back.inputs if shifted_back else [normalizer]:
        logarithm = source(term, VIEWS).made_by("log")
        total = logarithm and source(logarithm.inputs[0], VIEWS | {"abs"}).made_by("reduce_sum")
        exponential = total and _summed_exponential(total)
        if total and exponential:
            summed, given = (
                source(_unshifted(value), COPIES | {"select_n"})
                for value in (exponential.inputs[0], node.inputs[0])
            )
            return _along(total, node, node.inputs[0]) if summed is given else None
    return None


def _summed_exponential(total: Node) -> Node | None:
    return source(total.inputs[0], COPIES | {"select_n"}).made_by("exp")


def sums_exponentials(value: Value) -> bool:
    """Matches a sum or a mean of exponentials."""
    total = source(value, VIEWS | {"div", "mul"}).made_by("reduce_sum", "add")
    return bool(total and source(total.dependents[0]).made_by("exp"))


def sums_shifted_exponentials(node: Node) -> bool:
    """Matches `Σ exp(z − max(z))`, whose largest term has an exponent of zero to divide by."""
    exponential = _summed_exponential(node) if node.name == "reduce_sum" else None
    return bool(exponential and _unshifted(exponential.inputs[0]) is not exponential.inputs[0])


def _along(total: Node, last: Node, shifted: Value) -> Softmax | None:
    logits = _unshifted(shifted)
    if not logits.dependent or logits.shape != last.output.shape:
        return None
    return Softmax(logits, tuple(map(int, total.params["axes"])))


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
    return node.name == "square" or _exponent(node) == 2


def _is_inner_product(node: Node) -> bool:
    (contracted, other), (batch, _) = node.params["dimension_numbers"]
    return contracted == other and len(contracted) + len(batch) == len(node.inputs[0].shape)


def is_root(node: Node) -> bool:
    return node.name in ("sqrt", "rsqrt") or _exponent(node) in (0.5, -0.5)


def _exponent(node: Node) -> float | None:
    if node.name == "integer_pow":
        return node.params["y"]
    if node.name != "pow":
        return None
    exponent = node.inputs[1]
    while step := exponent.made_by(*VIEWS):
        exponent = step.inputs[0]
    return numbers.literal(exponent)
