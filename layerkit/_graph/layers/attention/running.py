"""Runs attention's steps as one op.

Every operand is first seen along the axes of the first product's result, through a view that undoes
the moves before it. Those axes are then put in the order in which the queries lie in memory.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._attention.definition import AttentionSpec, Edit
from layerkit._attention.gradient import attention
from layerkit._graph import operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.layers.attention.masks import Condition
from layerkit._graph.layers.attention.steps import Attention, Step
from layerkit._graph.matching import MismatchError
from layerkit._graph.rows import backend
from layerkit._graph.views import View

Array = jax.Array

# With fewer, the kernel's tiles and vectors are mostly empty, and the scores are small.
_FEWEST_QUERIES, _FEWEST_KEYS = 4, 4


def run(found: Attention, *inputs: View) -> list[View]:
    views = dict(zip(found.inputs, inputs, strict=True))
    scores, product = found.scores, found.product
    moves = [[s.node for s in found.steps[:i] if _moves(s)] for i in range(len(found.steps) + 1)]
    softmax = next(i for i, step in enumerate(found.steps) if step.kind == "softmax")

    summed = product.params["dimension_numbers"][0][found.side]
    key_axis = _origin(
        found.steps[softmax].node.output, found.steps[softmax].number, moves[softmax]
    )
    if len(summed) != 1 or key_axis != _origin(product.inputs[found.side], summed[0], moves[-1]):
        raise MismatchError("its softmax is not along the keys")
    key_side = next((side for side in (0, 1) if key_axis in _free_axes(scores, side)), None)
    if key_axis is None or key_side is None:
        raise MismatchError("its softmax is not along the keys")
    q, k = (_along_scores(scores, side, views) for side in (1 - key_side, key_side))
    v = _move(_along_weights(product, found.side, views), moves[-1], back=True)
    shape = scores.output.shape
    choices = [axis for axis in _free_axes(scores, 1 - key_side) if not _varies(v, axis)]
    query_axis = max(choices, key=shape.__getitem__, default=key_axis)
    if not choices or shape[query_axis] < _FEWEST_QUERIES or shape[key_axis] < _FEWEST_KEYS:
        raise MismatchError("it has few queries or keys")

    def operands(step: Step, before: Sequence[Node]) -> list[list[View]]:
        groups = [[each.view(views) for each in c.operands] for c in step.conditions]
        groups += [[views[step.operand]]] if step.operand else []
        at = step.node.output.shape
        return [[_move(each.broadcast(at), before, back=True) for each in g] for g in groups]

    given = list(map(operands, found.steps, moves))
    axes = _Axes(query_axis, key_axis, [q, k, v, *jax.tree.leaves(given, _is_view)])
    edits = _Edits(axes, axes.tokens(q, query_axis, is_whole=True))
    for step, groups in zip(found.steps, given, strict=True):
        edits.add(step, groups)
    spec = AttentionSpec(axes.token_axis, *edits.described(), backend())
    keys, values = axes.tokens(k, key_axis), axes.tokens(v, key_axis)
    y = attention(spec, edits.queries, keys, values, tuple(edits.operands))
    y = y if edits.output_scale == 1 else y * edits.output_scale
    return [_as_result(product, found.side, _move(axes.along_scores(y), moves[-1]))]


def _is_view(held: object) -> bool:
    return isinstance(held, View)


def _moves(step: Step) -> bool:
    return step.kind == "move" and operations.is_layout(step.node)


def _varies(view: View, axis: int) -> bool:
    return any(factor.stride for factor in view.layout[axis])


def _move(view: View, moves: Sequence[Node], *, back: bool = False) -> View:
    """Does or undoes moves of the scores. The view may have an axis of features behind theirs."""
    for move in reversed(moves) if back else moves:
        old, new = (move.inputs[0].shape, move.output.shape)[:: -1 if back else 1]
        if move.name == "transpose":
            order = move.params["permutation"]
            order = np.argsort(order).tolist() if back else order
            view = view.transpose([*order, *range(len(old), len(view.shape))])
        elif (moved := view.reshape((*new, *view.shape[len(old) :]))).memory is view.memory:
            view = moved
        else:
            raise MismatchError("a reshape inside it mixes the axes")
    return view


def _origin(value: Value, axis: float, moves: Sequence[Node]) -> int | None:
    """Which axis of the first product's result this one is, whole."""
    line = View.of(np.zeros(value.shape[int(axis)], bool)).broadcast(value.shape, [int(axis)])
    seen = _move(line, moves, back=True)
    return next(
        (a for a, factors in enumerate(seen.layout) if factors == line.layout[int(axis)]), None
    )


