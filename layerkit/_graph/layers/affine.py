"""A run of scales and shifts, as one op whose gradient takes its sums in one pass."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import matching, numbers, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import SEARCH_LIMIT, Graph, Node, Value
from layerkit._graph.matching import MismatchError
from layerkit._graph.operations import ENTRY_BY_ENTRY, VIEWS
from layerkit._graph.rows import FEWEST_ROWS, backend, choose_rows, keep_shape, without
from layerkit._graph.views import Factor, Layout, View
from layerkit.norm import gradient
from layerkit.norm.definition import NormSpec

Array = jax.Array

KIND = "norm scaling"
# A factor of up to this size moves a gain by little, beside the range of float32.
_MODEST = 2**10


class Step(NamedTuple):
    """A transpose or a reshape by `axes`, or arithmetic whose operand at `small` is small."""

    name: str
    axes: tuple[int, ...] = ()
    small: int | None = None

    @property
    def scales(self) -> bool:
        return self.name in ("mul", "div")


def find(graph: Graph, ends: Container[Value]) -> Iterator[Node]:
    """Each run that scales and shifts by more than a number. None reaches back past `ends`."""
    consumers, covered = graph.sole_consumers(), set[Node]()
    for last in reversed(graph.nodes):
        if last in covered or operations.is_layout(last):
            continue
        run: dict[Node, Step] = {}
        node: Node | None = last
        while node and len(run) < SEARCH_LIMIT and (step := _step(node)):
            run = {node: step} | run
            source = node.inputs[int(step.small == 0)]
            is_shared = node is not last and node.output not in consumers
            node = None if source in ends or is_shared else source.producer
            # What something else reads too is computed twice, which only a centring is worth.
            if source not in consumers and not (node and node.name == "sub"):
                break
        for part in _foldable_parts(run):
            if layer := _layer(part):
                covered.update(part)
                yield layer


def _foldable_parts(run: dict[Node, Step]) -> Iterator[dict[Node, Step]]:
    """Cuts a run wherever a fold into `(x − centre)·gain + shift` would cost more than rounding.

    A shift may cancel `x` exactly, and the next step would magnify the rounding of a folded one.
    The product of two scales may overflow. So a part has a shift, a scale and another shift. Only a
    division by a deviation, whose result is rounded and of a known size, may be followed by any
    number of shifts and bounded scales.
    """
    part: dict[Node, Step] = {}
    moves: dict[Node, Step] = {}
    for node, step in run.items():
        if step.small is None:
            moves[node] = step
            continue
        if not _can_follow(part, node, step):
            yield part
            part = {}
        part, moves = part | moves | {node: step}, {}
    yield part


def _can_follow(part: dict[Node, Step], node: Node, step: Step) -> bool:
    scales = [_small(n, s) for n, s in part.items() if s.scales]
    if any(map(_has_root, scales)) and _is_bounded(node, step):
        return True
    shifts = [not each.scales for each in part.values() if each.small is not None]
    if not step.scales:
        return not (shifts and shifts[-1])
    scales.append(_small(node, step))
    return not any(shifts[1:]) and sum(not _keeps_range(each) for each in scales) < 2


def _small(node: Node, step: Step) -> Value:
    assert step.small is not None
    return node.inputs[step.small]


def _is_bounded(node: Node, step: Step) -> bool:
    """Whether finite weights give it a finite factor: it divides by nothing that might be zero."""
    if step.name != "mul":
        return step.name != "div" or _is_guarded(node.inputs[1])
    divisions = [
        each
        for value in _history(_small(node, step))
        if (each := value.producer) and (each.name == "div" or (matching.exponent(each) or 0) < 0)
    ]
    return all(_is_guarded(each.inputs[each.name == "div"]) for each in divisions)


def _is_guarded(divisor: Value) -> bool:
    """Whether it is a number other than zero, or has an `ε` added, perhaps under a root."""
    divisor, _ = matching.preceding(divisor, lambda n: n.name in VIEWS or matching.is_root(n))
    if node := divisor.made_by("add", "max"):
        return any((matching.number(term) or 0) > 0 for term in node.inputs)
    return bool(numbers.literal(divisor))


def _has_root(factor: Value) -> bool:
    """Whether it is made from a square root, as a norm's gain is from a variance."""
    return any(value.producer and matching.is_root(value.producer) for value in _history(factor))


def _keeps_range(factor: Value) -> bool:
    """Whether it is a modest number, or made from a statistic, by which a norm scales to size."""
    is_statistic = _has_root(factor) or any(v.made_by("reduce_sum") for v in _history(factor))
    return is_statistic or 1 / _MODEST <= abs(numbers.literal(factor) or 0) <= _MODEST


def _history(factor: Value) -> list[Value]:
    """The values that lead to it by entrywise equations and views, as far back as a root."""
    return matching.history(
        factor, lambda node: node.name in ENTRY_BY_ENTRY and not matching.is_root(node)
    )


