"""Tags every value of a graph with its `Facts`, in one forward pass."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import matching, numbers, operations
from layerkit._graph.graph import Graph, Node, Value, scan_parts
from layerkit._graph.layers import activation, softmax
from layerkit._graph.operations import BILINEAR, COPIES, ELEMENTWISE, MOVES, SELECTIONS
from layerkit.relevance.engine import normalizers, roles

Role = Literal["square", "variance", "deviation", "gate", "softmax", "rate"]


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a value without computing it.

    Attributes:
      dependent: it depends on `x`, and so can hold relevance. A comparison never does.
      unmixed: it is still the model's input: moved, resampled or rescaled, but not summed.
      weighted: a weighted layer lies between `x` and it.
      reduced: it is a sum or an extreme of many entries, or a function of such values alone.
      attended: it is the output of attention, and has met no weighted layer since.
      nonnegative: no entry is negative.
      role: what it is to a product that takes it as a factor. A rate is a multiple of a softplus,
        whose exponential is a gate.
      stored: it is made from stored arrays, such as parameters.
      positional: it is made from `iota`.
      path: the path in the model of the array that it is made from.
      random: the equation that drew random bits for it.
      training: an equation behind it that shows the model to be in training mode.
    """

    dependent: bool = False
    unmixed: bool = False
    weighted: bool = False
    reduced: bool = False
    attended: bool = False
    nonnegative: bool = False
    role: Role | None = None
    stored: bool = False
    positional: bool = False
    path: str | None = None
    random: Node | None = None
    training: Node | None = None


GATES = ("gate", "softmax")
_CURVE_ROLES: dict[str, Role] = {"sigmoid": "gate", "softplus": "rate"}
# A number up to this, added to a gate, only keeps a root or a logarithm from zero.
_GUARD = 1e-3
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def tag(graph: Graph, inputs: Sequence[Facts]) -> list[Facts]:
    """Tags the graph, given its inputs' facts, and returns its outputs'."""
    for value in (*graph.outputs, *(value for node in graph.nodes for value in node.inputs)):
        if value.facts is None and value.constant is not None:
            value.facts = _of_constant(value)
    for value, facts in zip(graph.inputs, inputs, strict=True):
        value.dependent, value.facts = facts.dependent, facts
    _tag_nodes(graph, ())
    # An exponential is known for a weight only where it is summed and divided by, which is later.
    if weights := {raised for node in graph.nodes for raised in normalizers.weights(node)}:
        results = (value for node in graph.nodes for value in node.outputs)
        _tag_nodes(graph, {value for value in results if softmax.exponential(value) in weights})
    return [value.facts for value in graph.outputs]


def _tag_nodes(graph: Graph, gates: Collection[Value]) -> None:
    for node in graph.nodes:
        if node.name == "scan":
            results = _tag_scan(node)
        elif node.name == "cond":
            operands = [value.facts for value in node.inputs[1:]]
            branches = [tag(branch, operands) for branch in node.bodies]
            results = [_either(options) for options in zip(*branches, strict=True)]
        else:
            results = [_facts(node, output) for output in node.outputs]
        for output, facts in zip(node.outputs, results, strict=True):
            output.dependent = facts.dependent
            output.facts = dataclasses.replace(facts, role="gate") if output in gates else facts


def _of_constant(value: Value) -> Facts:
    stored = bool(value.shape) or value.path is not None
    known = not stored and not isinstance(value.constant, jax.Array)
    nonnegative = known and bool(np.asarray(value.constant) >= 0)
    return Facts(nonnegative=nonnegative, stored=stored, path=value.path or None)


def _tag_scan(node: Node) -> list[Facts]:
    constants, carries, sequences = scan_parts(node, [value.facts for value in node.inputs])
    while True:
        results = tag(node.bodies[0], constants + carries + sequences)
        merged = [_carried(*pair) for pair in zip(carries, results, strict=False)]
        if merged == carries:
            return carries + results[len(carries) :]
        carries = merged


def _carried(before: Facts, after: Facts) -> Facts:
    facts = _either([before, after])
    # Weights that are kept for a later step address a memory: they gate it, as an NTM's do.
    return dataclasses.replace(facts, role="gate") if facts.role == "softmax" else facts


