"""How relevance crosses each kind of layer.

Each function takes the layer's own description, then the forward values and the relevance at the
layer's outputs. It returns the relevance at the layer's inputs.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import axes, operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.layers.softmax import Softmax
from layerkit.conv3d.pooling.definition import max_pool
from layerkit.relevance import rules
from layerkit.relevance.engine import folding
from layerkit.relevance.engine.elementwise import ScaleAndShift
from layerkit.relevance.engine.folding import FoldedLayer
from layerkit.relevance.engine.forward import Values, run_widened
from layerkit.relevance.scheduling import after
from layerkit.relevance.shares import MASKED_BELOW, LayerMap, stabilized_ratio, unbroadcast

Array = jax.Array
Arrays = Sequence[Array]


class _Operand(NamedTuple):
    """A weighted layer's input, and the scale and shift of it that fold into the layer."""

    x: Array
    scale: Array | None = None
    shift: Array | None = None


class _Output(NamedTuple):
    """The arrays that are in the layout of its product. `z` is None if it has to be made again."""

    relevance: Array
    z: Array | None
    scale: Array | None
    bias: Array | None


def weighted(
    folded: FoldedLayer, rule: rules.Rule, is_rectified: bool, values: Values, relevance: Arrays
) -> Arrays:
    """`is_rectified` promises that only the positive outputs have any relevance."""
    # The bounds of `ZBox` are those of the layer's own input, after any normalisation.
    folds_input = not isinstance(rule, rules.ZBox)
    exact = not rules.tolerates_inexact_zeros(rule)
    rule = _beside_deviations(rule, values.settings.through_deviation)

    def linear(x: Array, kernel: Array) -> Array:
        operands = [
            axes.padded(x, folded.padding) if value.dependent else kernel
            for value in folded.product.inputs
        ]
        return run_widened(folded.product, operands, exact=exact)[0]

    def cross(operand: _Operand, output: _Output) -> Array:
        kernel, bias = folded.fold(values.widened(folded.kernel), output.scale), output.bias
        if operand.shift is not None:
            kernel, response = folded.fold_input(linear, kernel, operand.scale, operand.shift)
            bias = response if bias is None else bias + response
        layer = LayerMap(linear, source.facts.nonnegative, output.z, is_rectified)
        result = rule(layer, operand.x, kernel, bias, output.relevance)
        if getattr(result, "shape", None) != operand.x.shape:
            raise ValueError(
                f"explain: the rule {rule!r} returned {getattr(result, 'shape', result)}, but the "
                f"layer's input has shape {operand.x.shape}. A rule returns the relevance at its x."
            )
        return jnp.asarray(result, values.dtype)

    if folded.before and folds_input:
        source, affine = folded.input, folding.coefficients(folded.before.nodes, values)
        operand = jax.tree.map(folded.in_operand_layout, _Operand(values.widened(source), *affine))
    else:
        source, operand = folded.operand, _Operand(folded.unpadded(values.widened(folded.operand)))
    operand = operand._replace(x=after(relevance[0], operand.x))
    in_full = all(node.output.dtype == values.dtype for node in (folded.product, *folded.steps))
    output = _Output(
        folded.in_product_layout(relevance[0]),
        folded.in_product_layout(values[folded.output]) if in_full else None,
        *folding.coefficients(folded.steps, values, folded.in_product_layout),
    )
    samples = folding.sample_axes(folded.product) if folded.by_sample else None
    result = (
        _for_each_sample(cross, operand, output, samples) if samples else cross(operand, output)
    )
    return [axes.unmoved(axes.padded(result, folded.padding), folded.moves)]


def _beside_deviations(rule: rules.Rule, through: Array | bool) -> rules.Rule:
    """`Gamma` keeps a fifth of its `γ` where relevance passes `through` the norms' deviations.

    A deviation's relevance nearly cancels its signal's, and the evidence is in what remains. The
    usual `γ` shifts the two by more than that, and can flip the map's sign.
    """
    if type(rule) is not rules.Gamma or through is False:
        return rule
    gamma: Any = rule.gamma / 5 if through is True else rule.gamma / jnp.where(through, 5.0, 1.0)
    return dataclasses.replace(rule, gamma=gamma)


