"""Cuts a `scan` into what comes before its cell, the cell, and what comes after it.

The cell runs on the kernels. The other two are whatever else the body does, such as dropout, a
count or another layer. They keep their own equations, and so their library's meaning.
"""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerkit._core.dispatch import Backend
from layerkit._graph import operations
from layerkit._graph.graph import Graph, Node, Value, scan_parts
from layerkit._graph.layers.recurrence import cells, operands
from layerkit._graph.layers.recurrence.entries import Entries
from layerkit._graph.layers.recurrence.formulas import Formula, Reader
from layerkit._graph.matching import MismatchError
from layerkit.recurrent import gradient
from layerkit.recurrent.cells import LSTMState
from layerkit.recurrent.schedule import Schedule

Array = jax.Array
Arrays = dict[Value, Array]
Evaluate = Callable[[Graph, Sequence[Array]], Sequence[Array]]

# Under `vmap` these compute what they do in a loop. Random numbers, for one, may not.
_MAPPABLE = {*operations.ELEMENTWISE, *operations.MOVES, *operations.REDUCTIONS}
_MAPPABLE |= {"dot_general", "custom_jvp_call", "iota"}


class _Shown(NamedTuple):
    """A part of the state, before or after each step, with its units along `axis`."""

    part: int
    is_old: bool
    axis: int