def _either(options: Sequence[Facts]) -> Facts:
    """What holds for a value that may be any of several."""
    return Facts(
        dependent=any(facts.dependent for facts in options),
        unmixed=all(facts.unmixed for facts in options if facts.dependent),
        weighted=any(facts.weighted for facts in options),
        reduced=all(facts.reduced for facts in options if facts.dependent),
        attended=any(facts.attended for facts in options),
        nonnegative=all(facts.nonnegative for facts in options),
        role=_common_role([facts.role for facts in options if facts.dependent]),
        stored=any(facts.stored for facts in options),
        positional=any(facts.positional for facts in options),
        path=next((facts.path for facts in options if facts.path), None),
        random=next((facts.random for facts in options if facts.random), None),
        training=next((facts.training for facts in options if facts.training), None),
    )


def _common_role(given: Sequence[Role | None]) -> Role | None:
    distinct = set(given)
    if distinct == set(GATES):
        return "gate"
    return distinct.pop() if len(distinct) == 1 else None


def _facts(node: Node, output: Value) -> Facts:
    if node.name == "mark_constant":
        return Facts(stored=True)
    # The largest operand names the result: a kernel, rather than the scale that it is divided by.
    by_size = sorted(node.inputs, key=lambda value: -math.prod(value.shape))
    merged = _either([value.facts for value in by_size])
    random = merged.random or (node if node.name in operations.RANDOM else None)
    if not _is_dependent(node, output):
        return Facts(
            nonnegative=_is_nonnegative(node),
            stored=merged.stored or merged.dependent,
            positional=merged.positional or node.name == "iota",
            path=merged.path,
            random=random,
            training=merged.training,
        )
    curve = activation.curve(output) if node.name in ELEMENTWISE else None
    role = _CURVE_ROLES[curve.kind] if curve else _role(node)
    return Facts(
        dependent=True,
        unmixed=merged.unmixed and _keeps_apart(node),
        weighted=merged.weighted or roles.is_weighted(node),
        reduced=normalizers.reduces(node) or (merged.reduced and node.name not in BILINEAR),
        attended=_is_attended(node),
        nonnegative=bool(curve) or _is_nonnegative(node),
        role=role,
        training=merged.training or random or (node if _is_batch_variance(node, role) else None),
    )


def _is_dependent(node: Node, output: Value) -> bool:
    if output.has_type(jnp.bool_):
        is_data = any(
            value.has_type(jnp.bool_) for value in operations.data(node) if value.dependent
        )
        return is_data and node.name not in _COMPARISONS
    if not output.has_type(jnp.number):
        return False
    if node.name == "select_n" and node.inputs[0].dependent and node.inputs[0].has_type(jnp.bool_):
        return True
    if node.name == "sort":
        return node.inputs[node.outputs.index(output)].dependent
    if roles.looked_up_tokens(node):
        return True
    sources = [value for value in operations.data(node) if value.dependent]
    if output.has_type(jnp.inexact) or node.name in ELEMENTWISE:
        return bool(sources)
    # Any other integer is data if it is made of integers, and else a position, as from argmax.
    is_position = node.name in ("argmax", "argmin") or output is not node.output
    if is_position and node.name not in MOVES:
        return False
    return any(value.has_type(jnp.integer) for value in sources)


def _is_attended(node: Node) -> bool:
    operands = [value.facts for value in node.dependents]
    if node.name in BILINEAR:
        return len(operands) == 2 and any(facts.role == "softmax" for facts in operands)
    signals = [facts for facts in operands if facts.role not in (*GATES, "deviation")]
    return bool(signals) and all(facts.attended for facts in signals)


def _keeps_apart(node: Node) -> bool:
    """Whether each entry of its result stands for one place in its operands."""
    if roles.looked_up_tokens(node):
        return False
    if node.name in MOVES or node.name in SELECTIONS or node.name == "reduce_window_sum":
        return True
    return roles.is_resize(node) or (node.name in ELEMENTWISE and len(set(node.dependents)) == 1)


def _is_nonnegative(node: Node) -> bool:
    known = [value.facts.nonnegative for value in operations.data(node)]
    if node.name == "convert_element_type":
        unsigned = any(map(node.inputs[0].has_type, (jnp.unsignedinteger, jnp.bool_)))
        return node.output.has_type(jnp.floating) and (known[0] or unsigned)
    if not node.output.has_type(jnp.floating):
        return not node.inputs and node.name == "iota"
    if node.name == "gather" and (node.params["fill_value"] or 0) < 0:
        return False
    if node.name in ("logistic", "exp", "exp2", "abs", "square"):
        return True
    if node.name in matching.POWERS:
        return known[0]
    if node.name == "max":
        return any(known)
    keeps_sign = ("add", "mul", "div", "reduce_sum", "reduce_window_sum")
    return all(known) and any(
        node.name in group for group in (COPIES, MOVES, SELECTIONS, keeps_sign)
    )


