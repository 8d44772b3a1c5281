"""Replaces the two steps of a norm that pass over the whole volume, however it is written.

One step sums `x` and its squares. The other scales and shifts `x` by small arrays. Each is replaced
by an expression that is equal to it, with all its derivatives. What lies between them works on the
statistics alone, and stays as the function has it: its `ε`, its divisor, a `stop_gradient`, a mean
over devices, an update of running statistics.
"""

import collections
import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.dispatch import choose_backend
from layerkit._graph import numbers, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import Graph, Node, Value
from layerkit.acceleration import layout
from layerkit.acceleration.replacement import DeclinedError, Replacement
from layerkit.acceleration.views import Factor, View
from layerkit.norm import gradient
from layerkit.norm.definition import NormSpec

Array = jax.Array

# The kernels sum the columns of a matrix. With fewer rows than this, XLA's own loops are as fast.
_FEWEST_ROWS = 16


def find_moments(graph: Graph) -> Iterator[Replacement]:
    """The sums of each tensor that has both its entries and its squares summed over some axes."""
    sums = collections.defaultdict(list)
    for node in graph.nodes:
        if (
            node.name == "reduce_sum"
            and node.output.dtype == np.float32
            and all(node.inputs[0].shape)
        ):
            sums[node.inputs[0], frozenset(map(int, node.params["axes"]))].append(node)
    found: dict[tuple[Value, frozenset[int]], _Moments] = {}
    for (squares, axes), nodes in sums.items():
        if (base := _squared(squares)) is None or squares.producer is None:
            continue
        inputs, covers = [base], [squares.producer]
        if centring := base.made_by("sub"):
            x, centre = centring.inputs
            if (
                (x, axes) in sums
                and x.shape == base.shape
                and axes.isdisjoint(varying_axes(centre))
            ):
                inputs, covers = [x, centre], [*covers, centring]
        if (key := (inputs[0], axes)) not in sums:
            continue
        if key not in found:
            found[key] = _Moments(sorted(axes))
            yield from (Replacement(None, n, n, inputs[:1], found[key].sum) for n in sums[key])
        for node in nodes:
            yield Replacement(
                "norm statistics", node, node, inputs, found[key].sum_of_squares, covers
            )


def _squared(value: Value) -> Value | None:
    if node := value.made_by("square", "integer_pow", "pow", "mul"):
        is_square = {
            "square": lambda: True,
            "integer_pow": lambda: node.params["y"] == 2,
            "pow": lambda: numbers.literal(node.inputs[1]) == 2,
            "mul": lambda: node.inputs[0] is node.inputs[1],
        }
        if is_square[node.name]() and node.inputs[0].shape == value.shape:
            return node.inputs[0]
    return None


class _Moments:
    """Gives the sums over `axes` from one call of the kernel."""

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = axes
        self._last: tuple[Array, tuple[View, Array, Array, int]] | None = None

    def sum(self, x: View) -> View:
        view, mean, _, count = self._of(x)
        return layout.without(view, self.axes, count * mean)

    def sum_of_squares(self, x: View, centre: View | None = None) -> View:
        """`Σ (x − centre)² = n·(var + (mean − centre)²)`."""
        view, mean, var, count = self._of(x)
        if centre is not None:
            point = centre.arranged_as(view).compact()
            mean = mean - point[tuple(slice(size) for size in mean.shape)]
        return layout.without(view, self.axes, count * (var + jnp.square(mean)))

    def _of(self, x: View) -> tuple[View, Array, Array, int]:
        if self._last is None or self._last[0] is not x.memory:
            self._last = x.memory, self._compute(x.expanded())
        return self._last[1]

    def _compute(self, view: View) -> tuple[View, Array, Array, int]:
        x, reduced = view.physical(), [f for axis in self.axes for f in view.layout[axis]]
        axes = sorted(map(view.stored.index, reduced))
        rows = _longest_run(x.shape, axes)
        others = tuple(axis for axis in axes if axis not in rows)
        if not rows or math.prod(x.shape[a] for a in rows) < math.prod(x.shape[a] for a in others):
            raise DeclinedError("it sums few entries, or along the channels as a layer norm does")
        mean, var = (jnp.expand_dims(each, rows) for each in gradient.moments(_spec(rows), x, None))
        if others:
            # A group's variance is the mean of its channels', plus that of their means.
            means, mean = mean, mean.mean(others, keepdims=True)
            var = (var + jnp.square(means - mean)).mean(others, keepdims=True)
        return view, mean, var, math.prod(factor.size for factor in reduced)


def _longest_run(shape: Sequence[int], axes: Container[int]) -> tuple[int, ...]:
    """The neighbours among `axes`, short of the last axis, that hold most entries, if enough."""
    groups = itertools.groupby(range(len(shape) - 1), axes.__contains__)
    runs = [tuple(run) for is_among, run in groups if is_among]
    rows = max(runs, key=lambda run: math.prod(shape[axis] for axis in run), default=())
    return rows if math.prod(shape[axis] for axis in rows) >= _FEWEST_ROWS else ()


