"""A `scan` whose body holds an LSTM, GRU or RNN cell, whoever wrote it.

`entries` and `formulas` read the body, and `cells` tells the cell by what they find. `loops` cuts
the scan around the cell. `running` runs the parts, and the cell on what `operands` gathers.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core import sharding
from layerkit._core.dispatch import choose_backend
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node, Value, scan_parts
from layerkit._graph.layers.recurrence import running
from layerkit._graph.layers.recurrence.loops import Loop
from layerkit._graph.matching import MismatchError


def find(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.name != "scan":
            continue
        (body,), count = node.bodies, len(scan_parts(node, node.inputs)[1])
        try:
            loop = match(node, body.outputs[count:], is_exact=True)
        except MismatchError as reason:
            yield node.left("scan", str(reason))
        else:
            run = functools.partial(_run, loop)
            yield node.as_layer(loop.match.kind, run, loop.inputs, holds_others=True)


def _run(loop: Loop, *arrays: jax.Array) -> list[jax.Array]:
    backend = choose_backend("accelerate", None, np.float32)
    last, stacked = running.run(loop, arrays, lambda *call: Evaluation().evaluate(*call), backend)
    return last + stacked


def match(scan: Node, results: Sequence[Value], *, is_exact: bool) -> Loop:
    """The scan, cut around its first cell. `results` are the values of its body to be stacked."""
    (body,) = scan.bodies
    # `rng_uniform` draws anew at each step, though JAX counts that as no effect.
    if scan.equations[0].effects or any(
        node.primitive.name == "rng_uniform" for node in body.walk()
    ):
        raise MismatchError("its steps have effects, such as printing or a sum over devices")
    if not all(isinstance(n, int) for v in (*scan.inputs, *scan.outputs) for n in v.shape):
        raise MismatchError("its shapes are symbolic")
    if sharding.explicit_mesh(value.aval for value in (*scan.inputs, *body.values())):
        raise MismatchError("it runs on a mesh with explicit axes")
    failures, products = [], [node for node in body.nodes if node.name == "dot_general"]
    for state, stateful in _states(scan) if scan.params["length"] else ():
        if all(stateful.isdisjoint(node.inputs) for node in products):
            continue
        try:
            return Loop(scan, state, stateful, results, is_exact=is_exact)
        except MismatchError as failure:
            failures.append(failure)
    raise next(
        iter(failures), MismatchError("it has no state of one or two arrays that a product reads")
    )


def _states(scan: Node) -> Iterator[tuple[list[Value], set[Value]]]:
    """Each one or two carries that feed each other, and the values that depend on them."""
    (body,) = scan.bodies
    carries = scan_parts(scan, body.inputs)[1]
    # A bit for each carry that a value depends on: first within a step, then over any number.
    reads = {carry: 1 << index for index, carry in enumerate(carries)}
    for node in body.nodes:
        bits = functools.reduce(int.__or__, (reads.get(value, 0) for value in node.inputs), 0)
        reads |= dict.fromkeys(node.outputs, bits)
    feeds = [reads.get(update, 0) for update in body.outputs[: len(carries)]]
    for middle in range(len(carries)):
        feeds = [bits | feeds[middle] if bits >> middle & 1 else bits for bits in feeds]
    for index, bits in enumerate(feeds):
        reached = [other for other, each in enumerate(feeds) if each >> index & 1]
        state = [carries[other] for other in reached if bits >> other & 1]
        is_first = state and state[0] is carries[index]
        if is_first and len(state) <= 2 and all(_holds_floats(each) for each in state):
            mask = sum(1 << other for other in reached)
            yield state, {value for value, each in reads.items() if each & mask}


def _holds_floats(value: Value) -> bool:
    return value.has_type(jnp.floating) and bool(value.shape) and all(value.shape)
