"""Replaces the sum of a tensor, and that of its squares, by one call of the kernel for moments."""

import collections
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.dispatch import Backend
from layerkit._graph import numbers, operations, patterns
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import Graph, Node, Value
from layerkit.acceleration import layout
from layerkit.acceleration.norms.rows import backend, choose_rows, keep_shape, without
from layerkit.acceleration.replacement import DeclinedError, Replacement
from layerkit.acceleration.views import Layout, View
from layerkit.norm import gradient
from layerkit.norm.definition import NormSpec

Array = jax.Array

# What a norm does to its statistics, and in how many steps at most.
_ON_STATISTICS = {*operations.ELEMENTWISE, *operations.MOVES, "reduce_sum"}
_MOST_STEPS = 24


def find(graph: Graph) -> Iterator[Replacement]:
    """The sums of each tensor that has its mean and its deviation taken over some axes.

    The kernel finds a sum by way of the mean, and so rounds it. A sum that is used for anything but
    a mean, such as a count, may have to be exact. It stays as it is, even beside a norm's.
    """
    sums, readers = collections.defaultdict(list), graph.readers()
    outputs = set(graph.outputs)

    def is_mean(total: Node) -> bool:
        count = math.prod(total.inputs[0].shape[axis] for axis in total.params["axes"])
        return _is_only_averaged(total.output, count, readers, outputs)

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
        means = list(filter(is_mean, sums.get(key := (inputs[0], axes), ())))
        later = (each for node in nodes for each in _followers(node, readers))
        if not means or not any(each.name in ("sqrt", "rsqrt", "pow") for each in later):
            continue
        # Squares around a mean hold its rounding already.
        centres = {value.producer for value in inputs[1:]}
        is_rounded = any(centres.intersection(_followers(mean, readers)) for mean in means)
        nodes = [node for node in nodes if is_rounded or is_mean(node)]
        if nodes and key not in found:
            found[key] = _Moments(tuple(sorted(axes)))
            yield from (Replacement(None, n, n, inputs[:1], found[key].sum) for n in means)
        for node in nodes:
            yield Replacement(
                "norm statistics", node, node, inputs, found[key].sum_of_squares, covers
            )


def _followers(total: Node, readers: Mapping[Value, Sequence[Node]]) -> Iterator[Node]:
    """The equations that go on to work with a statistic, the nearest first."""
    values = set(total.outputs)
    for _ in range(_MOST_STEPS):
        nodes = {node for value in values for node in readers.get(value, ())}
        yield from nodes
        passed = (n for n in nodes if n.name in _ON_STATISTICS or n.name.startswith("psum"))
        values = {output for node in passed for output in node.outputs}


def _is_only_averaged(
    total: Value, count: int, readers: Mapping[Value, Sequence[Node]], outputs: Container[Value]
) -> bool:
    """Whether every use of a sum divides it by about its `count`, as a mean or a variance does."""
    pending = [total]
    for value in pending:
        if value in outputs:
            return False
        for node in readers.get(value, ()):
            is_move = node.name in patterns.VIEWS or node.name.startswith("psum")
            if is_move and node.output.has_type(jnp.floating):
                pending += node.outputs
                continue
            other = node.inputs[-1 if node.inputs[0] is value else 0]
            number = numbers.literal(patterns.viewed(other)) or math.nan
            is_quotient = node.name == "div" and node.inputs[0] is value and number >= count / 2
            if not (is_quotient or (node.name == "mul" and 0 < number <= 2 / count)):
                return False
    return True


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
    """Gives both sums over `axes`, and calls the kernel for the first that is asked for."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes
        self._last: tuple[Array, tuple[View, Layout, Array, Array]] | None = None

    def sum(self, x: View) -> View:
        return self._of(x)[0]

    def sum_of_squares(self, x: View, centre: View | None = None) -> View:
        return _sum_of_squares(self.axes, *self._of(x)[1:], centre)

    def _of(self, x: View) -> tuple[View, Layout, Array, Array]:
        if self._last is None or self._last[0] is not x.memory:
            view = x.expanded()
            total, mean, var = _moments(backend(), self.axes, view)
            self._last = x.memory, (total, view.layout, mean, var)
        return self._last[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moments(backend: Backend, axes: tuple[int, ...], view: View) -> tuple[View, Array, Array]:
    """The sum. Also the mean and the variance, with an axis for each factor of the memory."""
    shape = [factor.size for factor in view.stored]
    summed = sorted(view.stored.index(factor) for axis in axes for factor in view.layout[axis])
    rows = choose_rows(shape, summed)
    others = tuple(axis for axis in summed if axis not in rows)
    if not rows or math.prod(shape[a] for a in rows) < math.prod(shape[a] for a in others):
        raise DeclinedError("it sums few entries, or along the channels as a layer norm does")
    own_shape, own_rows = keep_shape(view.memory.shape, shape, rows)
    spec = NormSpec(own_rows, 0.0, backend)
    moments = gradient.moments(spec, view.memory.reshape(own_shape), None)
    mean, var = (each.reshape(without(shape, rows, keepdims=True)) for each in moments)
    if others:
        # A group's variance is the mean of its channels', plus that of their means.
        means, mean = mean, mean.mean(others, keepdims=True)
        var = (var + jnp.square(means - mean)).mean(others, keepdims=True)
    return _total(view.layout, axes, mean), mean, var


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sum_of_squares(
    axes: tuple[int, ...], seen: Layout, mean: Array, var: Array, centre: View | None
) -> View:
    """`Σ (x − centre)² = n·(var + (mean − centre)²)`."""
    if centre is not None:
        point = centre.arranged_as(View(mean, seen)).compact()
        mean -= point[tuple(slice(size) for size in mean.shape)]
    return _total(seen, axes, var + jnp.square(mean))


def _total(seen: Layout, axes: tuple[int, ...], mean: Array) -> View:
    count = math.prod(factor.size for axis in axes for factor in seen[axis])
    return layout.without(seen, axes, float(count) * mean)