def _spec(rows: tuple[int, ...]) -> NormSpec:
    return NormSpec(rows, 0.0, choose_backend("accelerate", None, np.float32))


class _Step(NamedTuple):
    """A move, or arithmetic whose operand at `small` is the same for many entries."""

    node: Node
    small: int | None = None


def find_scalings(graph: Graph, ends: Container[Value]) -> Iterator[Replacement]:
    """Each run of scales and shifts by small arrays. None reaches back past one of `ends`."""
    covered: set[Node] = set()
    for last in reversed(graph.nodes):
        steps: list[_Step] = []
        node = None if last in covered or operations.is_layout(last) else last
        while (
            node
            and node.outputs
            and (node is last or node.output not in ends)
            and (step := _step(node))
        ):
            steps.insert(0, step)
            source = node.inputs[1 - step.small if step.small is not None else 0]
            node = source.producer
        kinds = {
            node.name in ("mul", "div")
            for node, small in steps
            if small is not None and varying_axes(node.inputs[small])
        }
        if len(kinds) == 2:
            covers = [step.node for step in steps[:-1]]
            covered.update(covers)
            inputs = [source, *(node.inputs[small] for node, small in steps if small is not None)]
            yield Replacement(
                "norm scaling",
                steps[0].node,
                last,
                inputs,
                functools.partial(_scale, steps),
                covers,
            )


def _step(node: Node) -> _Step | None:
    if operations.is_layout(node):
        return _Step(node)
    if node.name not in ("add", "sub", "mul", "div") or node.output.dtype != np.float32:
        return None
    shape = node.output.shape
    for small in (1,) if node.name == "div" else (1, 0):
        varying = math.prod(shape[axis] for axis in varying_axes(node.inputs[small]))
        if node.inputs[1 - small].shape == shape and 0 < _FEWEST_ROWS * varying <= math.prod(shape):
            return _Step(node, small)
    return None


def _scale(steps: Sequence[_Step], x: View, *operands: View) -> View:
    """`(x − centre)·gain + shift`, as an op whose gradient takes both its sums in one pass."""
    view = x = x.expanded()
    pending, arithmetic = iter(operands), []
    for node, small in steps:
        if small is None:
            view = layout.move(node, view)
        else:
            arithmetic.append(
                (node.name, small, view.stored, next(pending).arranged_as(view).compact())
            )
    # Each reshape may have cut the memory into other factors. These axes refine all of them.
    cuts = sorted({1, x.memory.size, *(f.stride for *_, stored, _ in arithmetic for f in stored)})
    if view.memory is not x.memory or any(b % a for a, b in itertools.pairwise(cuts)):
        raise DeclinedError("a reshape inside it mixes the axes")
    finest = [Factor(b // a, a) for a, b in itertools.pairwise(cuts)][::-1]
    shape = [factor.size for factor in finest]
    constants = [_refined(array, stored, finest) for *_, stored, array in arithmetic]
    rows = _longest_run(
        shape, [a for a in range(len(shape)) if all(c.shape[a] == 1 for c in constants)]
    )
    if not rows:
        raise DeclinedError("its scale differs from row to row, as a layer norm's does")

    kept = [1 if axis in rows else size for axis, size in enumerate(shape)]
    centre, gain, shift = jnp.zeros(kept, np.float32), None, jnp.zeros(kept, np.float32)
    for (name, small, _, _), constant in zip(arithmetic, constants, strict=True):
        if name in ("mul", "div"):
            factor = constant if name == "mul" else 1 / constant
            gain, shift = (factor, shift) if gain is None else (gain * factor, shift * factor)
        elif name == "sub" and small == 0:
            gain, shift = -jnp.ones(kept, np.float32) if gain is None else -gain, constant - shift
        elif gain is None:
            centre = centre + constant if name == "sub" else centre - constant
        else:
            shift = shift - constant if name == "sub" else shift + constant
    assert gain is not None
    centre, gain, shift = (
        jnp.broadcast_to(each, kept).squeeze(rows) for each in (centre, gain, shift)
    )
    unit_variance = jnp.ones(gain.shape, np.float32)
    y = gradient.normalize(
        _spec(rows), x.memory.reshape(shape), centre, unit_variance, gain, shift, None
    )
    return View(y, view.layout)


def _refined(array: Array, stored: Sequence[Factor], finest: Sequence[Factor]) -> Array:
    """Cuts each axis of `array` that varies, one for each of `stored`, into the finer factors."""
    varying = [f for f, size in zip(stored, array.shape, strict=True) if size > 1]
    return array.reshape(
        [n if any(f.stride <= s < f.stride * f.size for f in varying) else 1 for n, s in finest]
    )
