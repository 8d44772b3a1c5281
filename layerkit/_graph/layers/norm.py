"""The statistics of a norm: the sum of a tensor and that of its squares, in one call of a kernel.

They and `affine` are the two steps of a norm that pass over the whole volume. What lies between
them stays as the function has it: its `ε`, its divisor, a `stop_gradient`, a mean over devices, an
update of running statistics. The work is jitted, so that JAX traces and differentiates it once for
all norms of one shape.
"""

import collections
import functools
import math
from collections.abc import Container, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.dispatch import Backend
from layerkit._graph import matching, numbers, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import SEARCH_LIMIT, Graph, Node, Value
from layerkit._graph.matching import Consumers, MismatchError, Readers
from layerkit._graph.operations import ELEMENTWISE, MOVES, SUMS_OVER_DEVICES, VIEWS
from layerkit._graph.rows import backend, choose_rows, keep_shape, without
from layerkit._graph.views import View
from layerkit.norm import gradient
from layerkit.norm.definition import NormSpec

_ON_STATISTICS = {*ELEMENTWISE, *MOVES, *SUMS_OVER_DEVICES, "reduce_sum"}


def find(graph: Graph) -> Iterator[Node]:
    """The sums of each tensor that has its mean and its deviation taken over some axes.

    The kernel finds a sum by way of the mean, and so rounds it. A sum that is used for anything but
    a mean, such as a count, may have to be exact. It stays as it is, even beside a norm's.
    """
    sums, readers, outputs = collections.defaultdict(list), graph.readers(), set(graph.outputs)
    followers = functools.partial(matching.followers, readers=readers, through=_ON_STATISTICS)
    is_mean = functools.partial(_is_only_averaged, readers=readers, outputs=outputs)
    for node in graph.nodes:
        if node.name == "reduce_sum" and node.output.dtype == np.float32:
            sums[node.inputs[0], tuple(sorted(map(int, node.params["axes"])))].append(node)
    moments: dict[tuple[Value, tuple[int, ...]], list[Value]] = {}
    for (squares, axes), nodes in sums.items():
        if (x := _squared(squares)) is None or not all(x.shape):
            continue
        centre = []
        if (shift := x.made_by("sub")) and (shift.inputs[0], axes) in sums:
            data, constant = shift.inputs
            if data.shape == x.shape and varying_axes(constant).isdisjoint(axes):
                x, centre = data, [constant]
        means = list(filter(is_mean, sums.get((x, axes), ())))
        later = (each for node in nodes for each in followers(node))
        if not means or not any(each.name in ("sqrt", "rsqrt", "pow") for each in later):
            continue
        # Squares around a mean hold its rounding already.
        is_rounded = any(c.producer in followers(mean) for c in centre for mean in means)
        for node in nodes if is_rounded else filter(is_mean, nodes):
            if (x, axes) not in moments:
                moments[x, axes] = [Value(node.output.aval), Value(node.output.aval)]
                results = [*moments[x, axes], *(mean.output for mean in means)]
                run = functools.partial(_statistics, axes, len(means))
                yield node.as_layer("norm statistics", run, [x], results)
            run = functools.partial(_sum_of_squares, x.shape, axes)
            yield node.as_layer("sum of squares", run, moments[x, axes] + centre, is_listed=False)


def _squared(value: Value) -> Value | None:
    node = value.made_by(*matching.POWERS, "mul")
    if node is None or node.inputs[0].shape != value.shape:
        return None
    is_square = len(set(node.inputs)) == 1 if node.name == "mul" else matching.is_square(node)
    return node.inputs[0] if is_square else None


def _is_only_averaged(total: Node, readers: Readers, outputs: Container[Value]) -> bool:
    """Whether every use of a sum divides it by about its count, as a mean or a variance does."""
    count = math.prod(total.inputs[0].shape[axis] for axis in total.params["axes"])
    pending = [total.output]
    for value in pending:
        if value in outputs:
            return False
        for node in readers.get(value, ()):
            if node.name in VIEWS | SUMS_OVER_DEVICES and node.output.has_type(jnp.floating):
                pending += node.outputs
                continue
            number = matching.number(node.inputs[-1 if node.inputs[0] is value else 0]) or math.nan
            is_quotient = node.name == "div" and node.inputs[0] is value and number >= count / 2
            if not (is_quotient or (node.name == "mul" and 0 < number <= 2 / count)):
                return False
    return True