def _layer(run: dict[Node, Step]) -> Node | None:
    operands = {node: node.inputs[s.small] for node, s in run.items() if s.small is not None}
    if len({run[node].scales for node, v in operands.items() if varying_axes(v)}) < 2:
        return None
    nodes, steps = list(run), tuple(run.values())
    # As with any norm, an `ε` of zero says that the gain may be infinite.
    epsilon = float(all(map(_is_bounded, nodes, steps)))
    scale = functools.partial(_scale, NormSpec((), epsilon, backend()), steps)
    inputs = [nodes[0].inputs[int(steps[0].small == 0)], *operands.values()]
    return nodes[0].as_layer(KIND, scale, inputs, nodes[-1].outputs)


def _step(node: Node) -> Step | None:
    if node.name == "transpose":
        return Step("transpose", tuple(node.params["permutation"]))
    if operations.is_reshape(node):
        return Step("reshape", node.output.shape)
    if node.name not in ("add", "sub", "mul", "div") or node.output.dtype != np.float32:
        return None
    shape = node.output.shape
    for small in (1,) if node.name == "div" else (1, 0):
        varying = math.prod(shape[axis] for axis in varying_axes(node.inputs[small]))
        if node.inputs[1 - small].shape == shape and 0 < FEWEST_ROWS * varying <= math.prod(shape):
            return Step(node.name, small=small)
    return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Scaling:
    """A run as a norm over the `rows` of its input's memory, in `shape`. It is seen by `layout`."""

    statistics: tuple[Array, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    rows: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})


def _scale(spec: NormSpec, steps: Sequence[Step], x: View, *operands: View) -> list[View]:
    x = x.expanded()
    norm = _as_norm(steps, spec.epsilon, x.memory.shape, x.layout, *operands)
    data = x.memory.reshape(norm.shape)
    y = gradient.normalize(dataclasses.replace(spec, axes=norm.rows), data, *norm.statistics, None)
    return [View(y, norm.layout)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _as_norm(
    steps: Sequence[Step], epsilon: float, memory: tuple[int, ...], seen: Layout, *operands: View
) -> _Scaling:
    # The volume itself is no argument, or the op that made it could not be fused with this norm.
    view = x = View(jnp.zeros(memory, np.float32), seen)
    pending, arranged = iter(operands), []
    for step in steps:
        if step.small is None:
            view = (
                view.transpose(step.axes) if step.name == "transpose" else view.reshape(step.axes)
            )
        else:
            arranged.append((view.stored, next(pending).arranged_as(view).compact()))
    # Each reshape may have cut the memory into other factors. These axes refine all of them.
    cuts = sorted({1, x.memory.size, *(f.stride for stored, _ in arranged for f in stored)})
    if view.memory is not x.memory or any(b % a for a, b in itertools.pairwise(cuts)):
        raise MismatchError("a reshape inside it mixes the axes")
    finest = [Factor(b // a, a) for a, b in itertools.pairwise(cuts)][::-1]
    shape = [factor.size for factor in finest]
    constants = [_refined(array, stored, finest) for stored, array in arranged]
    alike = [axis for axis in range(len(shape)) if all(c.shape[axis] == 1 for c in constants)]
    if not (rows := choose_rows(shape, alike)):
        raise MismatchError("it has few rows, or a scale for each as a layer norm has")

    kept, arithmetic = (
        without(shape, rows, keepdims=True),
        [s for s in steps if s.small is not None],
    )
    own_shape, rows = keep_shape(x.memory.shape, shape, rows)
    centre, gain, shift = (
        jnp.broadcast_to(each, kept).reshape(without(own_shape, rows))
        for each in _around_centre(arithmetic, constants)
    )
    variance = jnp.full(gain.shape, 1 - epsilon, np.float32)
    return _Scaling((centre, variance, gain, shift), own_shape, rows, view.layout)


def combine(steps: Iterable[tuple[Step, Any]]) -> tuple[Any, Any]:
    """The scale and the shift that steps with these small operands amount to.

    Each is None if there is none. A shift of zero would be turned into NaN by an infinite factor.
    """
    scale = shift = None
    for step, constant in steps:
        if step.scales or step.name == "neg" or (step.name == "sub" and step.small == 0):
            factor = constant if step.name == "mul" else 1 / constant if step.scales else -1
            scale = factor if scale is None else scale * factor
            shift = None if shift is None else shift * factor
        if step.name in ("add", "sub"):
            term = -constant if step.name == "sub" and step.small == 1 else constant
            shift = term if shift is None else shift + term
    return scale, shift


def _around_centre(steps: Sequence[Step], constants: Sequence[Array]) -> list[Array]:
    """The steps as `(x − centre)·gain + shift`, which is exact for an `x` near its centre."""
    pairs, centre = list[Any](zip(steps, constants, strict=True)), None
    if not steps[0].scales:
        centre = constants[0] if steps[0].name == "sub" else -constants[0]
        pairs[:1] = [(Step("neg"), None)] * (steps[0] == Step("sub", small=0))
    parts = zip((centre, *combine(pairs)), (0, 1, 0), strict=True)
    return [jnp.asarray(absent if each is None else each, np.float32) for each, absent in parts]


def _refined(array: Array, stored: Sequence[Factor], finest: Sequence[Factor]) -> Array:
    """Cuts each axis of `array` that varies, one for each of `stored`, into the finer factors."""
    varying = [f for f, size in zip(stored, array.shape, strict=True) if size > 1]
    return array.reshape(
        [n if any(f.stride <= s < f.stride * f.size for f in varying) else 1 for n, s in finest]
    )
