"""JAX's primitives, sorted by what they do to their operands."""

import math
from typing import Any

from layerkit._graph.graph import Node, Value
from layerkit.conv3d.pooling.definition import max_pool
from layerkit.norm.definition import add_rounding_error

# Those that return their first operand, perhaps in another type or place.
COPIES: frozenset[Any] = frozenset(
    {
        *("convert_element_type", "copy", "copy_p", "stop_gradient", "name", "reduce_precision"),
        *("sharding_constraint", "layout_constraint", "reshard", "pvary"),
        add_rounding_error,
    }
)

VIEWS = COPIES | {"reshape", "squeeze", "broadcast_in_dim", "transpose"}

ELEMENTWISE = COPIES | {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("floor", "ceil", "round", "nextafter", "select_n", "polynomial"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "exp2m1", "log", "log2", "log1p", "log2p1", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erf_inv", "lgamma", "digamma", "bessel_i0e", "bessel_i1e"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not", "xor"),
}

# Those that make each entry of their result from one entry of each operand.
ENTRY_BY_ENTRY = ELEMENTWISE | VIEWS

_FIRST, _ALL = slice(1), slice(None)

# Those whose results are entries of some of their operands, and which operands those are.
MOVES = {
    **dict.fromkeys(("reshape", "squeeze", "transpose", "broadcast_in_dim", "tile"), _FIRST),
    **dict.fromkeys(("rev", "slice", "dynamic_slice", "gather", "split", "unstack"), _FIRST),
    **dict.fromkeys(("concatenate", "stack", "pad"), _ALL),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}

# Likewise, but the operands' own values say which entries.
SELECTIONS: dict[Any, slice] = {
    **dict.fromkeys(("reduce_max", "reduce_window_max", max_pool), _FIRST),
    **dict.fromkeys(("reduce_min", "reduce_window_min", "top_k"), _FIRST),
    **dict.fromkeys(("max", "min", "sort"), _ALL),
    **dict.fromkeys(("scatter-max", "scatter-min"), slice(0, 3, 2)),
}

SUMS = {
    **dict.fromkeys(("reduce_sum", "reduce_window_sum", "cumsum"), _FIRST),
    **dict.fromkeys(("add", "add_any", "sub"), _ALL),
    "scatter-add": slice(0, 3, 2),
}

SUMS_OVER_DEVICES = frozenset({"psum", "psum_invariant"})
REDUCTIONS = frozenset(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or"))
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})

BILINEAR = frozenset({"dot_general", "conv_general_dilated"})

RANDOM = frozenset(
    {"random_bits", "random_gamma", "threefry2x32", "rng_bit_generator", "rng_uniform"}
)

_DATA = MOVES | SELECTIONS | SUMS | dict.fromkeys(COPIES, _FIRST)


def data_positions(node: Node) -> range:
    """Which operands hold data, as opposed to indices and conditions."""
    return range(len(node.inputs))[_DATA.get(node.name, _ALL)]


def data(node: Node) -> list[Value]:
    return [node.inputs[position] for position in data_positions(node)]


def signals(node: Node) -> list[Value]:
    """The operands that hold data and are dependent, each once."""
    return list(dict.fromkeys(value for value in data(node) if value.dependent))


def is_reshape(node: Node) -> bool:
    """Whether it keeps every entry, once and in order."""
    if node.name == "broadcast_in_dim":
        return math.prod(node.inputs[0].shape) == math.prod(node.output.shape)
    return node.name == "squeeze" or (node.name == "reshape" and not node.params["dimensions"])


def is_layout(node: Node) -> bool:
    """Whether it keeps every entry once, in any order."""
    return node.name == "transpose" or is_reshape(node)