def _statistics(axes: tuple[int, ...], sums: int, x: View) -> list[View]:
    """The mean, the variance, and the sum for each equation that takes it."""
    mean, var, total = _moments(backend(), axes, x.expanded())
    return [mean, var, *[total] * sums]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moments(backend: Backend, axes: tuple[int, ...], view: View) -> list[View]:
    shape = [factor.size for factor in view.stored]
    summed = sorted(view.stored.index(factor) for axis in axes for factor in view.layout[axis])
    rows = choose_rows(shape, summed)
    others = tuple(axis for axis in summed if axis not in rows)
    if not rows or math.prod(shape[a] for a in rows) < math.prod(shape[a] for a in others):
        raise MismatchError("it sums few entries, or along the channels as a layer norm does")
    own_shape, own_rows = keep_shape(view.memory.shape, shape, rows)
    spec = NormSpec(own_rows, 0.0, backend)
    moments = gradient.moments(spec, view.memory.reshape(own_shape), None)
    mean, var = (each.reshape(without(shape, rows, keepdims=True)) for each in moments)
    if others:
        # A group's variance is the mean of its channels', plus that of their means.
        means, mean = mean, mean.mean(others, keepdims=True)
        var = (var + jnp.square(means - mean)).mean(others, keepdims=True)
    total = float(math.prod(shape[axis] for axis in summed)) * mean
    return [view.reduced(axes, each) for each in (mean, var, total)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sum_of_squares(
    shape: tuple[int, ...], axes: tuple[int, ...], mean: View, var: View, centre: View | None = None
) -> list[View]:
    """`Σ (x − centre)² = n·(var + (mean − centre)²)`."""
    offset = mean.memory
    if centre is not None:
        first = tuple(0 if axis in axes else slice(None) for axis in range(len(shape)))
        point = View.of(centre.broadcast(shape).compact()[first])
        offset -= point.arranged_as(mean).array().reshape(offset.shape)
    count = float(math.prod(shape[axis] for axis in axes))
    return [View(count * (var.memory + jnp.square(offset)), mean.layout)]


def mean_from(total: Node, consumers: Consumers) -> list[Node] | None:
    """The equations from a sum to its division by a constant, if that is all it is used for."""
    moves, node = matching.following(total.output, consumers, operations.is_reshape)
    is_mean = node and node.name == "div" and matching.is_scaling(node)
    return [total, *moves, node] if node and is_mean else None


def centring(node: Node) -> tuple[Value, list[Node]] | None:
    """Matches `x − mean(x)`, and returns `x` with the equations that lead from it to `node`."""
    if node.name != "sub" or len(node.dependents) != 2:
        return None
    minuend, mean = (_linear_history(value) for value in node.inputs)
    for value, steps in mean.items():
        if value in minuend and any(step.name == "reduce_sum" for step in steps):
            return value, [*minuend[value], *steps, node]
    return None


def _linear_history(value: Value) -> dict[Value, list[Node]]:
    """The values that `value` is a mean or a view of, each with the equations between."""
    history: dict[Value, list[Node]] = {value: []}
    while (node := value.producer) and len(history) < SEARCH_LIMIT:
        linear = node.name in VIEWS or node.name == "reduce_sum" or matching.is_scaling(node)
        if not linear or len(sources := operations.signals(node)) != 1:
            break
        history[sources[0]] = [node, *history[value]]
        value = sources[0]
    return history


def hypotenuse(node: Node) -> list[Value] | None:
    """Matches `max(a, b)·√(1 + (min / max)²)`, which `jnp.hypot` is, and returns `a` and `b`."""
    larger = node.inputs[0].made_by("max") if node.name == "mul" else None
    if not (larger and len(set(larger.dependents)) == 2):
        return None
    sides = np.array([[3.0, 12.0], [4.0, 5.0]])
    length = numbers.entrywise(node.output, dict(zip(larger.inputs, sides, strict=True)))
    return larger.inputs if length is not None and np.allclose(length, [5, 13]) else None
