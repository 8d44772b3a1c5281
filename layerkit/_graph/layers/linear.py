"""A `conv_general_dilated` of one to three axes and its bias, as one of layerkit's convolutions.

That primitive also stands for transposed convolutions, whose input is dilated, and for kernel
gradients, in which a whole volume is the window and the samples are summed as channels are.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit._graph import axes, matching, operations
from layerkit._graph.graph import Graph, Node
from layerkit._graph.views import View
from layerkit.conv3d.convolution.definition import add_bias, swap_channels
from layerkit.conv3d.convolution.functions import conv3d, conv3d_kernel_grad, conv_transpose3d

Array = jax.Array
Order = tuple[int, ...]


def find(graph: Graph) -> Iterator[Node]:
    consumers = graph.sole_consumers()
    for node in graph.nodes:
        if node.name != "conv_general_dilated":
            continue
        if reason := obstacle(node):
            yield node.left("convolution", reason)
            continue
        layer = Convolution(node)
        yield node.as_layer(layer.kind, functools.partial(layer.on_views, []))
        moves, add = matching.following(node.output, consumers, operations.is_layout)
        y, channels = (node, *moves)[-1].output, {node.params["dimension_numbers"].out_spec[1]}
        if layer.is_kernel_gradient or not (add and add.name == "add"):
            continue
        for move in moves:
            channels = axes.moved_axes(move, channels)
        (bias,) = (operand for operand in add.inputs if operand is not y)
        if add.output.shape == y.shape and axes.varying_axes(bias) <= channels:
            run = functools.partial(layer.on_views, moves)
            yield node.as_layer(layer.kind, run, [*node.inputs, bias], add.outputs)


def obstacle(node: Node) -> str | None:
    """Why layerkit has no such convolution, if it has none."""
    values = *node.inputs, node.output
    if not all(value.has_type(jnp.floating) and value.dtype.itemsize > 1 for value in values):
        return f"its type is {node.inputs[0].dtype}"
    if not 3 <= len(node.output.shape) <= 5:
        return f"it has {len(node.output.shape) - 2} spatial axes"
    return None if all(all(value.shape) for value in values) else "it is empty"


@dataclasses.dataclass(frozen=True)
class Convolution:
    """An equation without an `obstacle`, on operands in layerkit's layouts."""

    node: Node

    @functools.cached_property
    def is_kernel_gradient(self) -> bool:
        """Either form is right for any equation. JAX's gradients exchange these axes."""
        lhs, rhs, _ = self.node.params["dimension_numbers"]
        exchanged = lhs[0] > lhs[1] and rhs[0] > rhs[1]
        return exchanged or self.node.params["batch_group_count"] > 1

    @property
    def kind(self) -> str:
        if self.is_kernel_gradient:
            return "kernel gradient"
        return "transposed " * (max(self.node.params["lhs_dilation"]) > 1) + "convolution"

    @property
    def orders(self) -> tuple[Order, Order, Order]:
        """The transposes that take the two operands, and the output, to layerkit's layouts."""
        (n, c, *x), (o, i, *k), (m, f, *y) = self.node.params["dimension_numbers"]
        if self.is_kernel_gradient:
            return (c, *x, n), (i, *k, o), (*y, m, f)
        return (n, *x, c), (*k, i, o), (m, *y, f)

    def in_own_layout(self, lhs: Array, rhs: Array, **options: Any) -> Array:
        """Takes and returns what the equation does."""
        first, second, output = self.orders
        result = self(jnp.transpose(lhs, first), jnp.transpose(rhs, second), **options)
        return result.transpose(np.argsort(output).tolist())

    def on_views(
        self, moves: Sequence[Node], lhs: View, rhs: View, bias: View | None = None
    ) -> list[View]:
        """The equation, then the `moves`, and then the sum with `bias`."""
        (first, second, order), dtype = self.orders, self.node.output.dtype
        operands = [lhs.transpose(first).array(), rhs.transpose(second).array()]
        if bias is not None:
            shape = (self.node, *moves)[-1].output.shape
            whole = axes.unmoved(bias.broadcast(shape), moves).transpose(order)
            row = whole.compact()[(0,) * (len(order) - 1)]
            operands.append(jnp.broadcast_to(row, whole.shape[-1:]))
        # The output's type may be wider than the operands', and then the sums are kept in it.
        wide = max(dtype, operands[0].dtype, key=lambda each: each.itemsize)
        wide = wide if dtype == operands[0].dtype or wide.itemsize > 2 else jnp.float32
        y = self(*(operand.astype(wide) for operand in operands)).astype(dtype)
        # What follows is computed in the kernel's five axes, so that XLA need not reshape it.
        volume = y.reshape(y.shape[0], *[1] * (5 - y.ndim), *y.shape[1:])
        return [axes.moved(View.of(volume).reshape(y.shape).untranspose(order), moves)]

    def __call__(self, lhs: Array, rhs: Array, bias: Array | None = None, **options: Any) -> Array:
        """Takes and returns arrays in `orders`. `options` are `precision` and `implementation`."""
        params, size = self.node.params, self.node.output.shape
        missing = 5 - len(size)

        def three(entries: Sequence[Any], filler: Any = 1) -> np.ndarray:
            return np.array([*[filler] * missing, *entries])

        window = _Window(
            three([size[axis] for axis in params["dimension_numbers"].out_spec[2:]]),
            three(params["window_strides"]),
            three([low for low, _ in params["padding"]], 0),
            three(params["lhs_dilation"]),
            three(params["rhs_dilation"]),
        )
        options.setdefault("precision", params["precision"])
        of_volume, of_kernel = tuple(range(1, 1 + missing)), tuple(range(missing))
        x = jnp.expand_dims(lhs, of_volume)
        if self.is_kernel_gradient:
            dy = jnp.expand_dims(rhs, of_volume)
            groups = params["batch_group_count"], params["feature_group_count"]
            return _kernel_gradients(window, x, dy, *groups, options).squeeze(of_kernel)
        options["feature_group_count"] = params["feature_group_count"]
        return _convolve(window, x, jnp.expand_dims(rhs, of_kernel), bias, options).squeeze(
            of_volume
        )


