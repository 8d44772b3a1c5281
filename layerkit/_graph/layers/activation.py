"""Recognises an activation by its values, and so however it is written."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit._graph import matching, numbers
from layerkit._graph.equations import WALKER
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.tracing import Walker

_GATES = {"erf", "erfc", "tanh", "logistic"}
# A formula of these is analytic, so if it has a function's values, it has its derivatives too.
SMOOTH = {*_GATES, "add", "sub", "mul", "div", "neg", "integer_pow", "square"}
_SIZES = np.array([0.01, 0.25, 0.7, 1, 1.5, 2, 3, 4, 6, 8, 30, 200, 1e6])
_POINTS = np.concatenate([-_SIZES[::-1], [0], _SIZES])
_LOGISTIC = (1 + np.tanh(_POINTS / 2)) / 2
_VALUES = {
    "gelu": _POINTS * numbers.ELEMENTWISE["erfc"](-_POINTS / np.sqrt(2)) / 2,
    "gelu_tanh": _POINTS
    * (1 + np.tanh(np.sqrt(2 / np.pi) * (_POINTS + 0.044715 * _POINTS**3)))
    / 2,
    "silu": _POINTS * _LOGISTIC,
    "sigmoid": _LOGISTIC,
    "hard_sigmoid": np.clip(_POINTS + 3, 0, 6) / 6,
    "log_sigmoid": -np.logaddexp(0, -_POINTS),
}
_PIECEWISE = {
    *("add", "sub", "mul", "div", "exp", "expm1", "max", "min", "select_n", "custom_jvp_call"),
    *("lt", "le", "gt", "ge"),
}
# The values and the slopes of the activations with kinks. A clip has no slope at its ends.
_KINKED: dict[str, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "elu": lambda z: (np.maximum(z, 0) + np.expm1(np.minimum(z, 0)), np.exp(np.minimum(z, 0))),
    "relu6": lambda z: (np.clip(z, 0, 6), (z > 0) & (z < 6)),
    "hard_swish": lambda z: (
        z * np.clip(z + 3, 0, 6) / 6,
        (np.clip(z + 3, 0, 6) + z * (abs(z) < 3)) / 6,
    ),
}
# A looser match takes these, at which no way of writing a sigmoid overflows.
_MODERATE = np.isin(abs(_POINTS), (0, 0.25, 1, 3, 8, 30, 200))


@dataclasses.dataclass(frozen=True)
class Activation:
    """One that the kernels have (`csrc/activation/`).

    ReLU is a leaky one with a slope of zero. The ways to write them differ in the derivative at 0.
    """

    kind: Literal[
        "identity", "leaky_relu", "gelu", "gelu_tanh", "silu", "elu", "relu6", "hard_swish"
    ] = "identity"
    slope: float = 0.0
    slope_at_zero: float = 0.0

    def __bool__(self) -> bool:
        return self.kind != "identity"

    def __str__(self) -> str:
        return self.kind if self.kind != "leaky_relu" else "leaky relu" if self.slope else "relu"

    @property
    def is_curve(self) -> bool:
        """Whether it takes a pass of its own in the kernels, and so should be computed once."""
        return self.kind not in ("identity", "leaky_relu")

    def __call__(self, z: jax.Array) -> jax.Array:
        if self.kind in ("silu", "elu", "relu6", "hard_swish"):
            return getattr(jax.nn, self.kind)(z)
        if self.kind != "leaky_relu":
            return jax.nn.gelu(z, approximate=self.kind == "gelu_tanh") if self else z
        # A product with a slope of zero would turn −∞ into NaN.
        rest = self.slope * z if self.slope else lax.stop_gradient(jnp.maximum(z, 0))
        if self.slope_at_zero != self.slope:
            rest = lax.select(z == 0, self.slope_at_zero * z, rest)
        return lax.select(z > 0, z, rest)


class Curve(NamedTuple):
    """A value that is a sigmoid, perhaps scaled or mirrored, or a softplus of `argument`."""

    kind: Literal["sigmoid", "softplus"]
    argument: Value
    rises: bool = True


def _probed(
    value: Value, points: np.ndarray, through: Collection[str] = numbers.ELEMENTWISE
) -> Iterator[tuple[Value, np.ndarray]]:
    """Each value that it is an entrywise function of, the nearest first, and what `points` give."""
    behind = matching.history(value, lambda n: n.name in through and n.output.shape == value.shape)
    for x in behind[1:]:
        if x.shape == value.shape and x.has_type(jnp.floating):
            y = numbers.entrywise(value, {x: points}, through)
            if y is not None and y.shape:
                yield x, y


def named(
    value: Value, names: Sequence[str], through: Collection[str] = numbers.ELEMENTWISE
) -> tuple[str, Value] | None:
    """Which of these functions a value is, and of what."""
    pairs = ((name, x, y) for x, y in _probed(value, _POINTS, through) for name in names)
    return next(((n, x) for n, x, y in pairs if np.allclose(y, _VALUES[n], 2e-7, 1e-7)), None)


def gated(node: Node, consumers: matching.Consumers) -> tuple[Activation, Value] | None:
    """The GELU or SiLU that ends at this equation, and its argument.

    If anything else reads its gate, as a gradient does, the equations are cheaper as they are.
    """
    after_gate = matching.history(
        node.output, lambda n: n.name in SMOOTH - _GATES and (n is node or n.output in consumers)
    )
    has_gate = any(value.made_by(*_GATES) and value in consumers for value in after_gate[1:])
    match = has_gate and named(node.output, ("gelu", "gelu_tanh", "silu"), SMOOTH)
    return (Activation(match[0]), match[1]) if match else None  # type: ignore[arg-type]


def piecewise(node: Node, readers: matching.Readers) -> tuple[Activation, Value] | None:
    """The ELU, ReLU6 or hard swish that ends at this equation, and its argument.

    These have kinks, so their slopes are compared too, and at every number that they mention.
    """
    if node.name not in ("select_n", "custom_jvp_call", "mul", "div"):
        return None
    shape = node.output.shape
    behind = matching.history(
        node.output, lambda n: n.name in _PIECEWISE and n.output.shape == shape
    )
    if not any(value.made_by("select_n", "custom_jvp_call") for value in behind):
        return None
    for x, y in _probed(node.output, _POINTS, _PIECEWISE):
        kind = next((k for k, form in _KINKED.items() if np.allclose(y, form(_POINTS)[0])), None)
        if kind and x.aval == node.output.aval and _has_slopes(node, x, kind, readers):
            return Activation(kind), x  # type: ignore[arg-type]
    return None


def _has_slopes(last: Node, x: Value, kind: str, readers: matching.Readers) -> bool:
    inside = matching.history(last.output, lambda node: x not in node.outputs)
    nodes = {value.producer for value in inside if value is not x}
    of_x = (v for v in inside[1:] if v is not x and numbers.literal(v) is None)
    if any(reader not in nodes for value in of_x for reader in readers.get(value, ())):
        return False

    def function(z: jax.Array) -> jax.Array:
        return Evaluation().evaluate(Graph([x], [], [last.output]), [z])[0]

    try:
        jaxpr = jax.make_jaxpr(lambda z, t: jax.jvp(function, [z], [t]))(x.aval, x.aval)
    except Exception:
        # A rule may refuse, and that is for the function's own gradient to report.
        return False
    graph = Walker("values").graph(jaxpr)
    mentioned = np.array([n for v in graph.values() if (n := numbers.literal(v))], float)
    marks = np.concatenate([mentioned[np.isfinite(mentioned)], [0, 3, 6]])
    near = np.outer(np.concatenate([marks, -marks]), [0.999, 1, 1.001]).ravel()
    z = np.concatenate([_POINTS, np.linspace(-8, 8, 129), near, [np.nan]])
    given = dict(zip(graph.inputs, (z, np.ones_like(z)), strict=True))
    y, slope = (numbers.entrywise(value, given) for value in graph.outputs)
    if jaxpr.effects or y is None or slope is None or slope.shape != z.shape:
        return False
    expected, expected_slope = _KINKED[kind](z)
    is_same = functools.partial(np.allclose, rtol=2e-7, atol=1e-7, equal_nan=True)
    return is_same(y, expected) and is_same(slope[:-1], expected_slope[:-1])


def rectifier(node: Node) -> tuple[Activation, Value] | None:
    """The ReLU or leaky ReLU that ends at this equation, and its argument."""
    if x := _maximum_with_zero(node):
        return Activation("leaky_relu", 0.0, 0.5), x
    if node.name == "custom_jvp_call" and _is_relu(node):
        return Activation("leaky_relu"), node.inputs[0]
    comparison, x = _sign_test(node), node.inputs[-1] if node.inputs else None
    if not (comparison and x is comparison.inputs[0]):
        return None
    # `where(x > 0, x, 0)` is no match: it turns NaN into zero, and the kernels do not.
    product = node.inputs[1].made_by("mul")
    slopes = [numbers.literal(v) for v in product.inputs if v is not x] if product else []
    if len(slopes) != 1 or not slopes[0] or not np.isfinite(slopes[0]):
        return None
    return Activation("leaky_relu", slopes[0], 1.0 if comparison.name == "ge" else slopes[0]), x


def _maximum_with_zero(node: Node) -> Value | None:
    others = [v for v in node.inputs if numbers.literal(v) != 0] if node.name == "max" else []
    return others[0] if len(others) == 1 else None


def _sign_test(node: Node) -> Node | None:
    """The comparison in `where(x > 0, …)` or `where(x >= 0, …)`."""
    comparison = node.inputs[0].made_by("gt", "ge") if node.name == "select_n" else None
    return comparison if comparison and numbers.literal(comparison.inputs[1]) == 0 else None


def _is_relu(node: Node) -> bool:
    """Whether it computes `max(x, 0)`, and its rule passes a tangent just where `x > 0`."""
    (body,) = node.bodies
    if len(node.inputs) != 1 or len(body.nodes) != 1 or body.outputs != body.nodes[0].outputs:
        return False
    if _maximum_with_zero(body.nodes[0]) is not body.inputs[0]:
        return False
    try:
        jaxpr = jax.make_jaxpr(node.derivative([0]))(*[[node.inputs[0].aval]] * 2)
    except Exception:
        # A rule may refuse, and that is for the function's own gradient to report.
        return False
    rule = WALKER.graph(jaxpr)
    (x, tangent), (y, last) = rule.inputs, (value.producer for value in rule.outputs)
    if jaxpr.effects or not (y and last and y.inputs[0] is x and (test := _sign_test(last))):
        return False
    is_maximum = _maximum_with_zero(y.bodies[0].nodes[0] if y.bodies else y) is not None
    is_step = test.inputs[0] is x and test.name == "gt" and last.inputs[2] is tangent
    return is_maximum and is_step and numbers.literal(last.inputs[1]) == 0


def curve(value: Value) -> Curve | None:
    """Of several arguments that fit, it takes the one that makes the value a plain sigmoid."""
    points, sigmoids = _POINTS[_MODERATE], []
    for argument, y in _probed(value, points) if value.has_type(jnp.floating) else ():
        if not np.isfinite(y).all():
            continue
        if 0 < y[1] < 1e-6 and np.diff(y).min() > 0 and abs(y[-1] / points[-1] - 1) < 0.02:
            return Curve("softplus", argument)
        for rises, rising in ((True, y), (False, y[::-1])):
            if _is_sigmoid(rising):
                error = np.abs(rising / rising[-1] - _LOGISTIC[_MODERATE]).max()
                sigmoids.append(((round(error, 4), not rises), argument, rises))
    return Curve("sigmoid", *min(sigmoids, key=lambda fit: fit[0])[1:]) if sigmoids else None


def _is_sigmoid(y: np.ndarray) -> bool:
    top = y[-1]
    level_ends = abs(y[0]) < 1e-6 * top and y[-2] > 0.99 * top
    return bool(level_ends and np.diff(y).min() > -1e-9 and 0.25 < y[len(y) // 2] / top < 0.75)