class Loop:
    """A scan whose carries `state` are those of a cell. It raises `MismatchError` if they are not.

    Args:
      stateful: the values of the body that depend on that state.
      results: those that are to be stacked over the steps.

    Attributes:
      inputs: the scan's operands, and then any that the cell reads from before those.
    """

    def __init__(
        self,
        scan: Node,
        state: Sequence[Value],
        stateful: set[Value],
        results: Sequence[Value],
        *,
        is_exact: bool,
    ) -> None:
        self._scan, (self._body,) = scan, scan.bodies
        _, carries, sequences = scan_parts(scan, self._body.inputs)
        updates = dict(zip(carries, self._body.outputs, strict=False))
        self._varying = {*carries, *sequences}
        for node in self._body.nodes:
            self._varying.update(() if self._varying.isdisjoint(node.inputs) else node.outputs)
        self._reader = Reader(stateful, self._varying, is_exact)
        self.match, self._axis = self._find_cell({each: updates[each] for each in state})

        # `explain`, which is not exact, needs the earlier product itself anyway.
        outer = dict(zip(sequences, scan_parts(scan, scan.inputs)[2], strict=True))
        self.match = (is_exact and cells.with_earlier_product(self.match, outer)) or self.match
        needed = dict.fromkeys(each.readable().value for each in operands.needed(self.match))
        own = set(self._body.values())
        given = [value for value in needed if value in own]
        self.inputs = scan.inputs + [value for value in needed if value not in own]
        before = _ancestors(given, updates)
        self._inside = _ancestors([updates[each] for each in state], {}) & stateful
        self._shown: dict[Value, _Shown] = {}
        later = {c: updates[c] for c in carries if c not in before and c not in state}
        after = _ancestors([*later.values(), *results], {}, before | self._inside)
        self._after = _Stage(
            [self._reading_state(node) for node in self._nodes(after)],
            {carry: self._operand(update) for carry, update in later.items()},
            list(map(self._operand, results)),
        )
        read = dict.fromkeys([*given, *self._after.reads()])
        made = (before & self._varying).difference(sequences)
        self._before = _Stage(
            self._nodes(before),
            {carry: updates[carry] for carry in carries if carry in before},
            [value for value in read if value in made],
        )

    def _nodes(self, values: set[Value]) -> list[Node]:
        made = values & self._varying
        return [node for node in self._body.nodes if not made.isdisjoint(node.outputs)]

    def _find_cell(self, updates: Mapping[Value, Value]) -> tuple[cells.Match, int]:
        shapes, failures = {each.shape for each in updates}, []
        for axis, size in reversed(list(enumerate(min(shapes)))):
            if size > 1 and len(shapes) == 1:
                pairs = [
                    (Entries.whole(a, axis), Entries.whole(b, axis)) for a, b in updates.items()
                ]
                try:
                    return cells.match(self._reader, pairs), axis
                except MismatchError as failure:
                    failures.append(failure)
        raise next(iter(failures), MismatchError("its state is not one or two vectors of one size"))

    def _reading_state(self, node: Node) -> Node:
        inputs = [self._operand(value, node, index) for index, value in enumerate(node.inputs)]
        return dataclasses.replace(node, inputs=inputs)

    def _operand(self, value: Value, reader: Node | None = None, index: int = 0) -> Value:
        """What stands for a value after the cell. Of the cell's own, only the state is kept."""
        if value not in self._inside:
            return value
        for axis in range(len(value.shape)):
            entries = Entries.whole(value, axis)
            for number, part in enumerate(self.match.parts):
                if entries.shape == part.old.shape and (
                    (is_old := self._holds(entries, Formula.of(part.old)))
                    or self._holds(entries, part.new)
                    or (self._holds(entries, part.unmasked) and self._masks(reader, index, entries))
                ):
                    self._shown[fresh := Value(value.aval)] = _Shown(number, is_old, axis)
                    return fresh
        raise MismatchError(
            "more than its state is read from the cell, as in a gradient. If this is one, "
            "differentiate the accelerated model"
        )

    def _holds(self, entries: Entries, formula: Formula) -> bool:
        try:
            return self._reader.formula(entries) == formula
        except MismatchError:
            return False

    def _masks(self, node: Node | None, index: int, entries: Entries) -> bool:
        """Whether a node takes its operand only at the steps that are not masked."""
        if node is None or node.name != "select_n" or index not in (1, 2):
            return False
        return self.match.parts[0].valid == (self._reader.flags(node, entries), index == 2)

    def run(
        self, arrays: Sequence[Array], evaluate: Evaluate, backend: Backend, precision: Any = None
    ) -> tuple[list[Array], list[Array]]:
        """From `inputs` to the scan's last carries, and the stacked results."""
        pairs = list(zip(self._body.inputs, arrays, strict=False))
        earlier = dict(list(zip(self.inputs, arrays, strict=True))[len(pairs) :])
        fixed, carried, stacked = map(dict, scan_parts(self._scan, pairs))
        nodes = [node for node in self._body.nodes if self._varying.isdisjoint(node.inputs)]
        results = [value for node in nodes for value in node.outputs]
        fixed |= zip(
            results, evaluate(Graph([*fixed], nodes, results), [*fixed.values()]), strict=True
        )

        def run(stage: _Stage) -> Sequence[Array]:
            limit = 4 * math.prod(self.match.parts[0].old.shape)
            return stage.run(self._scan.params, evaluate, fixed, carried, stacked, limit)

        stacked |= zip(self._before.results, run(self._before), strict=True)

        def read(entries: Entries) -> Array:
            if entries.value in earlier:
                steps = self._scan.params["length"] if entries in self.match.inputs else 1
                matrix = entries.read(earlier[entries.value][None])
                return matrix.reshape(steps, -1, entries.shape[1])
            if entries.value in stacked:
                return entries.read(stacked[entries.value])
            return entries.read(jnp.asarray(fixed.get(entries.value, entries.value.constant))[None])

        self._run_cell(read, carried, stacked, backend, precision)
        outputs = run(self._after)
        return list(carried.values()), list(outputs)

    def _run_cell(
        self,
        read: operands.Read,
        carried: Arrays,
        stacked: Arrays,
        backend: Backend,
        precision: Any,
    ) -> None:
        """Puts the last state in `carried`, and what later equations read in `stacked`."""
        match, steps, reverse = (
            self.match,
            self._scan.params["length"],
            self._scan.params["reverse"],
        )
        parts, (batch, size) = match.parts, match.parts[0].old.shape
        params, x = operands.weights_and_input(match, read, steps, precision)
        first = [part.old.read(carried[part.old.value][None])[0] for part in parts]
        initial = [operands.joined([part.initial], read, size)[0] for part in parts]
        valid, restart = (
            operands.flags(c, read, steps) for c in (parts[0].valid, parts[0].restart)
        )
        restart = restart & valid if restart is not None and valid is not None else restart
        needs_cell = any(shown.part < len(parts) - 1 for shown in self._shown.values())
        schedule = Schedule(valid, restart, None, reverse, True, needs_cell)

        def state(arrays: Sequence[Array]) -> Any:
            arrays = [jnp.broadcast_to(array, (batch, size)) for array in arrays]
            return LSTMState(*arrays) if match.kind == "LSTM" else arrays[0]

        spec = backend, dataclasses.replace(match.cell, precision=precision)
        outputs, last, states = gradient.recurrence(
            spec, params, x.swapaxes(0, 1), state(first), state(initial), schedule
        )
        for part, matrix in zip(parts, jax.tree.leaves(last), strict=True):
            carried[part.old.value] = _laid_out(matrix[None], part.old.value, self._axis)[0]
        for value, (index, is_old, axis) in self._shown.items():
            each = (states[index] if index < len(parts) - 1 else outputs).swapaxes(0, 1)
            if is_old:
                start = first[index][None]
                each = jnp.concatenate([each[1:], start] if reverse else [start, each[:-1]])
            stacked[value] = _laid_out(each, value, axis)


