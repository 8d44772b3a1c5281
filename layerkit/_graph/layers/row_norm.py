"""Layer norm and RMS norm, recognised by their values, and so however they are written.

Only equations that treat all rows alike may take part, so a few rows in NumPy stand for all. They
are smooth and hide no gradient, so what has a norm's values has its derivatives too.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from layerkit._graph import matching, numbers, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import SEARCH_LIMIT, Graph, Node, Value
from layerkit._graph.matching import MismatchError
from layerkit._graph.rows import FEWEST_ROWS, backend
from layerkit._graph.views import View
from layerkit.norm.rows import RowNormSpec, row_norm

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "sqrt", "rsqrt"}
# `jnp.var` chooses by a number, which is the only condition that can get here.
# Flax keeps a variance from falling below zero.
_GUARDS = {"select_n", "max"}
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_COPIES = {"convert_element_type", "copy"}
_STEPS = {*_ARITHMETIC, *_GUARDS, *_MOVES, *_COPIES, "reduce_sum"}
_FEWEST_COLUMNS = 8


class _Rows(NamedTuple):
    """A value's entries for the probing rows, and which of the input's axes each of its own is."""

    entries: np.ndarray
    axes: tuple[int | None, ...]


def find(graph: Graph) -> Iterator[Node]:
    readers, places = graph.readers(), {node: i for i, node in enumerate(graph.nodes)}
    for root in filter(matching.is_root, graph.nodes):
        if found := _input_of(root):
            x, axis = found
            first = x.producer and places.get(x.producer, -1) + 1
            later = graph.nodes[first or min(map(places.__getitem__, readers[x])) :]
            yield from _Probe(x, axis, root).layers(later)


def _input_of(root: Node) -> tuple[Value, int] | None:
    """What the nearest sum of squares behind a root is taken of, and along which axis."""
    behind = matching.history(root.inputs[0], lambda n: n.name in _STEPS - {"reduce_sum"})
    for total in filter(None, (value.made_by("reduce_sum") for value in behind)):
        square = total.inputs[0].producer
        if not (square and matching.is_square(square) and len(total.params["axes"]) == 1):
            continue
        x, axis = _uncopied(square.inputs[0]), int(total.params["axes"][0])
        if (shift := x.made_by("sub")) and axis not in varying_axes(shift.inputs[1]):
            x = _uncopied(shift.inputs[0])
        rows = math.prod(x.shape) // max(x.shape[axis], 1) if x.shape == square.output.shape else 0
        if x.aval.dtype == np.float32 and rows >= FEWEST_ROWS and x.shape[axis] >= _FEWEST_COLUMNS:
            return x, axis
    return None


def _uncopied(value: Value) -> Value:
    def is_copy(node: Node) -> bool:
        return node.name in _COPIES and node.inputs[0].dtype == node.output.dtype

    return matching.preceding(value, is_copy)[0]


class _Probe:
    """Follows some rows from `x` through the equations after it."""

    def __init__(self, x: Value, axis: int, root: Node) -> None:
        self.x, self.axis, self.root = x, axis, root
        self.random = np.random.default_rng(0)
        # The first row is flat, and so shows ε. The others range widely, in size and in sign.
        sizes = np.array([0, 1e-20, -1e-6, 1e-3, -1, 1, -1e3, 1e18])[:, None]
        self.data = sizes * (1 + self.random.normal(size=(len(sizes), x.shape[axis])))
        self.axes = tuple(a if n > 1 else None for a, n in enumerate(x.shape))
        self.known = {x: _Rows(self.data, self.axes)}
        # Those of them that a weight has entered.
        self.weighted: set[Value] = set()
        # The entries that stand for each operand with a value for each column, and where it lies.
        self.weights: dict[Value, tuple[np.ndarray, tuple[int | None, ...]]] = {}

    def layers(self, later: Sequence[Node]) -> Iterator[Node]:
        """The longest run of equations that is a norm."""
        best, idle = None, 0
        for node in later:
            idle += 1
            if idle > 4 * SEARCH_LIMIT and self.root.output in self.known:
                break
            if any(value in self.known for value in node.inputs) and (rows := self._step(node)):
                self.known[node.output], idle = rows, 0
                if any(value in self.weights or value in self.weighted for value in node.inputs):
                    self.weighted.add(node.output)
                if rows.axes == self.axes and node.output.aval == self.x.aval:
                    best = self._as_layer(node, rows.entries) or best
        yield from filter(None, [best])

    def _step(self, node: Node) -> _Rows | None:
        if node.name not in _STEPS or node.output.dtype != np.float32:
            return None
        if node.name in _ARITHMETIC | _GUARDS:
            return self._entrywise(node)
        entries, axes = self.known[node.inputs[0]]
        old, new, params = node.inputs[0].shape, node.output.shape, node.params
        if node.name == "reduce_sum":
            summed = [axes[a] for a in params["axes"]]
            if summed != [self.axis]:
                return None
            return _Rows(entries.sum(1, keepdims=True), tuple(a for a in axes if a != self.axis))
        if node.name == "transpose":
            return _Rows(entries, tuple(axes[a] for a in params["permutation"]))
        if node.name == "broadcast_in_dim":
            placed = dict(zip(map(int, params["broadcast_dimensions"]), axes, strict=True))
            return _Rows(entries, tuple(map(placed.get, range(len(new)))))
        if node.name in _COPIES:
            return _Rows(entries, axes)
        if not operations.is_reshape(node) or [n for n in old if n > 1] != [
            n for n in new if n > 1
        ]:
            return None
        each = (axis for axis, n in zip(axes, old, strict=True) if n > 1)
        return _Rows(entries, tuple(next(each) if n > 1 else None for n in new))

    def _entrywise(self, node: Node) -> _Rows | None:
        own = [self.known[value] for value in node.inputs if value in self.known]
        named = [set(each) - {None} for each in zip(*(rows.axes for rows in own), strict=True)]
        axes = tuple(next(iter(each), None) for each in named)
        kept = [axis for axis in axes if axis is not None]
        if any(len(each) > 1 for each in named) or len(set(kept)) < len(kept):
            return None
        operands = []
        for value in node.inputs:
            if value in self.known:
                operands.append(self.known[value].entries)
            elif (number := numbers.literal(value)) is not None:
                operands.append(np.array(number))
            elif node.name in ("add", "sub", "mul") and (placed := self._weight(value, axes)):
                axes = placed
                operands.append(self.weights[value][0])
            else:
                return None
        if node.name == "max" and not self._is_guard(*sorted(operands, key=np.ndim)):
            return None
        exponent = [node.params["y"]] if node.name == "integer_pow" else []
        with np.errstate(all="ignore"):
            entries = numbers.ELEMENTWISE[node.name](*operands, *exponent)
        return _Rows(entries, axes) if entries.ndim == 2 else None

    def _is_guard(self, floor: np.ndarray, entries: np.ndarray) -> bool:
        """Whether it is the maximum of zero and a variance, and so changes nothing."""
        variances = self.data.var(1, keepdims=True), np.square(self.data).mean(1, keepdims=True)
        is_variance = any(np.allclose(entries, each, 1e-6, 0) for each in variances)
        return is_variance and floor.shape == () and floor == 0

    def _weight(self, value: Value, axes: tuple[int | None, ...]) -> tuple[int | None, ...] | None:
        """Notes an operand that varies along the columns at most. Returns the result's axes."""
        for place in varying_axes(value):
            is_free = axes[place] is None and self.axis not in axes
            if value.shape[place] != self.x.shape[self.axis]:
                return None
            if not (axes[place] == self.axis or is_free):
                return None
            axes = (*axes[:place], self.axis, *axes[place + 1 :])
        entries = self.random.normal(size=self.data.shape[1] if varying_axes(value) else 1)
        return axes if self.weights.setdefault(value, (entries, axes))[1] == axes else None

    def _as_layer(self, node: Node, y: np.ndarray) -> Node | None:
        under_root = self.known.get(self.root.inputs[0])
        if under_root is None or self.root.inputs[0] in self.weighted:
            return None
        epsilon = float(under_root.entries[0, 0])
        if not 0 < epsilon < np.inf:
            return None
        weights = [None, *self.weights]
        choices = itertools.product((True, False), weights, weights)
        for centres, scale, bias in choices if len(self.weights) <= 4 else ():
            x = self.data - centres * self.data.mean(1, keepdims=True)
            expected = x / np.sqrt(np.square(x).mean(1, keepdims=True) + epsilon)
            expected = expected * self.weights[scale][0] if scale else expected
            if np.allclose(y, expected + self.weights[bias][0] if bias else expected, 2e-7, 2e-7):
                spec = RowNormSpec(epsilon, centres, backend())
                run = functools.partial(_run, spec, self.axis, bool(scale))
                kind = "layer norm" if centres else "RMS norm"
                inputs = filter(None, (self.x, scale, bias))
                return self.root.as_layer(kind, run, list(inputs), node.outputs)
        return None


def _run(spec: RowNormSpec, axis: int, has_scale: bool, x: View, *weights: View) -> list[View]:
    x, columns = x.expanded(), x.shape[axis]
    if x.layout[axis] != ((columns, 1),):
        raise MismatchError("its axis is not the last in memory")
    given = [jnp.broadcast_to(each.compact().ravel(), columns) for each in weights]
    scale = given.pop(0) if has_scale else jnp.ones(columns, np.float32)
    bias = given.pop() if given else jnp.zeros(columns, np.float32)
    # XLA computes a volume again for each shape that it is read in.
    keeps_shape = x.memory.ndim > 1 and x.memory.shape[-1] == columns
    data = x.memory if keeps_shape else x.physical()
    return [View(row_norm(spec, data, scale, bias), x.layout)]