@dataclasses.dataclass(frozen=True)
class _Window:
    """Tap `t` of output `o` reads `o·strides + t·dilation − low` of an input that is `spread`."""

    count: np.ndarray
    strides: np.ndarray
    low: np.ndarray
    spread: np.ndarray
    dilation: np.ndarray

    def extent(self, taps: Sequence[int]) -> np.ndarray:
        return (np.array(taps) - 1) * self.dilation + 1

    def fit(self, x: Array, taps: Sequence[int]) -> tuple[Array, dict[str, Any]]:
        """`x`, and options under which layerkit's window gives exactly `count` outputs."""
        size = (np.array(x.shape[1:4]) - 1) * self.spread + 1
        high = (self.count - 1) * self.strides + self.extent(taps) - self.low - size
        pads = np.stack([self.low, np.maximum(high, 0)], 1)
        if self.spread.max() > 1 or self.low.min() < 0 or np.any(-high >= self.strides):
            # layerkit's padding cannot crop or spread, so these rare forms are written out.
            written = map(tuple, np.stack([self.low, high, self.spread - 1], 1).tolist())
            x, pads = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *written, (0, 0, 0)]), 0 * pads
        return x, {"strides": self.strides, "padding": pads, "kernel_dilation": self.dilation}


def _convolve(
    window: _Window, x: Array, kernel: Array, bias: Array | None, options: dict[str, Any]
) -> Array:
    """A convolution of a spread input is the transpose of a strided one, with zeros around it."""
    extent = window.extent(kernel.shape[:3])
    low = extent - 1 - window.low
    before, low = np.maximum(-low, 0), np.maximum(low, 0)
    reached = (np.array(x.shape[1:4]) - 1) * window.spread + extent - low
    surplus = window.count - before - reached
    after = np.where(surplus >= window.spread, surplus, 0)
    size = window.count - before - after
    if window.spread.max() == 1 or window.strides.max() > 1 or min(*size, *reached) < 1:
        x, geometry = window.fit(x, kernel.shape[:3])
        return conv3d(x, kernel, bias, **geometry, **options)
    has_border = before.any() or after.any()
    y = conv_transpose3d(
        x,
        swap_channels(kernel, options["feature_group_count"]),
        None if has_border else bias,
        strides=window.spread,
        padding=np.stack([low, np.maximum(-surplus, 0)], 1).tolist(),
        kernel_dilation=window.dilation,
        output_size=size,
        flip=True,
        **options,
    )
    if not has_border:
        return y
    return add_bias(jnp.pad(y, [(0, 0), *zip(before, after, strict=True), (0, 0)]), bias)


def _kernel_gradients(
    window: _Window, x: Array, dy: Array, groups: int, batches: int, options: dict[str, Any]
) -> Array:
    """Under `vmap`, the samples form several batches, which each have a gradient of their own."""
    gradient = functools.partial(_kernel_gradient, window, groups=groups, options=options)
    if batches == 1:
        return gradient(x, dy)
    x, dy = x.reshape(batches, -1, *x.shape[1:]), dy.reshape(*dy.shape[:-1], batches, -1)
    return lax.collapse(jax.vmap(gradient, (0, 4), 4)(x, dy), 4)


def _kernel_gradient(
    window: _Window, x: Array, dy: Array, *, groups: int, options: dict[str, Any]
) -> Array:
    """The equation's outputs are the layer's taps, and its taps are the layer's outputs."""
    taps, ones = window.count, np.ones(3, int)
    is_transposed = window.spread.max() > 1 and window.dilation.max() == 1
    if is_transposed:
        low = (taps - 1) * window.strides - window.low
        layer = _Window(np.array(x.shape[1:4]), window.spread, low, ones, window.strides)
        x, dy = dy, x
    else:
        count = np.array(dy.shape[1:4])
        layer = _Window(count, window.dilation, window.low, window.spread, window.strides)
    x, geometry = layer.fit(x, taps.tolist())
    kernel = conv3d_kernel_grad(
        x, dy, taps, feature_group_count=groups, flip=bool(is_transposed), **geometry, **options
    )
    return swap_channels(kernel, groups) if is_transposed else kernel
