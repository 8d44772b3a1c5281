"""Runs a loop that has been cut: its first stage, layerkit's own layer, and its last stage."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core.dispatch import Backend
from layerkit._graph import operations
from layerkit._graph.graph import Graph, Value, scan_parts
from layerkit._graph.layers.recurrence import operands
from layerkit._graph.layers.recurrence.entries import Entries
from layerkit._graph.layers.recurrence.loops import Loop, Stage
from layerkit.recurrent import gradient
from layerkit.recurrent.cells import LSTMState
from layerkit.recurrent.schedule import Schedule

Array = jax.Array
Arrays = dict[Value, Array]
Evaluate = Callable[[Graph, Sequence[Array]], Sequence[Array]]

# Under `vmap` these compute what they do in a loop. Random numbers, for one, may not.
_MAPPABLE = {*operations.ELEMENTWISE, *operations.MOVES, *operations.REDUCTIONS}
_MAPPABLE |= {"dot_general", "custom_jvp_call", "iota"}
# A scan holds one step's values at a time. Cut, it may hold a few times its own inputs and results,
# or else this many entries.
_MOST_GROWTH, _MOST_ENTRIES = 4, 1 << 23


def run(
    loop: Loop, arrays: Sequence[Array], evaluate: Evaluate, backend: Backend, precision: Any = None
) -> tuple[list[Array], list[Array]]:
    """From `loop.inputs` to the scan's last carries, and the stacked results."""
    given, body = dict(zip(loop.inputs, arrays, strict=True)), loop.scan.bodies[0]
    pairs = zip(body.inputs, map(given.get, loop.scan.inputs), strict=True)
    fixed, carried, sequences = map(dict, scan_parts(loop.scan, list(pairs)))
    nodes = [node for node in body.nodes if loop.varying.isdisjoint(node.inputs)]
    once = Graph(list(fixed), nodes, [value for node in nodes for value in node.outputs])
    fixed |= zip(once.outputs, evaluate(once, list(fixed.values())), strict=True)
    sequences = {value: array for value, array in sequences.items() if array is not None}
    runner = _Runner(loop, evaluate, backend, precision, fixed, given)

    def some_steps(carries: list[Array], slices: list[Array], steps: int) -> Any:
        state = dict(zip(carried, carries, strict=True))
        results = runner.run(state, dict(zip(sequences, slices, strict=True)), steps)
        return list(state.values()), results

    steps, reverse = loop.scan.params["length"], loop.scan.params["reverse"]
    first, slices, chunk = list(carried.values()), list(sequences.values()), _chunk(loop)
    if chunk >= steps:
        return some_steps(first, slices, steps)
    count, rest = divmod(steps, chunk)
    chunks = [x[rest:] if reverse else x[: steps - rest] for x in slices]
    chunks = [x.reshape(count, chunk, *x.shape[1:]) for x in chunks]
    with jax.named_scope("chunks of steps"):
        last, results = jax.lax.scan(
            lambda carries, x: some_steps(carries, x, chunk), first, chunks, count, reverse
        )
    results = [jax.lax.collapse(each, 0, 2) for each in results]
    if rest:
        last, more = some_steps(last, [x[:rest] if reverse else x[-rest:] for x in slices], rest)
        results = [
            jnp.concatenate(p[::-1] if reverse else p) for p in zip(results, more, strict=True)
        ]
    return last, results


