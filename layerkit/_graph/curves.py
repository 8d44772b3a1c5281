"""Recognises a sigmoid or a softplus by its values, and so however it is written."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph.graph import Value
from layerkit._graph.operations import COPIES

_PROBES = np.array([-200, -30, -8, -3, -1, -0.25, 0, 0.25, 1, 3, 8, 30, 200.0])
_MIDDLE = len(_PROBES) // 2
# No way of writing these functions takes more equations than this.
_MOST_EQUATIONS = 16


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "abs")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(COPIES, lambda x: x),
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "square": np.square,
    "logistic": _logistic,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda index, *cases: np.choose(index.astype(int), cases),
}


class Curve(NamedTuple):
    """A value that is a sigmoid, perhaps scaled or mirrored, or a softplus of `argument`."""

    kind: Literal["sigmoid", "softplus"]
    argument: Value
    rises: bool = True


def curve(value: Value) -> Curve | None:
    """Of several arguments that fit, it takes the one that makes the value a plain sigmoid."""
    if not value.has_type(jnp.floating):
        return None
    sigmoids = []
    with np.errstate(all="ignore"):
        for argument in _arguments(value):
            y = _evaluate(value, {argument: _PROBES}, 2 * _MOST_EQUATIONS)
            if y is None or not y.shape or not np.isfinite(y).all():
                continue
            if _is_softplus(y):
                return Curve("softplus", argument)
            for rises, rising in ((True, y), (False, y[::-1])):
                if _is_sigmoid(rising):
                    error = np.abs(rising / rising[-1] - _logistic(_PROBES)).max()
                    sigmoids.append(((round(error, 4), not rises), argument, rises))
    return Curve("sigmoid", *min(sigmoids, key=lambda fit: fit[0])[1:]) if sigmoids else None


def literal(value: Value) -> float | None:
    """The one number that a value holds, if the program's text alone gives it."""
    with np.errstate(all="ignore"):
        number = _evaluate(value, {}, _MOST_EQUATIONS)
    return None if number is None else float(number)


def _is_sigmoid(y: np.ndarray) -> bool:
    top = y[-1]
    level_ends = abs(y[0]) < 1e-6 * top and y[-2] > 0.99 * top
    return bool(level_ends and np.diff(y).min() > -1e-9 and 0.25 < y[_MIDDLE] / top < 0.75)


def _is_softplus(y: np.ndarray) -> bool:
    return bool(0 < y[1] < 1e-6 and np.diff(y).min() > 0 and abs(y[-1] / _PROBES[-1] - 1) < 0.02)


def _arguments(value: Value) -> list[Value]:
    """The values that it may be an elementwise function of, the nearest first."""
    found = [value]
    for each in found:
        if len(found) <= _MOST_EQUATIONS and (node := each.made_by("integer_pow", *_IN_NUMPY)):
            found += [v for v in node.inputs if v.shape == value.shape and v not in found]
    return [each for each in found[1:] if each.has_type(jnp.floating)]


def _evaluate(value: Value, known: dict[Value, Any], depth: int) -> np.ndarray | None:
    if value in known:
        return known[value]
    node, result = value.producer, None
    if node is None:
        # An array's value would be known outside `jit` and not inside, and the two must agree.
        if value.constant is not None and not (
            value.shape or isinstance(value.constant, jax.Array)
        ):
            result = np.asarray(value.constant, np.float64)
    elif depth and node.name in (*_IN_NUMPY, "integer_pow", "broadcast_in_dim"):
        operands = []
        for operand in node.inputs:
            if (array := _evaluate(operand, known, depth - 1)) is None:
                break
            operands.append(array)
        else:
            if node.name == "integer_pow":
                result = operands[0] ** float(node.params["y"])
            elif node.name == "broadcast_in_dim":
                result = None if operands[0].shape else operands[0]
            elif node.name != "convert_element_type" or not value.has_type(jnp.integer):
                result = np.asarray(_IN_NUMPY[node.name](*operands), np.float64)
    known[value] = result
    return result