def _for_each_sample(
    cross: Callable[[_Operand, _Output], Array],
    operand: _Operand,
    output: _Output,
    axes: tuple[int, int],
) -> Array:
    """Calls `cross` on batches of one. A loop never holds the kernels of all samples at once."""

    def batches(arrays: Any, axis: int) -> Any:
        whole = jax.tree.map(lambda each: jnp.broadcast_to(each, arrays[0].shape), arrays)
        return jax.tree.map(lambda each: jnp.expand_dims(each, 0).swapaxes(0, axis + 1), whole)

    results = jax.lax.map(lambda pair: cross(*pair), tuple(map(batches, (operand, output), axes)))
    return results.swapaxes(0, axes[0] + 1)[0]


def shift(affine: ScaleAndShift, values: Values, relevance: Arrays) -> Arrays:
    """`R·s·x / S(s·x + b)`: the shift keeps its share, as a bias does."""
    scale, _ = folding.coefficients(affine.nodes, values)
    x, total = values.widened(affine.source), values.widened(affine.nodes[-1].output)
    ratio = stabilized_ratio(relevance[0], total, values.settings.stabilizer)
    # An additive mask leaves infinities, which have no share.
    gradient = unbroadcast(ratio if scale is None else scale * ratio, x.shape)
    return [jnp.where(jnp.isinf(x), 0, x) * gradient]


def pass_through(inputs: Sequence[Value], values: Values, relevance: Arrays) -> Arrays:
    """Divides the relevance equally among `inputs`, entry by entry."""
    part = relevance[0] / len(inputs) if len(inputs) > 1 else relevance[0]
    return [unbroadcast(part, value.shape) for value in inputs]


def follow(node: Node, inputs: Sequence[Value], values: Values, relevance: Arrays) -> Arrays:
    """Relevance goes where the data came from, which is where the gradient goes."""
    if operations.is_reshape(node):
        return [relevance[0].reshape(inputs[0].shape)]
    function = as_function([node], inputs, [v for v in node.outputs if v.dependent], values)
    if node.name is max_pool:
        # Its kernel is chosen for the model's type, and serves a half type in float32 too.
        arrays = [values[inputs[0]].astype(jnp.promote_types(inputs[0].dtype, jnp.float32))]
    else:
        arrays = [values.widened(value) for value in inputs]
    outputs, transpose = jax.vjp(function, *arrays)
    parts = transpose([r.astype(y.dtype) for r, y in zip(relevance, outputs, strict=True)])
    return [part.astype(values.dtype) for part in parts]


def share(
    nodes: Sequence[Node], inputs: Sequence[Value], parts: int, values: Values, relevance: Arrays
) -> Arrays:
    """`x·Jᵀ(R / S(parts·z))`, for equations that are linear in each of `inputs`.

    `parts` is 2 where both factors of a product are among them, since each explains all of `z`.
    """
    arrays = [values.widened(value) for value in inputs]
    (total,), transpose = jax.vjp(as_function(nodes, inputs, nodes[-1].outputs, values), *arrays)
    gradients = transpose(
        [stabilized_ratio(relevance[0], parts * total, values.settings.stabilizer)]
    )
    # An additive mask leaves infinities, which have no share.
    return [
        jnp.where(jnp.isinf(x), 0, x) * gradient
        for x, gradient in zip(arrays, gradients, strict=True)
    ]


def first_of_two(node: Node, values: Values, relevance: Arrays) -> Arrays:
    """For `max` and `min`, whose gradient splits ties."""
    first, second = (values[value] for value in node.inputs)
    loses = first < second if node.name == "max" else first > second
    parts = jnp.where(loses, 0, relevance[0]), jnp.where(loses, relevance[0], 0)
    return [unbroadcast(part, v.shape) for part, v in zip(parts, node.inputs, strict=True)]


def first_of_many(node: Node, values: Values, relevance: Arrays) -> Arrays:
    """For `reduce_max` and `reduce_min`, whose gradient splits ties."""
    x, axes = jnp.asarray(values[node.inputs[0]]), sorted(map(int, node.params["axes"]))
    sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    count = math.prod(sizes)
    positions = jnp.arange(count, dtype=jnp.int32).reshape(sizes)
    wins = x == jnp.expand_dims(values[node.output], axes)
    first = jnp.where(wins, positions, count).min(axes, keepdims=True)
    return [jnp.where(positions == first, jnp.expand_dims(relevance[0], axes), 0)]


