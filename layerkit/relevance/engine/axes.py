"""Follows some axes of a value through a graph, and through the bodies of its scans and conds."""

from collections.abc import Callable, Mapping

from layerkit._graph.axes import moved_axes, moved_axis
from layerkit._graph.graph import Graph, Node, Value, is_stacked
from layerkit._graph.operations import is_layout

Axes = Mapping[Value, set[int]]
# From an equation and what is known so far, to the axes in its outputs, or None if unknown.
Step = Callable[[Node, Axes], set[int] | None]


def follow(graph: Graph, step: Step, given: Axes | None = None) -> Axes:
    """Where the axes lie in each value for which `given` or `step` says so."""
    known = dict(given or {})
    _follow(graph, step, known)
    return known


def _follow(graph: Graph, step: Step, known: dict[Value, set[int]]) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            for outer, inner in zip(node.inputs[::-1], body.inputs[::-1], strict=False):
                if outer in known:
                    sliced = len(outer.shape) - len(inner.shape)
                    known[inner] = {axis - sliced for axis in known[outer] if axis >= sliced}
            _follow(body, step, known)
            for index, (outer, inner) in enumerate(zip(node.outputs, body.outputs, strict=True)):
                if inner in known:
                    known[outer] = {axis + is_stacked(node, index) for axis in known[inner]}
        if not node.bodies and (axes := step(node, known)) is not None:
            known.update(dict.fromkeys(node.outputs, axes))


def whole(node: Node, known: Axes) -> set[int] | None:
    """The step for one axis, which is lost where a reshape splits it or merges it with another."""
    moved = (moved_axis(node, v, axis) for v in node.dependents for axis in known.get(v, ()))
    return next(({axis} for axis in moved if axis is not None), None)


def parts(node: Node, known: Axes) -> set[int] | None:
    """The step for all axes that are made of the followed ones alone, however those are split."""
    operands = [value for value in node.dependents if value in known]
    if not operands:
        return None
    if is_layout(node):
        # An axis of size one is made of nothing, and may be broadcast along any other.
        moved = moved_axes(node, known[operands[0]])
        return {axis for axis in moved if node.output.shape[axis] != 1}
    places = (moved_axis(node, value, axis) for value in operands for axis in known[value])
    return {axis for axis in places if axis is not None}