@dataclasses.dataclass(frozen=True)
class _Stage:
    """Some equations of a body, the carries that they update, and the values that they stack."""

    nodes: list[Node]
    updates: dict[Value, Value]
    results: list[Value]

    def reads(self) -> list[Value]:
        return [*(v for n in self.nodes for v in n.inputs), *self.updates.values(), *self.results]

    def run(
        self,
        scan: Mapping[str, Any],
        evaluate: Evaluate,
        fixed: Arrays,
        carried: Arrays,
        stacked: Arrays,
        limit: int,
    ) -> Sequence[Array]:
        """Runs all steps at once, if that needs no array larger than `limit` for each step."""
        sliced = [value for value in dict.fromkeys(self.reads()) if value in stacked]
        graph = Graph(
            [*fixed, *self.updates, *sliced], self.nodes, [*self.updates.values(), *self.results]
        )

        def step(carries: Sequence[Array], slices: Sequence[Array]) -> Any:
            outputs = evaluate(graph, [*fixed.values(), *carries, *slices])
            return list(outputs[: len(carries)]), outputs[len(carries) :]

        limit = max([limit, *(math.prod(value.shape) for value in (*sliced, *self.results))])
        is_light = all(
            node.name in _MAPPABLE and all(math.prod(v.shape) <= limit for v in node.outputs)
            for node in graph.walk()
        )
        slices = [stacked[value] for value in sliced]
        if is_light and not self.updates:
            return jax.vmap(lambda slices: step([], slices)[1], axis_size=scan["length"])(slices)
        first = [carried[carry] for carry in self.updates]
        last, results = jax.lax.scan(step, first, slices, scan["length"], scan["reverse"])
        carried.update(zip(self.updates, last, strict=True))
        return results


def _laid_out(matrices: Array, like: Value, axis: int) -> Array:
    """From `(T, B, H)` to the shape of a value at each step, which has its units along `axis`."""
    others = like.shape[:axis] + like.shape[axis + 1 :]
    return jnp.moveaxis(matrices.reshape(len(matrices), *others, like.shape[axis]), -1, axis + 1)


def _ancestors(
    ends: Iterable[Value], updates: Mapping[Value, Value], stop: Container[Value] = ()
) -> set[Value]:
    """Some values and all that they are made from, through the `updates` of carries too."""
    found, pending = set(), list(ends)
    for value in pending:
        if value not in found and value not in stop:
            found.add(value)
            pending += value.producer.inputs if value.producer else [updates.get(value, value)]
    return found
