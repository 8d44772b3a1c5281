"""Replaces a convolution, with the bias after it."""

import functools
from collections.abc import Mapping

import jax.numpy as jnp

from layerkit._graph import convolution, operations
from layerkit._graph.axes import moved_axes, varying_axes
from layerkit._graph.convolution import Convolution
from layerkit._graph.graph import Node, Value
from layerkit.acceleration import layout
from layerkit.acceleration.replacement import Replacement, declined
from layerkit.acceleration.views import View


def find(node: Node, consumers: Mapping[Value, Node]) -> Replacement:
    if reason := convolution.obstacle(node):
        return declined("convolution", node, reason)
    layer = Convolution(node)
    if layer.is_kernel_gradient:
        return Replacement(
            "kernel gradient", node, node, node.inputs, functools.partial(_run, layer, ())
        )
    is_spread = max(node.params["lhs_dilation"]) > 1
    kind = "transposed convolution" if is_spread else "convolution"
    moves, value = [], node.output
    channels = {node.params["dimension_numbers"].out_spec[1]}
    while (last := consumers.get(value)) and operations.is_layout(last):
        moves.append(last)
        value, channels = last.output, moved_axes(last, channels)
    if last and last.name == "add" and last.output.shape == value.shape:
        (bias,) = (operand for operand in last.inputs if operand is not value)
        if varying_axes(bias) <= channels:
            run = functools.partial(_run, layer, tuple(moves))
            return Replacement(kind, node, last, [*node.inputs, bias], run, [node, *moves])
    return Replacement(kind, node, node, node.inputs, functools.partial(_run, layer, ()))


def _run(
    layer: Convolution, moves: tuple[Node, ...], lhs: View, rhs: View, bias: View | None = None
) -> View:
    first, second, order = layer.orders
    dtype = layer.node.output.dtype
    operands = [lhs.transpose(first).array(), rhs.transpose(second).array()]
    if bias is not None:
        bias = bias.broadcast((layer.node, *moves)[-1].output.shape)
        for move in reversed(moves):
            is_transpose = move.name == "transpose"
            bias = (
                bias.untranspose(move.params["permutation"])
                if is_transpose
                else bias.reshape(move.inputs[0].shape)
            )
        bias = bias.transpose(order)
        operands.append(jnp.broadcast_to(bias.compact()[(0,) * (len(order) - 1)], bias.shape[-1:]))
    # The output's type may be wider than the operands', and then the sums are kept in it.
    wide = max(dtype, operands[0].dtype, key=lambda each: each.itemsize)
    wide = wide if dtype == operands[0].dtype or wide.itemsize > 2 else jnp.float32
    y = layer(*(operand.astype(wide) for operand in operands)).astype(dtype)
    # What follows is computed in the kernel's five axes, so that XLA need not reshape it for one.
    volume = y.reshape(y.shape[0], *[1] * (5 - y.ndim), *y.shape[1:])
    result = View.of(volume).reshape(y.shape)
    return functools.reduce(
        lambda view, move: layout.move(move, view), moves, result.untranspose(order)
    )
