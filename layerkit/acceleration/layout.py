"""Runs an equation on views as they lie in memory, and so sinks a transpose through it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from layerkit._graph import operations
from layerkit._graph.axes import moved
from layerkit._graph.graph import Node
from layerkit._graph.layers.pool import window_order
from layerkit._graph.views import View, as_array

# These copies say something about the axes of their operand.
_PLACEMENTS = {"sharding_constraint", "layout_constraint", "reshard"}
ENTRYWISE = operations.ELEMENTWISE - _PLACEMENTS
# These take operands that have size 1 along some axes.
_BROADCASTING = {"add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"}
_WINDOW = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"

# For the equations that work on any order of axes: the parameters that name axes, and those that
# have an entry for each axis.
_AXIS_PARAMETERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "concatenate": (("dimension",), ()),
    "split": (("axis",), ()),
    "rev": (("dimensions",), ()),
    "pad": ((), ("padding_config",)),
    "slice": ((), ("start_indices", "limit_indices", "strides")),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), (("axis",), ())),
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), ((), _WINDOW)),
}


def run(node: Node, held: Sequence[Any]) -> Sequence[Any]:
    """Computes an equation on arrays and views. Its results are views where its operands are."""
    has_views = any(isinstance(each, View) for each in held)
    # A norm's statistics may be broadcast to the whole volume, and should stay small.
    if (has_views or node.name == "broadcast_in_dim") and is_viewable(node):
        if node.name == "broadcast_in_dim":
            places = list(map(int, node.params["broadcast_dimensions"]))
            return [View.of(held[0]).broadcast(node.output.shape, places)]
        if operations.is_layout(node):
            return [moved(held[0], [node])]
        if node.name in ENTRYWISE:
            return _entrywise(node, held)
        if node.name in operations.REDUCTIONS:
            return [_reduce(node, held[0].expanded())]
        if node.name in _AXIS_PARAMETERS:
            return _in_memory_order(node, held)
    results = node.bind(list(map(as_array, held)))
    # What follows a kernel is where transposes cancel. XLA folds them into a product by itself.
    is_followed = node.primitive.name == "layerkit_op" or (has_views and node.name == "dot_general")
    return list(map(View.of, results)) if is_followed and is_viewable(node) else results


def is_viewable(node: Node) -> bool:
    """Whether all its operands and results are arrays of numbers that have entries."""
    return all(
        (value.has_type(jnp.number) or value.has_type(jnp.bool_))
        and 0 not in value.shape
        and not hasattr(value.aval, "inner_aval")
        for value in (*node.inputs, *node.outputs)
    )


def _permuted(params: dict[str, Any], order: Sequence[int], name: str) -> dict[str, Any]:
    """An equation's parameters, for operands that have been transposed by `order`."""
    naming, listing = _AXIS_PARAMETERS[name]
    changes: dict[str, Any] = {
        key: tuple(params[key][axis] for axis in order) for key in listing if params.get(key)
    }
    for key in naming:
        axes = params[key]
        is_one = not isinstance(axes, tuple)
        changes[key] = order.index(axes) if is_one else tuple(map(order.index, axes))
    return params | changes


def _leader(held: Sequence[Any]) -> View:
    """The operand whose layout the others take: the largest, and of those one that has moved."""

    def weight(each: Any) -> tuple[int, bool, bool]:
        if not isinstance(each, View):
            return jnp.size(each), False, False
        return each.memory.size, not each.is_in_order, True

    return View.of(max(held, key=weight))


def _entrywise(node: Node, held: Sequence[Any]) -> Sequence[Any]:
    leader = _leader(held).broadcast(node.output.shape)

    def arrange() -> list[Any]:
        return [
            View.of(each).arranged_as(leader) if value.shape else as_array(each)
            for each, value in zip(held, node.inputs, strict=True)
        ]

    operands, rank = arrange(), len(leader.stored)
    views = [each for each in operands if isinstance(each, View)]
    if any(factor.stride for view in views for axis in view.layout[rank:] for factor in axis):
        leader = leader.expanded()
        operands, rank = arrange(), len(leader.stored)
    for index, each in enumerate(operands):
        if isinstance(each, View):
            # The memory keeps its shape: XLA computes a result again for each shape it is read in.
            stored = View(each.memory, each.layout[:rank]).reshape(leader.memory.shape)
            operands[index] = stored.compact() if node.name in _BROADCASTING else stored.array()
    # Every operand may repeat along an axis that the leader has just been expanded in.
    result = View(jnp.broadcast_to(node.bind(operands)[0], leader.memory.shape), leader.layout)
    came_from_view = any(
        isinstance(each, View) and each.memory.size == result.memory.size for each in held
    )
    return [result if came_from_view else result.array()]


def _reduce(node: Node, view: View) -> View:
    axes, stored = node.params["axes"], view.stored
    reduced = [factor for axis in axes for factor in view.layout[axis]]
    changes = {"out_sharding": None} if "out_sharding" in node.params else {}
    places = tuple(sorted(map(stored.index, reduced)))
    return view.reduced(axes, node.bind([view.physical()], axes=places, **changes)[0])


def _in_memory_order(node: Node, held: Sequence[Any]) -> Sequence[Any]:
    leader = _leader(held)
    order = window_order(node, leader) if "window_dimensions" in node.params else leader.order
    operands = [
        View.of(each).transpose(order).array() if value.shape else as_array(each)
        for each, value in zip(held, node.inputs, strict=True)
    ]
    results = node.bind(operands, **_permuted(node.params, order, node.name))
    return [View.of(result).untranspose(order) for result in results]
