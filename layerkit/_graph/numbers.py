"""Computes, in NumPy, the values that a program's text alone gives."""

import math
import operator
from collections.abc import Callable, Container
from typing import Any

import jax.numpy as jnp
import numpy as np

from layerkit._graph.graph import SEARCH_LIMIT, Node, Value
from layerkit._graph.operations import COPIES

ELEMENTWISE: dict[Any, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "abs")},
    **{name: getattr(np, name) for name in ("square", "floor", "exp2", "log2", "cbrt")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(COPIES, lambda x, *_: x),
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda index, *cases: np.choose(index.astype(int), cases),
    "integer_pow": lambda x, y: x ** float(y),
}
_OF_ENTRIES = {*ELEMENTWISE, "broadcast_in_dim", "and", "add_any"}
_OF_ARRAYS = {*_OF_ENTRIES, "iota", "reshape", "transpose", "reduce_sum", "sin"}


def literal(value: Value) -> float | None:
    """The one number that all of a value's entries hold."""
    number = entrywise(value, {})
    return None if number is None else float(number)


def entrywise(
    value: Value, given: dict[Value, np.ndarray], through: Container[Any] = _OF_ENTRIES
) -> np.ndarray | None:
    """What one entry of a value is, for each of the `given` entries of the values behind it.

    Those may pass only `through` the named operations.
    """
    with np.errstate(all="ignore"):
        return _evaluate(value, dict(given), SEARCH_LIMIT, through)


def array(value: Value) -> np.ndarray | None:
    """The whole array, as for the weights that a resize makes from `arange`."""
    return entrywise(value, {}, _OF_ARRAYS)


def _evaluate(value: Value, known: dict[Value, Any], depth: int, through: Any) -> np.ndarray | None:
    if value in known:
        return known[value]
    node, result, whole = value.producer, None, through is _OF_ARRAYS
    if node is None:
        # An array's value would be known outside `jit` and not inside, and the two must agree.
        is_number = isinstance(value.constant, int | float | np.generic | np.ndarray)
        if is_number and not value.shape and not value.has_type(jnp.complexfloating):
            result = np.asarray(value.constant, np.float64)
    elif depth and (node.name in (_OF_ARRAYS if whole else _OF_ENTRIES) or _is_call(node, through)):
        operands = []
        for operand in node.inputs:
            if (each := _evaluate(operand, known, depth - 1, through)) is None:
                break
            operands.append(each)
        else:
            is_barred = node.name not in through and any(each.shape for each in operands)
            result = None if is_barred else _compute(node, operands, whole)
    known[value] = result
    return result


def _is_call(node: Node, through: Any) -> bool:
    """Whether it is a function with a custom derivative, and the caller asks only for its value."""
    return node.name == "custom_jvp_call" and node.name in through and len(node.outputs) == 1


def _compute(node: Node, operands: list[np.ndarray], whole: bool) -> np.ndarray | None:
    name, params, output = node.name, node.params, node.output
    if output.has_type(jnp.integer) and name == "div":
        return None
    if name in ELEMENTWISE:
        exponent = [params["y"]] if name == "integer_pow" else []
        result = np.asarray(ELEMENTWISE[name](*operands, *exponent), np.float64)
        if output.has_type(jnp.bool_):
            return (result != 0).astype(float)
        return np.trunc(result) if output.has_type(jnp.integer) else result
    if name == "and":
        return operands[0] * operands[1] if output.has_type(jnp.bool_) else None
    if name == "add_any":
        return operands[0] + operands[1]
    if name == "custom_jvp_call":
        (body,) = node.bodies
        return entrywise(body.outputs[0], dict(zip(body.inputs, operands, strict=True)))
    if not whole:
        return None if operands[0].shape else operands[0]
    if name == "sin":
        return np.sin(operands[0])
    if name == "reduce_sum":
        return operands[0].sum(tuple(params["axes"]))
    if name == "transpose":
        return operands[0].transpose(params["permutation"])
    if name == "reshape":
        return None if params["dimensions"] else operands[0].reshape(output.shape)
    if name == "iota":
        x, places = np.arange(float(output.shape[params["dimension"]])), [params["dimension"]]
    else:
        x, places = operands[0], list(params["broadcast_dimensions"])
    if places != sorted(places):
        return None
    others = [axis for axis in range(len(output.shape)) if axis not in places]
    return np.broadcast_to(np.expand_dims(x, others), output.shape)
