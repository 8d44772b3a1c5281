"""Takes relevance across all the equations between real numbers and the next real numbers.

No complex value holds relevance. To its real and imaginary parts, an FFT or a product with a
constant is a linear map, and a run of them is one. So the real inputs share by contribution, with
no division by the parts between, which are often near zero. A magnitude `√(a² + b²)` is its own
gradient times its input, which splits it as `a²` to `b²`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerkit._graph import operations
from layerkit._graph.graph import Node, Value, scan_parts
from layerkit._graph.operations import BILINEAR, COPIES, ELEMENTWISE, MOVES, SUMS
from layerkit.relevance.engine import errors, products
from layerkit.relevance.engine.forward import Values
from layerkit.relevance.shares import stabilized_ratio

Array = jax.Array

_PRODUCTS = {*BILINEAR, "mul"}
_LINEAR = {*MOVES, *SUMS, "convert_element_type", "neg", "fft", "complex", "real", "imag", "conj"}


class Step(NamedTuple):
    """An equation, the operands that relevance goes on to, and for a scan its body's steps."""

    node: Node
    signals: list[Value]
    body: list["Step"]


class ComplexMap(NamedTuple):
    steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]


def is_complex(value: Value) -> bool:
    return value.dependent and value.has_type(jnp.complexfloating)


def computes_with_complex(node: Node) -> bool:
    return any(map(is_complex, (*node.inputs, *node.outputs)))


def ending_at(last: Node, nodes: Sequence[Node]) -> ComplexMap:
    """The map that ends with the real results of `last`, which is among `nodes`."""
    outputs = [value for value in last.outputs if value.dependent and not is_complex(value)]
    steps = _steps(nodes, outputs, is_complex)
    read = (value for step in steps for value in step.signals)
    inputs = dict.fromkeys(value for value in read if not is_complex(value))
    return ComplexMap(steps, list(inputs), outputs)


def _steps(nodes: Sequence[Node], ends: list[Value], inner: Callable[[Value], bool]) -> list[Step]:
    wanted, steps = set(ends), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            steps.append(_step(node))
            wanted.update(filter(inner, steps[-1].signals))
    return steps[::-1]


def _step(node: Node) -> Step:
    signals = operations.signals(node)
    if node.name == "scan":
        (body,) = node.bodies
        ends = [value for value in body.outputs if value.dependent]
        return Step(node, signals, _steps(body.nodes, ends, lambda _: True))
    if node.name in (*_PRODUCTS, "div") and len(signals) == 2:
        return Step(node, products.signals(node).values, [])
    if node.name == "mark_activation" and is_complex(node.output):
        return Step(node, node.inputs[1:], [])
    if node.name in (*_LINEAR, *_PRODUCTS) or (node.name in ELEMENTWISE and len(signals) == 1):
        return Step(node, signals, [])
    raise errors.no_rule(node, f"{node.primitive.name!r} among complex numbers")


def share(whole: ComplexMap, values: Values, relevance: Sequence[Array]) -> list[Array]:
    """`x·Jᵀ(R / S(z))`, as for any sum."""

    def function(*arrays: Array) -> list[Array]:
        known = dict(zip(whole.inputs, arrays, strict=True))
        return _run(whole.steps, known, values, whole.outputs)

    arrays = [
        jnp.asarray(values[value]) if value.has_type(jnp.inexact) else values.widened(value)
        for value in whole.inputs
    ]
    totals, transpose = jax.vjp(function, *arrays)
    ratios = [
        stabilized_ratio(part, total.astype(values.dtype), values.settings.stabilizer)
        for part, total in zip(relevance, totals, strict=True)
    ]
    gradients = transpose([r.astype(total.dtype) for r, total in zip(ratios, totals, strict=True)])
    return [(x * g).astype(values.dtype) for x, g in zip(arrays, gradients, strict=True)]


def _run(
    steps: list[Step], known: dict[Value, Array], values: Values, outputs: Sequence[Value]
) -> list[Array]:
    """Computes what the steps do, in a form whose gradient times its input is their rule."""
    for step in steps:
        node = step.node
        operands = [known[v] if v in step.signals else values[v] for v in node.inputs]
        if node.name == "scan":
            results = _scan(step, operands, values)
        else:
            results = _compute(step, operands, values)
        known = dict(zip(node.outputs, results, strict=True)) | known
    return [known[value] if value in known else values[value] for value in outputs]


def _compute(step: Step, operands: list[Array], values: Values) -> list[Array]:
    node, signal = step.node, step.signals[0]
    output = values[node.output]
    if node.name == "abs" and is_complex(signal):
        # A projection on the value's own direction. Some versions of JAX give `abs` a second
        # derivative of NaN at zero.
        direction = values[signal] / jnp.where(output == 0, 1, output)
        return [(jnp.conj(direction) * operands[0]).real]
    if node.name in _LINEAR or (node.name == "div" and signal is node.inputs[0]):
        return node.bind(operands)
    if node.name in COPIES:
        return operands[:1]
    if node.name in _PRODUCTS:
        options = {"precision": (jax.lax.Precision.HIGHEST,) * 2} if node.name in BILINEAR else {}
        (result,) = node.bind(operands, **options)
        # Each of two factors explains all of a product, so each gets half.
        return [(result + output) / 2 if set(node.inputs) <= set(step.signals) else result]
    # An activation passes relevance through, as a product with the constant `f(x) / x` does.
    x = values[signal]
    slope = jnp.where(x == 0, 0, output / jnp.where(x == 0, 1, x))
    return [output + slope * (operands[node.inputs.index(signal)] - x)]


def _scan(step: Step, operands: list[Array], values: Values) -> list[Array]:
    node, (body,) = step.node, step.node.bodies
    constants, initial, sequences = scan_parts(node, operands)
    own_constants, _, own_sequences = scan_parts(node, [values[value] for value in node.inputs])

    def advance(carries: list[Array], slices: Any) -> Any:
        inputs, own = slices
        inner = Values(body, own_constants + own, values.settings)
        known = dict(zip(body.inputs, constants + carries + inputs, strict=True))
        results = _run(step.body, known, inner, body.outputs)
        return results[: len(carries)], results[len(carries) :]

    slices = sequences, values.carries[node] + own_sequences
    final, stacked = jax.lax.scan(
        advance, initial, slices, node.params["length"], node.params["reverse"]
    )
    return final + stacked
