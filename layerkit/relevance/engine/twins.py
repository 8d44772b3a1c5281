"""Carries logits through a `scan` or a `cond`, beside the probabilities that it computes with.

An operand or an output that has logits gets a twin, which holds them. So does a carry that gathers
probabilities, as the blend of `sliding_window` does.
"""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp

from layerkit._graph.graph import Graph, Node, Value, add_operand, scan_parts
from layerkit.relevance.engine.model import WALKER

# From values to those that hold their logits.
Logits = dict[Value, Value]
# From a graph, some of its outputs and the logits of its inputs, to all logits on the way there.
Find = Callable[[Graph, Iterable[Value], Logits], Logits]

# The logit that each way of gathering probabilities leaves unchanged.
_NEUTRAL = {"add": 0, "mul": 0, "max": -jnp.inf, "min": jnp.inf}


def from_bodies(graph: Graph, node: Node, wanted: set[Value], logits: Logits, find: Find) -> Logits:
    """Makes a `scan` or a `cond` return the logits of its outputs too, where they have any."""
    # The places of the carries among the operands. Their results are the first outputs.
    places = scan_parts(node, range(len(node.inputs)))[1] if node.name == "scan" else []
    results = [i for i in range(len(places), len(node.outputs)) if node.outputs[i] in wanted]
    given = {place for place, value in enumerate(node.inputs) if value in logits}
    carries = {
        place: index
        for index, place in enumerate(places)
        if place in given or (node.outputs[index].dependent and not node.inputs[place].dependent)
    }
    restores = [body.snapshot() for body in node.bodies]
    # Each carry is assumed to have logits, until a step fails to keep that true.
    while True:
        twinned = sorted({*carries, *given.difference(places)})
        indices = [*carries.values(), *results]
        found = [_try(node, body, twinned, indices, find) for body in node.bodies]
        body = node.bodies[0]
        assumed = {body.inputs[place] for place in carries if place not in given}
        kept = {p: i for p, i in carries.items() if _is_found(body.outputs[i], found[0], assumed)}
        pairs = list(zip(node.bodies, found, strict=True))
        indices = [i for i in indices if any(each.outputs[i] in known for each, known in pairs)]
        if kept == carries and indices:
            break
        for restore in restores:
            restore()
        if kept == carries:
            return {}
        carries = kept

    outputs = {i: [known.get(b.outputs[i], b.outputs[i]) for b, known in pairs] for i in indices}
    made = {node.outputs[index]: Value(node.outputs[index].aval, node) for index in indices}
    operands = [
        (
            logits.get(node.inputs[place]) or _initial(graph, node, place, carries[place]),
            [known[each.inputs[place - len(node.inputs)]] for each, known in pairs],
        )
        for place in twinned
    ]
    # What is added moves all that lies behind it, so the last goes first.
    for place, (outer, inner) in zip(twinned[::-1], operands[::-1], strict=True):
        add_operand(node, place, outer, inner)
    for index, twin in zip(indices[::-1], reversed(made.values()), strict=True):
        at = len(places) if index < len(places) else len(node.outputs)
        node.outputs.insert(at, twin)
        for each, value in zip(node.bodies, outputs[index], strict=True):
            each.outputs.insert(at, value)
    for each in node.bodies:
        each.prune()
    return made


def _try(node: Node, body: Graph, places: list[int], indices: list[int], find: Find) -> Logits:
    """The logits in a body, if the node's operands at `places` had twins."""
    inputs = [body.inputs[place - len(node.inputs)] for place in places]
    return find(body, [body.outputs[i] for i in indices], {x: Value(x.aval) for x in inputs})


def _is_found(value: Value, logits: Logits, assumed: set[Value]) -> bool:
    """Whether it has logits, and not just because the `assumed` inputs were taken to have some."""
    behind = [value] if value in logits else []
    for each in behind:
        sources = [v for v in each.producer.inputs if v in logits] if each.producer else []
        if not sources and each not in assumed:
            return True
        behind += [source for source in sources if source not in behind]
    return False


def _initial(graph: Graph, scan: Node, place: int, index: int) -> Value:
    """What the logits of a carry start from, if the carry itself starts from a constant."""
    constant, update = scan.inputs[place], scan.bodies[0].outputs[index].made_by(*_NEUTRAL)
    if update is None:
        return constant
    fill, nodes = functools.partial(jnp.full_like, fill_value=_NEUTRAL[update.name]), list[Node]()
    (filled,) = WALKER.append(fill, [constant], scan.equations, nodes)
    graph.insert_before(scan, nodes)
    return filled
