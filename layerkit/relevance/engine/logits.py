"""Leaves out the sigmoids, softmaxes, softpluses and exponentials that a model ends with.

They are positive whatever their argument, so relevance that began with them would lose its sign.
What the model does with them afterwards, such as an ensemble's mean, is done to their arguments.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from layerkit._graph import matching, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers import activation, softmax
from layerkit._graph.matching import POWERS
from layerkit._graph.operations import COPIES, MOVES, SELECTIONS, SUMS
from layerkit.relevance.engine import normalizers, roles, twins
from layerkit.relevance.engine.facts import GATES
from layerkit.relevance.engine.model import WALKER
from layerkit.relevance.engine.twins import Logits

_LOGARITHMS = ("log", "log2")
_TAIL = {*COPIES, *MOVES, *SELECTIONS, *SUMS, *POWERS, *_LOGARITHMS, "mul", "div", "neg", "clamp"}


def logits_of(graph: Graph, output: Value) -> Value:
    """A value shaped like `output` that holds its logits. It may add equations to the graph."""
    restore = graph.snapshot()
    result = _find(graph, [output], {}).get(output, output)
    if result is output:
        restore()
    graph.outputs.append(result)
    graph.prune()
    return graph.outputs.pop()


def _find(graph: Graph, outputs: Iterable[Value], given: Logits) -> Logits:
    """The logits of the values that lead to `outputs`, where the inputs have those `given`."""
    arguments: dict[Value, tuple[Value, float]] = {}
    wanted, tail = set(outputs), []
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs) or not node.dependents:
            continue
        tail.append(node)
        if squashed := _argument(node):
            arguments[node.output] = squashed
        elif node.name in _TAIL or node.bodies or roles.is_resize(node):
            wanted.update(node.dependents)

    logits = dict(given)
    weights = dict(filter(None, map(normalizers.weighing, tail)))
    for node in reversed(tail):
        if node.output in arguments:
            logits[node.output] = _scaled(graph, node, *arguments[node.output])
        elif node.name == "pow" and not node.inputs[0].dependent:
            logits[node.output] = _like(graph, node, lambda c, z: jnp.log(c) * z, *node.inputs)
        elif node in weights:
            weighed = {v: logits[v] for v in node.inputs if v in logits and v is not weights[node]}
            logits |= {node.output: _copy(graph, node, weighed)[0]} if weighed else {}
        elif node.bodies:
            logits |= twins.from_bodies(graph, node, wanted, logits, _find)
        elif any(value in logits for value in node.inputs):
            logits |= dict(zip(node.outputs, _repeat(graph, node, logits), strict=False))
    return logits


def _argument(node: Node) -> tuple[Value, float] | None:
    """What it squashes, if it does, and the factor that makes a logit of that."""
    if match := softmax.softmax(node) or softmax.log_softmax(node):
        return match.logits, match.rate
    if raised := softmax.exponential(node.output):
        shifted = normalizers.max_subtraction(node.output)
        is_plain = shifted and shifted.output is matching.source(raised.argument)
        return (shifted.inputs[0], raised.rate) if shifted and is_plain else raised
    if node.name == "logistic":
        return node.inputs[0], 1
    curve = activation.curve(node.output)
    return curve and (curve.argument, 1 if curve.rises else -1)


def _repeat(graph: Graph, node: Node, logits: Logits) -> list[Value]:
    """The outputs of `node` for logits in place of its operands. There are none if it cannot be."""
    data = [value for value in operations.data(node) if value.dependent]
    divisor = normalizers.normalizer(node) if node.name in _TAIL else None
    if divisor and divisor.facts.role != "deviation":
        return _normalized(graph, node, divisor, logits)
    if node.name == "mul" and len(data) == 2:
        return _product(graph, node, logits)
    # Outputs that only lie side by side need not all be probabilities.
    side_by_side = node.name in MOVES and node.name != "select_n"
    if not side_by_side and not all(value in logits for value in data):
        return []
    if node.name == "div" and node.inputs[1].dependent:
        return []
    if node.name in POWERS:
        return _power(graph, node, logits)
    if node.name in _LOGARITHMS and softmax.summed_exponentials(node.inputs[0]):
        return []
    if node.name == "mul" and _weighs_classes(node):
        return []
    if len(data) == 1 and node.name in ("add", "sub", "max", "min", "clamp", *_LOGARITHMS):
        falls = node.name == "sub" and node.inputs[1].dependent
        return [_scaled(graph, node, logits[data[0]], -1 if falls else 1)]
    if node.name not in _TAIL and not roles.is_resize(node):
        return []
    return _copy(graph, node, logits)


def _normalized(graph: Graph, node: Node, divisor: Value, logits: Logits) -> list[Value]:
    """Probabilities that are made to sum to one keep their logits. A mean is that of the logits."""
    (numerator,) = (value for value in node.dependents if value is not divisor)
    if numerator not in logits:
        return []
    if normalizers.weighing(node):
        return _copy(graph, node, {numerator: logits[numerator]})
    is_total = numerator.facts.reduced and numerator.facts.role not in GATES
    return [] if is_total else [_scaled(graph, node, logits[numerator], 1)]


def _product(graph: Graph, node: Node, logits: Logits) -> list[Value]:
    """A softmax weighs a mixture's members. Otherwise logits add where probabilities multiply."""
    if not all(value in logits for value in node.inputs):
        return []
    weights = [value for value in node.inputs if value.facts.role == "softmax"]
    if len(weights) == 2:
        weights = [value for value in weights if value.shape != node.output.shape]
    if len(weights) == 1:
        return _copy(graph, node, {v: logits[v] for v in node.inputs if v is not weights[0]})
    return [_like(graph, node, jax.lax.add, *(logits[value] for value in node.inputs))]


