"""Recognises a sigmoid or a softplus by its values, and so however it is written."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from layerkit._graph import numbers
from layerkit._graph.graph import Value

_PROBES = np.array([-200, -30, -8, -3, -1, -0.25, 0, 0.25, 1, 3, 8, 30, 200.0])
_LOGISTIC = 1 / (1 + np.exp(-_PROBES))
_MIDDLE = len(_PROBES) // 2
# No way of writing these functions takes more equations than this.
_MOST_EQUATIONS = 16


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
            y = numbers.entrywise(value, {argument: _PROBES})
            if y is None or not y.shape or not np.isfinite(y).all():
                continue
            if _is_softplus(y):
                return Curve("softplus", argument)
            for rises, rising in ((True, y), (False, y[::-1])):
                if _is_sigmoid(rising):
                    error = np.abs(rising / rising[-1] - _LOGISTIC).max()
                    sigmoids.append(((round(error, 4), not rises), argument, rises))
    return Curve("sigmoid", *min(sigmoids, key=lambda fit: fit[0])[1:]) if sigmoids else None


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
        if len(found) <= _MOST_EQUATIONS and (node := each.made_by(*numbers.ELEMENTWISE)):
            found += [v for v in node.inputs if v.shape == value.shape and v not in found]
    return [each for each in found[1:] if each.has_type(jnp.floating)]
