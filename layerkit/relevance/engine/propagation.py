"""Passes relevance back through a plan, and keeps the account."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core.autodiff import vary_together
from layerkit._graph.axes import moved, unmoved
from layerkit._graph.graph import Value, scan_parts
from layerkit.relevance.engine.forward import Settings, Values
from layerkit.relevance.engine.plan import Block, Layer, Plan
from layerkit.relevance.engine.routes import Route
from layerkit.relevance.explanation import DROPPED, LayerRelevance

Array = jax.Array
Result = tuple[list[Array], list[LayerRelevance]]


def follow_route(route: Route, values: Values, start: Array, masks: Mapping[str, Array]) -> Result:
    """Takes relevance along a route. `start`, `masks` and the result are in the users' layouts."""
    relevance, above, account = [start], route.first, list[LayerRelevance]()
    for plan, end, key, bypasses in route.segments:
        ends = [end.outputs[0], *bypasses] if end else plan.graph.inputs
        start = unmoved(relevance[0], above.view) if above else relevance[0]
        relevance, lines = propagate(plan, values, [start], ends)
        account = lines + account
        if end:
            arrived, dropped = moved(relevance[0], end.view), relevance[1:]
            if key is not None:
                dropped.append(jnp.where(masks[key], 0, arrived))
                arrived = jnp.where(masks[key], arrived, 0)
            if dropped:
                total = jnp.stack([part.sum() for part in dropped]).sum()
                option = "stop_at" if key is None else "through"
                shown = _recorded(total, values.settings)
                account.insert(0, LayerRelevance(f"past {end.name}", DROPPED, option, shown, total))
            relevance, above = [arrived], end
    return relevance, account


def propagate(plan: Plan, values: Values, start: Sequence[Array], ends: Sequence[Value]) -> Result:
    """Takes relevance from the plan's outputs to `ends`, and returns it with the account."""
    held: dict[Value, Array] = {}

    def give(receivers: Sequence[Value], parts: Sequence[Array]) -> None:
        for value, part in zip(receivers, parts, strict=True):
            held[value] = held[value] + part if value in held else part

    def take(holders: Sequence[Value]) -> list[Array]:
        return [held.pop(value) if value in held else values.zeros(value) for value in holders]

    give(plan.outputs, start)
    accounts = []
    for step in reversed(plan.steps):
        if isinstance(step, Layer):
            passed, account = _cross_layer(step, values, take(step.outputs))
        else:
            cross = _cross_scan if step.node.name == "scan" else _cross_cond
            passed, account = cross(step, values, take(step.outputs))
        give(step.inputs, passed)
        accounts.append(account)
    return take(ends), [line for account in reversed(accounts) for line in account]


def _cross_layer(layer: Layer, values: Values, received: list[Array]) -> Result:
    for value in (*layer.outputs, *layer.inputs):
        values.resize_again(value, received[0])
    passed = list(layer.backward(values, received))
    if layer.kind is None:
        return passed, []
    if layer.conserves:
        absorbed = jnp.zeros_like(received[0], shape=())
    else:
        absorbed = jnp.asarray(sum(r.sum() for r in received) - sum(r.sum() for r in passed))
    size = sum((jnp.abs(r).sum() for r in passed), jnp.zeros_like(absorbed))
    shown = _recorded(moved(received[0], layer.view), values.settings)
    return passed, [LayerRelevance(layer.name, layer.kind, layer.rule, shown, absorbed, size)]


def _recorded(relevance: Array, settings: Settings) -> Array:
    """What the account keeps: all of it, or the sums of its positive and its negative entries."""
    if settings.keeps_arrays:
        return relevance
    return jnp.stack([jnp.maximum(relevance, 0).sum(), jnp.minimum(relevance, 0).sum()])


def _cross_scan(block: Block, values: Values, received: list[Array]) -> Result:
    """Runs the steps in the other order, and computes each one's values again from its carries."""
    node, (plan,) = block.node, block.plans
    constants, _, sequences = scan_parts(node, [values[value] for value in node.inputs])
    at_constants, at_carries, _ = (
        [index for index in part if index in block.exits]
        for part in scan_parts(node, range(len(node.inputs)))
    )
    ends = [plan.graph.inputs[index] for index in block.exits]
    first, last = len(at_constants), len(at_constants) + len(at_carries)

    def step(state: Any, slices: Any) -> Any:
        (totals, carried), (carries, inputs, emitted) = state, slices
        inner = Values(plan.graph, constants + carries + inputs, values.settings)
        passed, account = propagate(plan, inner, carried + emitted, ends)
        totals = [total + part for total, part in zip(totals, passed[:first], strict=True)]
        return (totals, passed[first:last]), (passed[last:], account)

    totals = [values.zeros(node.inputs[index]) for index in at_constants]
    (totals, initial), (stacked, account) = jax.lax.scan(
        step,
        (totals, received[: len(at_carries)]),
        (values.carries[node], sequences, received[len(at_carries) :]),
        node.params["length"],
        not node.params["reverse"],
    )
    account = [
        dataclasses.replace(
            line,
            relevance=line.relevance if values.settings.keeps_arrays else line.relevance.sum(0),
            absorbed=line.absorbed.sum(),
            passed=jnp.sum(line.passed),
        )
        for line in account
    ]
    return totals + initial + stacked, account


def _cross_cond(block: Block, values: Values, received: list[Array]) -> Result:
    """The account lists the layers of every branch, with zeros for those not taken."""
    index, *operands = (values[value] for value in block.node.inputs)

    def branch(taken: Plan) -> Result:
        inner = Values(taken.graph, operands, values.settings)
        ends = [taken.graph.inputs[position - 1] for position in block.exits]
        passed, own = propagate(taken, inner, received, ends)
        accounts = [
            own if plan is taken else _idle(plan, received[0], values.settings)
            for plan in block.plans
        ]
        return vary_together((passed, [line for account in accounts for line in account]))

    return jax.lax.switch(index, [functools.partial(branch, plan) for plan in block.plans])


def _idle(
    plan: Plan, like: Array, settings: Settings, lengths: tuple[int, ...] = ()
) -> list[LayerRelevance]:
    account = []
    for step in plan.steps:
        if isinstance(step, Block):
            length = (step.node.params["length"],) if step.node.name == "scan" else ()
            account += [
                line
                for inner in step.plans
                for line in _idle(inner, like, settings, lengths + length)
            ]
        elif step.kind:
            zeros = jnp.zeros_like(like, shape=lengths + step.result.shape)
            zeros, total = _recorded(zeros, settings), zeros.sum()
            account.append(LayerRelevance(step.name, step.kind, step.rule, zeros, total, total))
    return account