def _power(graph: Graph, node: Node, logits: Logits) -> list[Value]:
    """A power of a probability is a product of it. Neither a squared error nor a length is one."""
    base, exponent = node.inputs[0], matching.exponent(node)
    is_positive = base.facts.nonnegative or base.facts.role == "softmax"
    is_root = exponent is not None and exponent % 1
    if node.dependents != [base] or base.facts.role == "variance" or not (is_positive or is_root):
        return []
    if exponent is None:
        return [_like(graph, node, lambda z, power: z * power, logits[base], node.inputs[1])]
    return [_scaled(graph, node, logits[base], exponent)]


def _weighs_classes(node: Node) -> bool:
    """Whether it begins an expected value, as a soft argmax does, which is no probability."""
    scale, signal = sorted(node.inputs, key=lambda value: value.dependent)
    producer = matching.source(signal).producer
    match = producer and softmax.softmax(producer)
    if producer and not match and (divisor := normalizers.normalizer(producer)):
        return bool(varying_axes(scale) - varying_axes(divisor))
    return bool(match and varying_axes(scale) & set(match.axes))


def _copy(graph: Graph, node: Node, logits: Logits) -> list[Value]:
    copy = node.with_inputs(logits.get(value, value) for value in node.inputs)
    graph.insert_before(node, [copy])
    return copy.outputs


def _scaled(graph: Graph, node: Node, value: Value, factor: float) -> Value:
    return _like(graph, node, lambda z: z if factor == 1 else factor * z, value)


def _like(graph: Graph, node: Node, function: Callable[..., jax.Array], *inputs: Value) -> Value:
    """`function(*inputs)`, in the shape and the type of the node's output."""

    def fitted(*arrays: jax.Array) -> jax.Array:
        return jnp.broadcast_to(function(*arrays), node.output.shape).astype(node.output.dtype)

    nodes: list[Node] = []
    (result,) = WALKER.append(fitted, inputs, node.equations, nodes)
    graph.insert_before(node, nodes)
    return result