def _free(node: Node, side: int) -> list[int]:
    """The axes of a product's operand that are its alone."""
    contracted, batch = (pair[side] for pair in node.params["dimension_numbers"])
    return [a for a in range(len(node.inputs[side].shape)) if a not in (*contracted, *batch)]


def _free_axes(node: Node, side: int) -> range:
    """Where those are in the result."""
    first = len(node.params["dimension_numbers"][1][0]) + side * len(_free(node, 0))
    return range(first, first + len(_free(node, side)))


def _with_features(view: View, axes: Sequence[int], features: Sequence[int]) -> View:
    seen = view.transpose([*axes, *features])
    return seen.reshape((*seen.shape[: len(axes)], math.prod(seen.shape[len(axes) :])))


def _along_scores(node: Node, side: int, views: Mapping[Value, View]) -> View:
    contracted, batch = (pair[side] for pair in node.params["dimension_numbers"])
    view = _with_features(views[node.inputs[side]], [*batch, *_free(node, side)], contracted)
    places = [*range(len(batch)), *_free_axes(node, side), len(node.output.shape)]
    return view.broadcast((*node.output.shape, view.shape[-1]), places)


def _along_weights(node: Node, side: int, views: Mapping[Value, View]) -> View:
    """The values."""
    own, theirs = ([*batch, *summed] for summed, batch in _by_side(node, (1 - side, side)))
    view = _with_features(views[node.inputs[1 - side]], own, _free(node, 1 - side))
    shape = node.inputs[side].shape
    return view.broadcast((*shape, view.shape[-1]), [*theirs, len(shape)])


def _by_side(node: Node, sides: Sequence[int]) -> list[tuple[Sequence[int], Sequence[int]]]:
    contracted, batch = node.params["dimension_numbers"]
    return [(contracted[side], batch[side]) for side in sides]


def _as_result(node: Node, side: int, y: View) -> View:
    """From the weights' axes and the features, to the last product's result."""
    ((_, batch),), features = _by_side(node, [side]), [len(y.shape) - 1]
    order = [*batch, *features, *_free(node, 1)] if side else [*batch, *_free(node, 0), *features]
    return y.transpose(order).reshape(node.output.shape)


class _Axes:
    """The op's axes. A batch axis is cut wherever a view cuts it, as for grouped heads."""

    def __init__(self, query_axis: int, key_axis: int, views: Sequence[View]) -> None:
        self.shape = views[0].shape[:-1]
        cuts = [
            [size] if axis in (query_axis, key_axis) else _common_factors(views, axis)
            for axis, size in enumerate(self.shape)
        ]
        self.fine = [size for each in cuts for size in each]
        self.query_axis, self.key_axis = query_axis, key_axis
        self.places = {axis: sum(map(len, cuts[:axis])) for axis in (query_axis, key_axis)}
        queries = self._cut(views[0])
        order = [a for a in queries.order if a not in (self.places[key_axis], len(self.fine))]
        self.token_axis = order.index(self.places[query_axis])
        self.batch = [axis for axis in order if axis != self.places[query_axis]]

    def _cut(self, view: View) -> View:
        return view.reshape((*self.fine, *view.shape[len(self.shape) :]))

    def _order(self, token: int) -> list[int]:
        at = self.token_axis
        return [*self.batch[:at], self.places[token], *self.batch[at:], len(self.fine)]

    def tokens(self, view: View, token: int, *, is_whole: bool = False) -> Array:
        """Queries, keys or values. The axis of the other tokens only repeats, and is dropped."""
        seen = self._cut(view).transpose(self._order(token))
        if is_whole:
            return seen.array()
        array, full = seen.compact(), (self.token_axis, len(seen.shape) - 1)
        shape = [seen.shape[a] if a in full else n for a, n in enumerate(array.shape)]
        return jnp.broadcast_to(array, shape)

    def matrices(self, view: View) -> Array:
        order = [*self.batch, self.places[self.query_axis], self.places[self.key_axis]]
        return self._cut(view).transpose(order).compact()

    def along_scores(self, y: Array) -> View:
        view = View.of(y).broadcast((*self.fine, y.shape[-1]), self._order(self.query_axis))
        return view.reshape((*self.shape, y.shape[-1]))


