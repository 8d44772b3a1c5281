"""Runs the scan of an inlined LSTM or GRU on layerkit's kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Node, scan_parts
from layerkit.recurrent import gradient
from layerkit.recurrent.cells import hidden_of

Arrays = list[jax.Array]


def has_kernel(scan: Node) -> bool:
    call = scan.part_of
    if call is None or call.params["op"] is not gradient.gated_recurrence or call.params["mapped"]:
        return False
    return call.params["spec"][0].implementation != "xla" and scan.params["length"] != 0


def run(scan: Node, values: Evaluation, precision: Any) -> tuple[Arrays, Arrays]:
    """The scan's results, and the carries that each of its steps begins with."""
    call = scan.part_of
    assert call
    backend, cell = call.params["spec"]
    params, x, *states, schedule = call.params["tree"].unflatten(values[v] for v in call.inputs)
    spec = backend, dataclasses.replace(cell, precision=precision)
    recording = dataclasses.replace(schedule, return_states=True)
    outputs, last, stacked = gradient.recurrence(spec, params, x, *states, recording)
    outputs, stacked = jax.tree.map(lambda y: jnp.moveaxis(y, -2, 0), (outputs, stacked))

    # The loop carries the state, and then the last output if a masked step repeats that.
    _, initial, _ = scan_parts(scan, [values[value] for value in scan.inputs])
    final, after = (
        [*jax.tree.leaves(state), hidden_of(state)][: len(initial)] for state in (last, stacked)
    )
    before = [
        jnp.concatenate([rest[1:], first[None]] if schedule.reverse else [first[None], rest[:-1]])
        for first, rest in zip(initial, after, strict=True)
    ]
    return [*final, outputs, *(jax.tree.leaves(stacked) if schedule.return_states else ())], before
