"""Folds the bias, and any constant scale and shift on either side, into a weighted layer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import matching, numbers, operations
from layerkit._graph.axes import (
    input_axes_of_kernel,
    moved,
    moved_axes,
    moved_axis,
    output_axes_of_kernel,
    padded,
    unmoved,
    varying_axes,
)
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers import activation, affine
from layerkit.relevance.engine import roles
from layerkit.relevance.engine.elementwise import Functions, ScaleAndShift
from layerkit.relevance.engine.forward import Values
from layerkit.relevance.shares import Linear

Array = jax.Array
Padding = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class FoldedLayer:
    """A convolution or matrix product, and the equations around it that fold into it.

    Attributes:
      steps: the equations after the product.
      before: a scale and shift of its input.
      moves: the reshapes, transposes and pads from `before` to the product.
      padding: the zeros that those pads put around each axis of the operand. They count as the
        convolution's own padding, so a rule sees the operand without them.
      by_sample: a scale varies from sample to sample, as in FiLM, so each has its own kernel.
    """

    product: Node
    steps: tuple[Node, ...]
    before: ScaleAndShift | None = None
    moves: tuple[Node, ...] = ()
    padding: Padding = ()
    by_sample: bool = False

    @property
    def operand(self) -> Value:
        return self.product.dependents[0]

    @property
    def input(self) -> Value:
        return self.before.source if self.before else self.operand

    @property
    def kernel(self) -> Value:
        return next(value for value in self.product.inputs if not value.dependent)

    @property
    def output(self) -> Value:
        return (self.product, *self.steps)[-1].output

    def in_product_layout(self, array: Array, count: int | None = None) -> Array:
        """Undoes the reshapes and transposes among the first `count` steps, or among all."""
        steps = (self.product, *self.steps[:count])
        if any(map(operations.is_layout, steps)):
            return unmoved(jnp.broadcast_to(array, steps[-1].output.shape), steps)
        return array

    def in_operand_layout(self, array: Array) -> Array:
        """Does to an array what `moves` do to the input, but leaves it without `padding`."""
        return self.unpadded(moved(jnp.broadcast_to(array, self.input.shape), self.moves))

    def unpadded(self, array: Array) -> Array:
        return padded(array, self.padding, -1)

    def fold(self, kernel: Array, scale: Array | None) -> Array:
        """The kernel with the scale of `steps` in it, which is in the product's layout."""
        return kernel if scale is None else kernel * self._on_kernel(scale)

    def fold_input(
        self, linear: Linear, kernel: Array, scale: Array | None, shift: Array
    ) -> tuple[Array, Array]:
        """The kernel with the scale of `before` in it, and the layer's response to the shift.

        The scale and the shift are in the operand's layout.
        """
        axes = input_axes_of_kernel(self.product)
        specs = self.product.params["dimension_numbers"]
        is_dense = self.product.name == "dot_general"
        # The response is the same for every sample, but a convolution's is less near its padding.
        alike = set(range(shift.ndim)) - set(axes) if is_dense else {specs.lhs_spec[0]}
        shift = shift[tuple(slice(1 if axis in alike else None) for axis in range(shift.ndim))]
        response = linear(shift, kernel)
        if scale is None:
            return kernel, response
        if is_dense:
            return kernel * _placed(scale, axes, kernel.ndim), response
        groups = self.product.params["feature_group_count"]
        outputs, inputs = specs.rhs_spec[:2]
        by_group = _placed(scale, {specs.lhs_spec[1]: 0}, 1).reshape(groups, -1)
        by_output = by_group.repeat(kernel.shape[outputs] // groups, 0)
        return kernel * _placed(by_output, {0: outputs, 1: inputs}, kernel.ndim), response

    def _on_kernel(self, scale: Array) -> Array:
        """Moves a scale from the output's channel axes to the kernel's."""
        if scale.ndim == 0:
            return scale
        return _placed(scale, output_axes_of_kernel(self.product), len(self.kernel.shape))


def coefficients(
    steps: Sequence[Node],
    values: Values,
    rearranged: Callable[[Array, int], Array] = lambda constant, _: constant,
) -> tuple[Array | None, Array | None]:
    """The scale and the shift that the steps amount to, each None if there is none."""
    return affine.combine(
        (
            affine.Step(step.name, small=int(step.inputs[0].dependent)),
            next((rearranged(values.widened(v), i) for v in step.inputs if not v.dependent), None),
        )
        for i, step in enumerate(steps)
    )


def _placed(array: Array, axes: dict[int, int], rank: int) -> Array:
    """Moves the keys of `axes` to their values. The array must be constant along its other axes."""
    array = array[tuple(slice(None) if axis in axes else 0 for axis in range(array.ndim))]
    targets = [axes[axis] for axis in sorted(axes)]
    array = array.reshape(array.shape + (1,) * (rank - array.ndim))
    return jnp.moveaxis(array, range(len(targets)), targets)


def sample_axes(product: Node) -> tuple[int, int] | None:
    """Where a product's operand has its samples, and where its output has them."""
    operand, numbers = product.dependents[0], product.params["dimension_numbers"]
    if product.name == "conv_general_dilated":
        return (numbers.lhs_spec[0], numbers.out_spec[0]) if input_axes_of_kernel(product) else None
    free = set(range(len(operand.shape))) - set(input_axes_of_kernel(product))
    place = moved_axis(product, operand, min(free)) if free else None
    return None if place is None else (min(free), place)


def foldable_consumers(graph: Graph) -> dict[Value, Node]:
    """The sole reader of each value, unless that is the shift or negation in an activation."""
    consumers = graph.sole_consumers()
    for node in graph.nodes:
        is_end = node.name in ("mul", "div", "neg") and len(node.dependents) == 1
        if is_end and (match := activation.named(node.output, ("hard_sigmoid", "log_sigmoid"))):
            consumers.pop(match[1], None)
    return consumers


def folded_layer(
    product: Node, consumers: Mapping[Value, Node], functions: Functions
) -> FoldedLayer:
    """A batch of one cannot tell a scale for each sample from a batch norm's, so both fold."""
    samples = sample_axes(product)
    (_, *steps), (_, *shared) = (_steps_from(product, consumers, s) for s in (samples, None))
    before, shared_before = (_before(product, functions, each) for each in (samples, None))
    # The account shows the layer's own output, not what a later reshape makes of it.
    while steps and operations.is_layout(steps[-1]):
        steps.pop()
    by_sample = len(steps) > len(shared) or before[0] != shared_before[0]
    return FoldedLayer(product, tuple(steps), *before, by_sample)


def _before(
    product: Node, functions: Functions, samples: tuple[int, int] | None
) -> tuple[ScaleAndShift | None, tuple[Node, ...], Padding]:
    """The scale and shift just before a product, if they vary only by channel and by `samples`."""
    value, moves = product.dependents[0], list[Node]()
    while not (before := functions.shift(value)):
        node = value.producer
        if node is None or not (
            operations.is_layout(node)
            or _pads_zeros(node)
            or (_is_cast(node) and value in functions)
        ):
            return None, (), ()
        moves.insert(0, node)
        value = node.inputs[0]
    constants = [v for node in before.nodes for v in node.inputs if not v.dependent]
    alike = set(range(len(value.shape))).difference(*map(varying_axes, constants))
    for move in moves:
        alike = alike if move.name == "pad" else moved_axes(move, alike)
    axes, padding = input_axes_of_kernel(product), _padding(product, moves)
    folds = (
        axes
        and 0 not in value.shape
        and before.source.shape == value.shape
        and alike >= set(range(len(product.dependents[0].shape))) - {*axes, *(samples or ())[:1]}
        and not any(map(roles.shifts_norm, before.nodes))
    )
    return (before, tuple(moves), padding) if folds and padding is not None else (None, (), ())


def _pads_zeros(node: Node) -> bool:
    if node.name != "pad" or numbers.literal(node.inputs[1]) != 0:
        return False
    return all(
        min(low, high) >= 0 and not gaps for low, high, gaps in node.params["padding_config"]
    )


def _padding(product: Node, moves: Sequence[Node]) -> Padding | None:
    """What the pads among the moves add to the operand, if a convolution could have added it."""
    widths: dict[int | None, np.ndarray] = {}
    for move in moves:
        widths = {
            axis if axis is None else moved_axis(move, move.inputs[0], axis): width
            for axis, width in widths.items()
        }
        for axis, (low, high, _) in enumerate(move.params.get("padding_config", ())):
            if low or high:
                widths[axis] = widths.get(axis, 0) + np.array([low, high])
    if not widths:
        return ()
    is_conv = product.name == "conv_general_dilated"
    if not (is_conv and set(widths) <= set(product.params["dimension_numbers"].lhs_spec[2:])):
        return None
    pairs = (widths.get(axis, (0, 0)) for axis in range(len(product.output.shape)))
    return tuple((int(low), int(high)) for low, high in pairs)


def _steps_from(
    product: Node, consumers: Mapping[Value, Node], samples: tuple[int, int] | None
) -> list[Node]:
    """Follows a product's output for as long as it has one consumer, and that one folds."""
    steps = [product]
    value, channels = product.output, {*output_axes_of_kernel(product), *(samples or ())[1:]}
    while (node := consumers.get(value)) and len(node.dependents) == 1:
        if operations.is_layout(node):
            channels = moved_axes(node, channels)
        elif not _folds(node, value, channels):
            break
        steps.append(node)
        value = node.output
    return steps


def _folds(node: Node, value: Value, channels: set[int]) -> bool:
    if node.output.shape != value.shape or not node.output.has_type(jnp.floating):
        return False
    if matching.is_scaling(node):
        scale = next(operand for operand in node.inputs if operand is not value)
        return varying_axes(scale) <= channels
    return node.name in ("add", "sub", "neg") or _is_cast(node)


def attach_biases(graph: Graph) -> None:
    """Rewrites `(x@W + h@U) + b` as `x@W + (h@U + b)`, so that the bias belongs to a layer."""
    for body in (body for node in graph.nodes for body in node.bodies):
        attach_biases(body)
    consumers = foldable_consumers(graph)
    products = (node for node in graph.nodes if roles.is_weighted(node))
    ends = {_steps_from(node, consumers, sample_axes(node))[-1].output for node in products}
    replacements: dict[Node, list[Node]] = {}
    for total in graph.nodes:
        if total.name != "add" or len(total.dependents) != 2:
            continue
        # `vmap` may have put a transpose between the sum and the bias.
        moves, shift = matching.following(total.output, consumers, operations.is_layout)
        layers = [term for term in total.inputs if term in ends and term in consumers]
        if not (layers and shift and shift.name == "add" and len(shift.dependents) == 1):
            continue
        sums = total, *moves
        if len({v.shape for v in total.inputs}) > 1 or sums[-1].output.shape != shift.output.shape:
            continue
        added: list[Node] = []
        shift.inputs = [
            _repeat(moves + [shift] * (term is layers[-1]), term, added) for term in total.inputs
        ]
        replacements |= {move: [] for move in sums} | {shift: [*added, shift]}
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]


def _repeat(steps: list[Node], value: Value, added: list[Node]) -> Value:
    """Applies copies of `steps` to another value, and appends them to `added`."""
    facts = dataclasses.replace(value.facts, nonnegative=False)
    for step in steps:
        added.append(step.with_inputs(value if v.dependent else v for v in step.inputs))
        value = added[-1].output
        value.dependent, value.facts = True, facts
    return value


def _is_cast(node: Node) -> bool:
    return node.name in operations.COPIES and not roles.is_marked_gate(node)
