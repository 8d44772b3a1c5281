"""A large matrix product and its bias, as a pointwise convolution.

XLA's product is nearly as fast. But a convolution takes in the activation and the residual sum
after it, its gradients need no transposed copies, and `freeze` keeps its weights packed.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from layerkit._graph import axes, matching, operations
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.matching import MismatchError
from layerkit._graph.rows import backend
from layerkit._graph.views import View, row_major
from layerkit.conv3d.convolution.functions import conv3d

KIND = "dense"
# A smaller product does not repay a kernel's call, and fewer rows do not repay packing the weights.
_FEWEST_PRODUCTS, _FEWEST_ROWS, _FEWEST_CHANNELS = 1 << 21, 32, 8


def find(graph: Graph) -> Iterator[Node]:
    consumers = graph.sole_consumers()
    for node in filter(lambda node: node.name == "dot_general", graph.nodes):
        # Either operand may hold the weights. The likelier comes last, and so is tried first.
        likelier = int(_is_given(node.inputs[1]) or not _is_given(node.inputs[0]))
        for side in (1 - likelier, likelier):
            yield from _layers(node, side, consumers) if _is_large(node, side) else ()


def _layers(node: Node, side: int, consumers: matching.Consumers) -> Iterator[Node]:
    """The product alone, and with its bias if it has one."""
    yield node.as_layer(KIND, functools.partial(_run, node, side, []))
    moves, add = matching.following(node.output, consumers, operations.is_layout)
    if not (add and add.name == "add"):
        return
    y, channels = (node, *moves)[-1].output, set(_output_axes(node, side))
    for move in moves:
        channels = axes.moved_axes(move, channels)
    (bias,) = (operand for operand in add.inputs if operand is not y)
    if add.output.shape == y.shape and axes.varying_axes(bias) <= channels:
        run = functools.partial(_run, node, side, moves)
        yield node.as_layer(KIND, run, [*node.inputs, bias], add.outputs)


def _is_large(node: Node, side: int) -> bool:
    """Whether the product is one for the kernels, with the weights on that side."""
    contracted, batch = node.params["dimension_numbers"]
    if batch[0] or any(value.dtype != np.float32 for value in (*node.inputs, node.output)):
        return False
    inputs = math.prod(node.inputs[0].shape[axis] for axis in contracted[0])
    outputs = math.prod(node.output.shape[axis] for axis in _output_axes(node, side))
    rows = math.prod(node.output.shape) // max(outputs, 1)
    suits = rows >= _FEWEST_ROWS and min(inputs, outputs) >= _FEWEST_CHANNELS
    return (
        suits and rows * inputs * outputs >= _FEWEST_PRODUCTS and backend().implementation != "xla"
    )


def _is_given(value: Value) -> bool:
    return matching.viewed(value).producer is None


def _output_axes(node: Node, side: int) -> range:
    """The axes of the result that come from one operand."""
    first = len(node.inputs[0].shape) - len(node.params["dimension_numbers"][0][0])
    return range(first, len(node.output.shape)) if side else range(first)


def _run(node: Node, side: int, moves: Sequence[Node], *operands: View) -> list[View]:
    x, kernel = operands[1 - side].expanded(), operands[side]
    contracted = node.params["dimension_numbers"][0]
    pairs = sorted(
        zip(contracted[1 - side], contracted[side], strict=True), key=lambda p: x.order.index(p[0])
    )
    summed, of_kernel = zip(*pairs, strict=True)
    inputs = math.prod(x.shape[axis] for axis in summed)
    free = [axis for axis in range(len(x.shape)) if axis not in summed]
    factors = [factor for axis in summed for factor in x.layout[axis]]
    if x.stored[-1] not in factors:
        raise MismatchError("the axis that it sums is not the last in memory")
    if factors != x.stored[-len(factors) :]:
        x = View.of(x.transpose([*free, *summed]).array()).untranspose([*free, *summed])
    columns = [axis for axis in range(len(kernel.shape)) if axis not in of_kernel]
    weights = kernel.transpose([*of_kernel, *columns]).array().reshape(1, 1, 1, inputs, -1)

    bias = None
    own, others = _output_axes(node, side), _output_axes(node, 1 - side)
    if operands[2:]:
        whole = axes.unmoved(operands[2].broadcast((node, *moves)[-1].output.shape), moves)
        row = whole.transpose([*others, *own]).compact()[(0,) * len(others)]
        bias = jnp.broadcast_to(row, [node.output.shape[axis] for axis in own]).ravel()
    # The first axis in memory counts the samples, which several devices may share out.
    stored = [factor for factor in x.stored if factor.stride >= inputs]
    volume = x.memory.reshape(stored[0].size if stored[1:] else 1, 1, 1, -1, inputs)
    y = conv3d(volume, weights, bias, padding="VALID", precision="highest")

    outputs = y.shape[-1]
    rows = tuple(
        tuple(f._replace(stride=f.stride // inputs * outputs) for f in x.layout[axis])
        for axis in free
    )
    channels = row_major([node.output.shape[axis] for axis in own])
    return [axes.moved(View(y, rows + channels if side else channels + rows), moves)]
