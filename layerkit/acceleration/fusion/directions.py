"""Runs the two directions of a recurrent layer in one call, each on half of the threads."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from layerkit._core.native import Library
from layerkit._graph import operations
from layerkit._graph.graph import Graph, Node
from layerkit._graph.matching import preceding
from layerkit._graph.views import View
from layerkit.recurrent import definition, gradient, native, xla

Array = jax.Array


def find(graph: Graph) -> Iterator[Node]:
    """Pairs of layers that read the same input, and differ only in their direction and values."""
    waiting: dict[Any, Node] = {}
    for node in filter(is_recurrence, graph.nodes):
        *_, schedule = node.params["tree"].unflatten(node.inputs)
        first = waiting.pop(_key(node, reverse=not schedule.reverse), None)
        if first is None or graph.feeders(lambda _: False, node.inputs) & set(first.outputs):
            waiting[_key(node, reverse=schedule.reverse)] = node
            continue
        inputs, outputs = [*first.inputs, *node.inputs], [*first.outputs, *node.outputs]
        run = functools.partial(_run, first, node)
        yield first.as_layer("fused: both directions", run, inputs, outputs)


def _key(node: Node, *, reverse: bool) -> Any:
    """All that the layer must share with another, which runs in the given direction."""
    *args, schedule = node.params["tree"].unflatten(node.inputs)
    tree = jax.tree.structure((*args, dataclasses.replace(schedule, reverse=reverse)))
    # Each of them may have its own copy of the same transposes.
    x, moves = preceding(args[1], operations.is_layout)
    way = tuple((move.params.get("permutation"), move.output.shape) for move in moves)
    return node.params["spec"], x, way, tree, tuple(value.aval for value in node.inputs)


def is_recurrence(node: Node) -> bool:
    if node.name is not gradient.gated_recurrence or node.params["mapped"]:
        return False
    return node.params["spec"][0].implementation != "xla"


def _run(first: Node, second: Node, *views: View) -> list[Array]:
    arrays, count = [view.array() for view in views], len(first.inputs)
    each = (
        first.params["tree"].unflatten(arrays[:count]),
        second.params["tree"].unflatten(arrays[count:]),
    )
    params, (x, _), *others = zip(*each, strict=True)
    return jax.tree.leaves(_both(first.params["spec"], params, x, *others))


def _directions(params: Sequence[Any], x: Array, *others: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each direction's arguments. All but `x` come in pairs."""
    return list(zip(params, (x, x), *others, strict=True))


def both_directions(spec: gradient.Spec, *args: Any) -> Any:
    return _plain_run(spec[1], *args)


def _plain_run(cell: definition.Cell, *args: Any) -> Any:
    return tuple(definition.run(cell, *each) for each in _directions(*args))


def _plain_forward(cell: definition.Cell, *args: Any) -> Any:
    return tuple(zip(*(xla.forward(cell, *each) for each in _directions(*args)), strict=True))


def _plain_backward(cell: definition.Cell, *args: Any) -> Any:
    return _joined([xla.backward(cell, *each) for each in _directions(*args)])


def _native_run(library: Library, cell: definition.Cell, *args: Any) -> Any:
    return [each[0] for each in native.forward_both(library, cell, _directions(*args), save=False)]


def _native_forward(library: Library, cell: definition.Cell, *args: Any) -> Any:
    both = native.forward_both(library, cell, _directions(*args), save=True)
    return tuple(zip(*both, strict=True))


def _native_backward(library: Library, cell: definition.Cell, *args: Any) -> Any:
    return _joined(native.backward_both(library, cell, _directions(*args)))


def _joined(gradients: Sequence[Any]) -> Any:
    d_params, d_x, *others = zip(*gradients, strict=True)
    return d_params, d_x[0] + d_x[1], *others


_both = gradient.through_time(
    both_directions,
    plain=gradient.Passes(_plain_run, _plain_forward, _plain_backward),
    kernels=gradient.Passes(_native_run, _native_forward, _native_backward),
)