def _role(node: Node) -> Role | None:
    if node.name == "logistic" or roles.is_marked_gate(node):
        return "gate"
    if softmax.softmax(node):
        return "softmax"
    given = [value.facts.role for value in operations.data(node) if value.dependent]
    role = _common_role(given)
    if node.name in COPIES or node.name in MOVES:
        return role
    if divisor := normalizers.normalizer(node):
        return next(value.facts.role for value in node.inputs if value is not divisor)
    if node.name in ("top_k", "sort", "reduce_max") and role in GATES:
        return role
    if _is_power_of_gate(node) or _is_decay(node) or normalizers.max_subtraction(node.output):
        return "gate"
    if matching.is_square(node) and role != "deviation":
        return "variance" if node.name == "dot_general" else "square"
    if node.name == "reduce_sum" and role == "gate":
        squared = matching.source(node.inputs[0]).producer
        return "variance" if squared and matching.is_square(squared) else None
    if node.name == "mul" and set(given) == {"gate", "rate"}:
        return "rate"
    if role in GATES:
        return _role_of_gates(node, role)
    if role == "rate":
        return role if _keeps_rate(node) else None
    if node.name in ("reduce_sum", "reduce_window_sum", *operations.SUMS_OVER_DEVICES):
        return "variance" if role in ("square", "variance") else None
    if node.name not in ELEMENTWISE:
        return None
    if role == "variance" and matching.is_root(node):
        return "deviation"
    # The variance may be written as E[x²] − E[x]².
    return "variance" if set(given) == {"variance", "square"} else role


def _is_power_of_gate(node: Node) -> bool:
    """The gate may be a sigmoid of a parameter, and the exponent depend on `x`, as in RG-LRU."""
    if node.name not in matching.POWERS or (matching.exponent(node) or 0) < 0:
        return False
    base = node.inputs[0]
    if base.dependent:
        return base.facts.role in GATES
    curve = activation.curve(matching.viewed(base))
    return bool(curve and curve.kind == "sigmoid")


def _is_decay(node: Node) -> bool:
    """Whether it raises a constant to a gate or a rate, and the result may be below one."""
    if node.name not in ("exp", "exp2", "pow") or node.dependents != node.inputs[-1:]:
        return False
    raised, argument = softmax.exponential(node.output), node.inputs[-1].facts
    # A stored factor has no known sign, but no model multiplies its state by more than one.
    grows = raised and raised.rate > 0 and argument.nonnegative
    return argument.role in ("gate", "rate") and not grows


def _role_of_gates(node: Node, role: Role | None) -> Role | None:
    """A gate stays one when it is scaled, clipped, multiplied by another, or taken from one."""
    scaled = node.name == "mul" or (node.name == "div" and not node.inputs[1].dependent)
    guarded = node.name in ("max", "min", "clamp") or (
        node.name == "add" and any(0 < (numbers.literal(v) or 0) <= _GUARD for v in node.inputs)
    )
    if (scaled or guarded) and len(node.dependents) == 1:
        return role
    if node.name == "neg":
        return "rate"
    # `associative_scan` interleaves two arrays by padding both with zeros and adding them.
    if node.name == "add" and all(value.made_by("pad") for value in node.inputs):
        return role
    complement = node.name == "sub" and not node.inputs[0].dependent
    outer = node.name == "dot_general" and len(node.dependents) == 2
    return "gate" if scaled or complement or outer or node.name == "reduce_prod" else None


def _keeps_rate(node: Node) -> bool:
    if node.name == "dot_general":
        return len(node.dependents) == 1 and not node.params["dimension_numbers"][0][0]
    return node.name in ("neg", "add", "sub", "cumsum", "reduce_sum") or matching.is_scaling(node)


def _is_batch_variance(node: Node, role: Role | None) -> bool:
    """Whether it takes a root of a variance over the batch."""
    if role != "deviation" or not matching.is_root(node):
        return False
    return any(
        total.name != "reduce_sum" or _sums_over_batch(total)
        for total in roles.sums_of_squares(node.inputs[0])
    )


def _sums_over_batch(node: Node) -> bool:
    axes = node.params["axes"]
    return 0 in axes and len(axes) < len(node.inputs[0].shape)