def first_in_segment(node: Node, values: Values, relevance: Arrays) -> Arrays:
    """For `segment_max` and `segment_min`. The array that they scatter into comes first."""
    operand, indices, updates = (jnp.asarray(values[value]) for value in node.inputs)
    output, count = values[node.output], updates.size
    options = {key: node.params[key] for key in ("dimension_numbers", "mode")}

    def add(updates: Array) -> Array:
        return jax.lax.scatter_add(
            jnp.zeros_like(operand, updates.dtype), indices, updates, **options
        )

    widened = updates.astype(values.dtype)
    (best,) = jax.vjp(add, widened)[1](values.widened(node.output))
    positions = jnp.arange(count, dtype=jnp.int32).reshape(updates.shape)
    candidates = jnp.where(widened == best, positions, count)
    first = jax.lax.scatter_min(
        jnp.full_like(operand, count, jnp.int32), indices, candidates, **options
    )
    won = jnp.where(operand == output, 0, relevance[0])
    given = jnp.zeros_like(widened).ravel().at[first].add(won, mode="drop").reshape(updates.shape)
    parts = zip((relevance[0] - won, given), operations.data(node), strict=True)
    return [part for part, value in parts if value.dependent]


def logaddexp(pair: Sequence[Value], values: Values, relevance: Arrays) -> Arrays:
    """For `logaddexp`: by the softmax of its two inputs."""
    a, b = map(values.widened, pair)
    first = relevance[0] * jax.nn.sigmoid(jnp.where(a == b, 0, a - b))
    return [unbroadcast(first, a.shape), unbroadcast(relevance[0] - first, b.shape)]


def by_squares(pair: Sequence[Value], values: Values, relevance: Arrays) -> Arrays:
    """For `hypot`, which splits as `a²` to `b²`."""
    a, b = (values.widened(value) ** 2 for value in pair)
    ratio = stabilized_ratio(relevance[0], a + b, 0)
    return [unbroadcast(a * ratio, a.shape), unbroadcast(b * ratio, b.shape)]


def softmax(match: Softmax, values: Values, relevance: Arrays) -> Arrays:
    """`R = z·(R′ − s·ΣR′)`, where masked logits get nothing (Achtibat et al. 2024)."""
    logits = values.widened(match.logits)
    logits = logits if match.rate == 1 else match.rate * logits
    masked = logits < MASKED_BELOW
    weights = jax.nn.softmax(jnp.where(masked, 2 * MASKED_BELOW, logits), match.axes)
    received = relevance[0].sum(match.axes, keepdims=True)
    return [jnp.where(masked, 0, logits) * (relevance[0] - weights * received)]


def embedding(node: Node, tokens: Sequence[Value], values: Values, relevance: Arrays) -> Arrays:
    """Each token gets the sum over the features that it looked up."""
    if node.name != "gather":
        return pass_through(tokens, values, relevance)
    numbers, table = node.params["dimension_numbers"], node.inputs[0]
    total = relevance[0].sum(numbers.offset_dims)[..., None]
    # An index along an axis that is taken whole chooses nothing.
    chooses = np.array(
        [node.params["slice_sizes"][axis] < table.shape[axis] for axis in numbers.start_index_map]
    )
    weights = chooses if chooses.any() else ~chooses
    weights = (weights / weights.sum()).reshape((1,) * (total.ndim - 1) + (-1,))
    return [total * weights.astype(values.dtype)]


def custom(node: Node, values: Values, relevance: Arrays) -> Arrays:
    output, *inputs = (jnp.asarray(values[value]) for value in node.inputs)
    parts = node.params["rule"](*inputs, output, relevance[0])
    return [part for part, value in zip(parts, node.inputs[1:], strict=True) if value.dependent]


def absorb(values: Values, relevance: Arrays) -> Arrays:
    return []


def as_function(
    nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value], values: Values
) -> Callable[..., list[Array]]:
    """The equations as a function of `inputs`, with all their data in the relevance's type."""

    def function(*arrays: Array) -> list[Array]:
        known = dict(zip(inputs, arrays, strict=True))
        for node in nodes:
            data = operations.data_positions(node)
            operands = [
                (known[value] if value in known else values.widened(value))
                if position in data
                else values[value]
                for position, value in enumerate(node.inputs)
            ]
            results = run_widened(node, operands)
            known.update(zip(node.outputs, results, strict=True))
        return [known[value] for value in outputs]

    return function