def _chunk(loop: Loop) -> int:
    """How many steps run at a time."""
    own = _entries([*scan_parts(loop.scan, loop.scan.bodies[0].inputs)[2], *loop.after.results])
    held = _entries([*loop.before.results, *(part.old.value for part in loop.match.parts)])
    is_small = held <= _MOST_GROWTH * own or not set(loop.inputs) <= set(loop.scan.inputs)
    return loop.scan.params["length"] if is_small else max(_MOST_ENTRIES // held, 1)


def _entries(values: Iterable[Value]) -> int:
    return sum(math.prod(value.shape) for value in values)


@dataclasses.dataclass(frozen=True)
class _Runner:
    """`fixed` holds the body's values that all steps share, and `outer` the layer's operands.

    Each method updates `carried`, and adds to `stacked` what later ones read.
    """

    loop: Loop
    evaluate: Evaluate
    backend: Backend
    precision: Any
    fixed: Arrays
    outer: Arrays

    def run(self, carried: Arrays, stacked: Arrays, steps: int) -> list[Array]:
        before = self._run_stage(self.loop.before, carried, stacked, steps)
        stacked.update(zip(self.loop.before.results, before, strict=True))
        self._run_cell(carried, stacked, steps)
        return self._run_stage(self.loop.after, carried, stacked, steps)

    def _run_stage(self, stage: Stage, carried: Arrays, stacked: Arrays, steps: int) -> list[Array]:
        """Runs all steps at once, unless that needs arrays much larger than those at its ends."""
        sliced = [value for value in dict.fromkeys(stage.reads()) if value in stacked]
        inputs, outputs = [*self.fixed, *stage.updates, *sliced], [*stage.updates.values()]
        graph = Graph(inputs, stage.nodes, outputs + stage.results)

        def step(carries: Sequence[Array], slices: Sequence[Array]) -> Any:
            results = list(self.evaluate(graph, [*self.fixed.values(), *carries, *slices]))
            return results[: len(carries)], results[len(carries) :]

        gates = _MOST_GROWTH * math.prod(self.loop.match.parts[0].old.shape)
        limit = max(gates, _entries([*sliced, *stage.results]))
        is_light = all(n.name in _MAPPABLE and _entries(n.outputs) <= limit for n in graph.walk())
        slices = [stacked[value] for value in sliced]
        if is_light and not stage.updates:
            return jax.vmap(lambda slices: step([], slices)[1], axis_size=steps)(slices)
        first = [carried[carry] for carry in stage.updates]
        with jax.named_scope("beside the cell"):
            last, results = jax.lax.scan(
                step, first, slices, steps, self.loop.scan.params["reverse"]
            )
        carried.update(zip(stage.updates, last, strict=True))
        return results

    def _run_cell(self, carried: Arrays, stacked: Arrays, steps: int) -> None:
        def read(entries: Entries) -> Array:
            value = entries.value
            if value in stacked:
                return entries.read(stacked[value])
            array = self.fixed.get(value, self.outer.get(value, value.constant))
            return entries.read(jnp.asarray(array)[None])

        loop, parts = self.loop, self.loop.match.parts
        (batch, size), reverse = parts[0].old.shape, loop.scan.params["reverse"]
        params, x = operands.weights_and_input(loop.match, read, steps, self.precision)
        first = [part.old.read(carried[part.old.value][None])[0] for part in parts]
        initial = [operands.joined([part.initial], read, size)[0] for part in parts]
        valid, restart = (
            operands.flags(c, read, steps) for c in (parts[0].valid, parts[0].restart)
        )
        restart = restart & valid if restart is not None and valid is not None else restart
        needs_cell = any(shown.part < len(parts) - 1 for shown in loop.shown.values())
        schedule = Schedule(valid, restart, None, reverse, True, needs_cell)

        def state(arrays: Sequence[Array]) -> Any:
            arrays = [jnp.broadcast_to(array, (batch, size)) for array in arrays]
            return LSTMState(*arrays) if loop.match.kind == "LSTM" else arrays[0]

        spec = self.backend, dataclasses.replace(loop.match.cell, precision=self.precision)
        outputs, last, states = gradient.recurrence(
            spec, params, x.swapaxes(0, 1), state(first), state(initial), schedule
        )
        for part, matrix in zip(parts, jax.tree.leaves(last), strict=True):
            carried[part.old.value] = _laid_out(matrix[None], part.old.value, loop.axis)[0]
        for value, (index, is_old, axis) in loop.shown.items():
            each = (states[index] if index < len(parts) - 1 else outputs).swapaxes(0, 1)
            if is_old:
                start = first[index][None]
                each = jnp.concatenate([each[1:], start] if reverse else [start, each[:-1]])
            stacked[value] = _laid_out(each, value, axis)


def _laid_out(matrices: Array, like: Value, axis: int) -> Array:
    """From `(T, B, H)` to the shape of a value at each step, which has its units along `axis`."""
    others = like.shape[:axis] + like.shape[axis + 1 :]
    return jnp.moveaxis(matrices.reshape(len(matrices), *others, like.shape[axis]), -1, axis + 1)