def _common_factors(views: Sequence[View], axis: int) -> list[int]:
    ends = {1, views[0].shape[axis]}
    for view in views:
        ends.update(itertools.accumulate((f.size for f in view.layout[axis]), lambda a, b: a * b))
    pairs = list(itertools.pairwise(sorted(ends)))
    return [views[0].shape[axis]] if any(b % a for a, b in pairs) else [b // a for a, b in pairs]


class _Edits:
    """Collects the op's edits. A scale goes into the queries, and after the softmax the output."""

    def __init__(self, axes: _Axes, queries: Array) -> None:
        self.axes, self.queries, self.output_scale = axes, queries, 1.0
        self.edits: list[Edit] = []
        self.operands: list[tuple[Array, ...]] = []
        self.of_scores: int | None = None

    def described(self) -> tuple[tuple[Edit, ...], tuple[Edit, ...]]:
        return tuple(self.edits[: self.of_scores]), tuple(self.edits[self.of_scores :])

    def add(self, step: Step, groups: Sequence[Sequence[View]]) -> None:
        arrays = [tuple(map(self.axes.matrices, group)) for group in groups]
        if step.kind == "softmax":
            self.of_scores = len(self.edits)
        elif step.kind == "add":
            self._append(Edit("add"), arrays[0][0] if step.number == 1 else -arrays[0][0])
        elif step.kind == "mask":
            for condition, operands in zip(step.conditions, arrays, strict=True):
                self._mask(step.number, condition, *operands)
        elif step.operand:
            self._scale_by_array(arrays[0][0], divides=step.kind == "divide")
        elif step.kind == "scale":
            self._scale(step.number)

    def _append(self, edit: Edit, *operands: Array) -> None:
        self.edits.append(edit)
        self.operands.append(operands)

    def _mask(self, fill: float, condition: Condition, first: Array, *others: Array) -> None:
        if not others:
            return self._append(Edit("mask", fill), first == 0 if condition.negated else first != 0)
        second = others[0]
        if first.shape[-1] == 1 == second.shape[-2] and not condition.negated:
            return self._append(Edit("order", fill), first, second)
        if first.shape[-2] == 1 == second.shape[-1] and not condition.negated:
            # Inverting the bits reverses the order of all integers.
            return self._append(Edit("order", fill), ~second, ~first)
        if first.shape[-1] == 1 == second.shape[-2]:
            first, second = ~second, ~first
        if first.shape[-2] == 1 == second.shape[-1]:
            # key < query is key ≤ query − 1, unless the query is the least integer.
            self._append(Edit("mask", fill), second > np.iinfo(np.int32).min)
            return self._append(Edit("order", fill), second - 1, first)
        return self._append(Edit("mask", fill), (first >= second) != condition.negated)

    def _scale(self, factor: float) -> None:
        if self.of_scores is not None:
            self.output_scale *= factor
            return
        self.queries *= factor
        for index, edit in enumerate(self.edits):
            if edit.kind == "add":
                self.operands[index] = (self.operands[index][0] * factor,)
            with np.errstate(over="ignore"):
                self.edits[index] = edit._replace(fill=float(np.float32(edit.fill * factor)))

    def _scale_by_array(self, factor: Array, *, divides: bool) -> None:
        if self.edits or factor.shape[-1] > 1:
            raise MismatchError("its scores are scaled by key, or by an array after a bias or mask")
        factor = jnp.moveaxis(factor, -2, self.axes.token_axis)
        self.queries = self.queries / factor if divides else self.queries * factor
