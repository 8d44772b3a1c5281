"""Folds the bias, and any constant scale and shift that follow, into a weighted layer."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.relevance.engine import operations, patterns
from layerkit.relevance.engine.forward import Values
from layerkit.relevance.engine.graph import Graph, Node, Value

Array = jax.Array
_CASTS = operations.COPIES - {"mark_gate"}
# These activations begin with a shift or a negation, which is no part of the layer before them.
_BEGIN_AFFINE = ("hard_sigmoid", "log_sigmoid")


@dataclasses.dataclass(frozen=True)
class Chain:
    """A convolution or matrix product, and the equations after it that fold into it."""

    product: Node
    steps: tuple[Node, ...]

    @property
    def input(self) -> Value:
        return self.product.dependents[0]

    @property
    def kernel(self) -> Value:
        return next(value for value in self.product.inputs if not value.dependent)

    @property
    def output(self) -> Value:
        return (self.product, *self.steps)[-1].output

    def in_product_layout(self, array: Array, count: int | None = None) -> Array:
        """Undoes the reshapes and transposes among the first `count` steps, or among all."""
        for step in reversed(self.steps[:count]):
            if step.name == "transpose":
                array = jnp.broadcast_to(array, step.output.shape)
                array = array.transpose(np.argsort(step.params["permutation"]).tolist())
            elif operations.is_reshape(step):
                array = jnp.broadcast_to(array, step.output.shape).reshape(step.inputs[0].shape)
        return array

    def fold(self, values: Values) -> tuple[Array, Array | None]:
        """The kernel and the bias of the one layer that the whole chain amounts to."""
        scale, bias = None, None
        for index, step in enumerate(self.steps):
            constants = [value for value in step.inputs if not value.dependent]
            constant = self.in_product_layout(values.widened(*constants), index) if constants else 0
            if step.name == "neg" or (step.name == "sub" and step.inputs[1].dependent):
                factor, shift = jnp.asarray(-1, values.dtype), constant
            elif step.name in ("mul", "div"):
                factor, shift = jnp.asarray(constant if step.name == "mul" else 1 / constant), 0
            else:
                factor, shift = None, -constant if step.name == "sub" else constant
            if factor is not None:
                scale = factor if scale is None else scale * factor
                bias = None if bias is None else bias * factor
            if not isinstance(shift, int):
                bias = shift if bias is None else bias + shift
        kernel = values.widened(self.kernel)
        return kernel if scale is None else kernel * self._on_kernel(scale), bias

    def _on_kernel(self, scale: Array) -> Array:
        """Moves a scale from the output's channel axes to the kernel's."""
        if scale.ndim == 0:
            return scale
        axes = _channel_axes(self.product)
        scale = scale[tuple(slice(None) if axis in axes else 0 for axis in range(scale.ndim))]
        targets = [axes[axis] for axis in sorted(axes)]
        scale = scale.reshape(scale.shape + (1,) * (len(self.kernel.shape) - scale.ndim))
        return jnp.moveaxis(scale, range(len(targets)), targets)


def chain_from(product: Node, consumers: Mapping[Value, Node]) -> Chain:
    _, *steps = _steps_from(product, consumers)
    # The account shows the layer's own output, not what a later reshape makes of it.
    while steps and _is_layout(steps[-1]):
        steps.pop()
    return Chain(product, tuple(steps))


def _steps_from(product: Node, consumers: Mapping[Value, Node]) -> list[Node]:
    """Follows a product's output for as long as it has one consumer, and that one folds."""
    steps = [product]
    value, channels = product.output, set(_channel_axes(product))
    while (node := consumers.get(value)) and len(node.dependents) == 1:
        if node.name == "transpose":
            order = node.params["permutation"]
            channels = {new for new, old in enumerate(order) if old in channels}
        elif operations.is_reshape(node):
            channels = _reshaped_channels(channels, value.shape, node.output.shape)
        elif not _folds(node, value, channels):
            break
        steps.append(node)
        value = node.output
    return steps


def _folds(node: Node, value: Value, channels: set[int]) -> bool:
    if node.output.shape != value.shape or not node.output.has_type(jnp.floating):
        return False
    if any(call.params.get("name") in _BEGIN_AFFINE for call in node.equations[1:]):
        return False
    if patterns.is_scaling(node):
        scale = next(operand for operand in node.inputs if operand is not value)
        return patterns.varying_axes(scale) <= channels
    return node.name in ("add", "sub", "neg") or node.name in _CASTS


def _channel_axes(product: Node) -> dict[int, int]:
    """Maps each axis of the output that the kernel has too, to the kernel's."""
    side = int(product.inputs[0].dependent)
    numbers = product.params["dimension_numbers"]
    if product.name == "conv_general_dilated":
        return {numbers.out_spec[1]: numbers.rhs_spec[0]} if side else {}
    contracted, batch = numbers[0][side], numbers[1][side]
    rank = len(product.inputs[side].shape)
    free = [axis for axis in range(rank) if axis not in (*contracted, *batch)]
    first = len(product.output.shape) - len(free) if side else len(batch)
    return dict(enumerate(batch)) | dict(enumerate(free, first))


def _reshaped_channels(channels: set[int], old: tuple[int, ...], new: tuple[int, ...]) -> set[int]:
    """The new axes that are made of channel axes alone."""

    def span(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])

    def apart(a: tuple[int, int], b: tuple[int, int]) -> bool:
        return 0 in (*a, *b) or a[0] % b[1] == 0 or b[0] % a[1] == 0

    others = [span(old, axis) for axis, n in enumerate(old) if axis not in channels and n != 1]
    return {axis for axis in range(len(new)) if all(apart(span(new, axis), o) for o in others)}


def attach_biases(graph: Graph) -> None:
    """Rewrites `(x@W + h@U) + b` as `x@W + (h@U + b)`, so that the bias belongs to a layer."""
    consumers = graph.sole_consumers()
    products = (node for node in graph.nodes if patterns.is_weighted(node))
    ends = {_steps_from(node, consumers)[-1].output for node in products}
    replacements: dict[Node, list[Node]] = {}
    for total in graph.nodes:
        if total.name != "add" or len(total.dependents) != 2:
            continue
        # `vmap` may have put a transpose between the sum and the bias.
        moves = [total]
        while (shift := consumers.get(moves[-1].output)) and _is_layout(shift):
            moves.append(shift)
        layers = [term for term in total.inputs if term in ends and term in consumers]
        if not (layers and shift and shift.name == "add" and len(shift.dependents) == 1):
            continue
        if (
            total.inputs[0].shape != total.inputs[1].shape
            or moves[-1].output.shape != shift.output.shape
        ):
            continue
        added: list[Node] = []
        shift.inputs = [
            _repeat(moves[1:] + [shift] * (term is layers[-1]), term, added)
            for term in total.inputs
        ]
        replacements |= {move: [] for move in moves} | {shift: [*added, shift]}
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]


def _repeat(steps: list[Node], value: Value, added: list[Node]) -> Value:
    """Applies copies of `steps` to another value, and appends them to `added`."""
    facts = dataclasses.replace(value.facts, nonnegative=False)
    for step in steps:
        added.append(step.with_inputs(value if v.dependent else v for v in step.inputs))
        value = added[-1].output
        value.facts = facts
    return value


def _is_layout(node: Node) -> bool:
    return node.name == "transpose" or operations.is_reshape(node)
