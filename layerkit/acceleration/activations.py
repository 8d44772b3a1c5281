"""Recognises the activations that the kernels have, so that they can be fused."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from layerkit._graph import numbers
from layerkit._graph.graph import Graph, Node, Value
from layerkit.acceleration import calls
from layerkit.acceleration.equations import WALKER
from layerkit.acceleration.fusion import gradient
from layerkit.acceleration.fusion.definition import ActivateSpec, Activation
from layerkit.acceleration.norms.rows import backend
from layerkit.acceleration.replacement import Replacement
from layerkit.acceleration.views import View
from layerkit.norm.definition import NormSpec

_GATES = ("erf", "erfc", "tanh", "logistic")
# A formula of these is analytic, so if it has a function's values, it has its derivatives too.
_SMOOTH = {*_GATES, "add", "sub", "mul", "div", "neg", "integer_pow", "square"}
_MOST_STEPS = 6
_SIZES = np.array([0.01, 0.3, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 30, 1e3, 1e6])
_POINTS = np.concatenate([_SIZES, -_SIZES])
_TANH_ARGUMENT = np.sqrt(2 / np.pi) * (_POINTS + 0.044715 * _POINTS**3)
_GATED = {
    Activation("gelu"): _POINTS * numbers.ELEMENTWISE["erfc"](-_POINTS / np.sqrt(2)) / 2,
    Activation("gelu_tanh"): _POINTS * (1 + np.tanh(_TANH_ARGUMENT)) / 2,
    Activation("silu"): _POINTS * (1 + np.tanh(_POINTS / 2)) / 2,
}

Match = tuple[Activation, Value, Node, Sequence[Node]]


def find(graph: Graph) -> Iterator[Replacement]:
    consumers = graph.sole_consumers()
    for node in graph.nodes:
        match = _gated(node, consumers) if node.name in _GATES else _ramp(node)
        if match and _suits(match[1]) and match[1].aval == match[2].output.aval:
            activation, x, last, covers = match
            yield Replacement(None, last, last, [x], functools.partial(_run, activation), covers)


def _suits(x: Value) -> bool:
    is_volume = len(x.shape) > 1 and all(x.shape) and not x.aval.weak_type
    return is_volume and x.dtype in (np.float32, np.float16, jax.dtypes.bfloat16)


def _run(activation: Activation, x: View) -> View:
    x = x.expanded()
    spec = ActivateSpec(activation, NormSpec((), 0.0, backend()))
    return View(gradient.activate(spec, x.memory, None), x.layout)


def _ramp(node: Node) -> Match | None:
    if x := _maximum_with_zero(node):
        return Activation("ramp", 0.0, 0.5), x, node, ()
    if node.name == "custom_jvp_call" and _is_relu(node):
        return Activation("ramp"), node.inputs[0], node, ()
    if (choice := _choice_by_sign(node)) is None:
        return None
    x, comparison, (below, above) = choice
    if above is not x:
        return None
    # `where(x > 0, x, 0)` is no match: it turns NaN into zero, and the kernels do not.
    product = below.made_by("mul")
    slopes = [numbers.literal(v) for v in product.inputs if v is not x] if product else []
    if product is None or len(slopes) != 1 or not slopes[0] or not np.isfinite(slopes[0]):
        return None
    at_zero = 1.0 if comparison.name == "ge" else slopes[0]
    return Activation("ramp", slopes[0], at_zero), x, node, [comparison, product]


def _maximum_with_zero(node: Node) -> Value | None:
    others = [v for v in node.inputs if numbers.literal(v) != 0] if node.name == "max" else []
    return others[0] if len(others) == 1 else None


def _choice_by_sign(node: Node) -> tuple[Value, Node, Sequence[Value]] | None:
    """For `where(x > 0, …)` or `where(x >= 0, …)`: `x`, the comparison, and the two cases."""
    comparison = node.inputs[0].made_by("gt", "ge") if node.name == "select_n" else None
    if comparison is None or numbers.literal(comparison.inputs[1]) != 0:
        return None
    return comparison.inputs[0], comparison, node.inputs[1:]


def _is_relu(node: Node) -> bool:
    """Whether it computes `max(x, 0)`, and its rule passes a tangent just where `x > 0`."""
    (body,) = node.bodies
    if len(node.inputs) != 1 or len(body.nodes) != 1 or body.outputs != body.nodes[0].outputs:
        return False
    if _maximum_with_zero(body.nodes[0]) is not body.inputs[0]:
        return False
    aval = node.inputs[0].aval
    if not _suits(node.inputs[0]):
        return False
    try:
        jaxpr = jax.make_jaxpr(calls.derivative(node, [0]))([aval], [aval])
    except Exception:
        # A rule may refuse, and that is for the function's own gradient to report.
        return False
    if jaxpr.effects:
        return False
    rule = WALKER.graph(jaxpr)
    (x, tangent), (y, last) = rule.inputs, (value.producer for value in rule.outputs)
    choice = _choice_by_sign(last) if last else None
    if choice is None or y is None or y.inputs[0] is not x:
        return False
    compared, comparison, (below, above) = choice
    is_maximum = _maximum_with_zero(y.bodies[0].nodes[0] if y.bodies else y) is not None
    is_step = compared is x and comparison.name == "gt" and above is tangent
    return is_maximum and is_step and numbers.literal(below) == 0


def _gated(gate: Node, consumers: Mapping[Value, Node]) -> Match | None:
    """Tries each value before the gate as `x`, and each one after it as the result."""
    sources, ends = [gate.inputs[0]], [gate]
    while len(sources) < _MOST_STEPS and (node := sources[-1].made_by(*_SMOOTH)):
        sources += [value for value in node.inputs if value.shape][:1] or sources[:1]
    while (
        len(ends) < _MOST_STEPS
        and (node := consumers.get(ends[-1].output))
        and node.name in _SMOOTH
    ):
        ends.append(node)
    for last in ends[1:]:
        for x in sources:
            covers = _formula(last.output, x)
            values = None if covers is None else numbers.entrywise(last.output, {x: _POINTS})
            for activation, expected in _GATED.items():
                if covers and values is not None and np.allclose(values, expected, 2e-7, 1e-7):
                    return activation, x, last, covers[1:]
    return None


def _formula(value: Value, x: Value, depth: int = 2 * _MOST_STEPS) -> list[Node] | None:
    """The equations that make `value` from `x` and numbers alone, if they are all smooth."""
    if value is x or numbers.literal(value) is not None:
        return []
    if not depth or (node := value.made_by(*_SMOOTH)) is None:
        return None
    nodes = [node]
    for operand in node.inputs:
        if (inner := _formula(operand, x, depth - 1)) is None:
            return None
        nodes += inner
    return nodes
