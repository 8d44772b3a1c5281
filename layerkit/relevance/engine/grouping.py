"""Groups a graph's equations into layers, from the output back.

A layer is anchored on its last equation and jumps to its inputs. So the equations inside it need
no rule, and neither do those that relevance never reaches.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from layerkit._graph import operations
from layerkit._graph.graph import Graph, Node, Value, scan_parts
from layerkit.relevance.composites import Composite
from layerkit.relevance.engine import (
    assignment,
    channels,
    complex_maps,
    errors,
    facts,
    folding,
    logits,
    treatments,
)
from layerkit.relevance.engine.classification import Classifier
from layerkit.relevance.engine.facts import Facts
from layerkit.relevance.engine.plan import Block, Layer, Plan

Classify = Callable[[Graph], Classifier]


def tag_model(op: str, graph: Graph) -> Facts:
    """Tags a model's values, and returns its output's facts. Raises if it is in training mode."""

    def tag(data: Sequence[Value]) -> Facts:
        inputs = [Facts(dependent=value in data, unmixed=True) for value in graph.inputs]
        return facts.tag(graph, inputs)[0]

    numbers = [value for value in graph.inputs if value.has_type(jnp.number)]
    output = tag(numbers or graph.inputs)
    booleans = [value for value in graph.inputs if not value.dependent]
    if volumes := [value for value in booleans if _meets_kernel(graph, value)]:
        output = tag(numbers + volumes)
    if node := output.training:
        random = node.name in operations.RANDOM
        symptom = "it draws random numbers" if random else "it normalises over the batch axis"
        raise errors.training_mode(op, node, symptom)
    return output


def _meets_kernel(graph: Graph, booleans: Value) -> bool:
    """Whether booleans are the input of a weighted layer, and so data and not a mask."""
    derived = {booleans}
    for node in graph.nodes:
        if derived.isdisjoint(node.inputs):
            continue
        alone = derived.issuperset(node.dependents)
        if node.name in operations.BILINEAR and alone and not derived.issuperset(node.inputs):
            return True
        if alone or node.name in ("concatenate", "stack"):
            derived.update(node.outputs)
    return False


def group_model(graph: Graph, composite: Composite) -> Plan:
    """Plans the way back from a tagged model's logits, which become the graph's second output."""
    if not graph.outputs[0].dependent:
        raise ValueError(
            "explain: the model's output does not depend on x, or only through comparisons, "
            "indices and constants. Pass the input to explain as x, and the others after it."
        )
    graph.outputs = [graph.outputs[0], logits.logits_of(graph, graph.outputs[0])]
    if graph.outputs[1] is not graph.outputs[0]:
        tag_model("explain", graph)
    folding.attach_biases(graph)
    over_positions = channels.sums_over_positions(graph)

    def group(composite: Composite) -> Plan:
        return _group(graph, graph.outputs[1:], lambda g: Classifier(g, composite, over_positions))

    plan = fullest = group(composite)
    if composite.attention == "cp_lrp":
        fullest = group(dataclasses.replace(composite, attention="attn_lrp"))
        # Where the queries and keys have no rule, no other composite has names to agree with.
        if fullest.refusal() and not plan.refusal():
            fullest = plan
    assignment.name_layers(plan, fullest)
    assignment.find_views(plan)
    return plan


def _group(graph: Graph, outputs: Sequence[Value], classify: Classify) -> Plan:
    classifier = classify(graph)
    reached = {value for value in outputs if value.dependent}
    steps: list[Layer | Block] = [
        _sink(value, "constant", None) for value in dict.fromkeys(outputs) if not value.dependent
    ]
    for node in reversed(graph.nodes):
        positions = [index for index, value in enumerate(node.outputs) if value in reached]
        if not positions:
            continue
        step: Layer | Block
        if complex_maps.computes_with_complex(node):
            step = _layer_or_refusal(classifier, node)
        elif node.name == "scan":
            step = _group_scan(node, positions, classify)
        elif node.name == "cond":
            step = _group_cond(node, positions, classify)
        else:
            step = _layer_or_refusal(classifier, node)
        steps.append(step)
        reached.update(value for value in step.inputs if value.dependent)
        if isinstance(step, Block):
            states = dict.fromkeys(value for value in step.inputs if not value.dependent)
            steps += [_sink(value, "initial_state", node) for value in states]
    return Plan(graph, list(outputs), steps[::-1], reached)


def _layer_or_refusal(classifier: Classifier, node: Node) -> Layer:
    """An operation with no rule is no error yet: relevance may stop before it, or start after."""
    try:
        return classifier.layer(node)
    except ValueError as error:
        inputs, outputs = _real_sources(node), [v for v in node.outputs if v.dependent]
        return Layer(None, "", inputs, outputs, treatments.absorb, node, refusal=error)


def _real_sources(node: Node) -> list[Value]:
    """Its operands, and in place of a complex one, which holds no relevance, what that is from."""
    found = list(dict.fromkeys(node.dependents))
    for value in found:
        if complex_maps.is_complex(value) and value.producer:
            found.extend(each for each in value.producer.dependents if each not in found)
    return [value for value in found if not complex_maps.is_complex(value)]


def _sink(value: Value, kind: str, node: Node | None) -> Layer:
    """Takes up the relevance that a scan or a cond leaves at a constant."""
    return Layer(kind, "absorb", [], [value], treatments.absorb, node)


def _group_scan(node: Node, positions: list[int], classify: Classify) -> Block:
    """Relevance that reaches a carry goes on to the step before, until no new carry is reached."""
    (body,) = node.bodies
    constants, carries, _ = scan_parts(node, body.inputs)
    while True:
        plan = _group(body, [body.outputs[index] for index in positions], classify)
        more = {index for index, carry in enumerate(carries) if carry in plan.reached}
        if more <= set(positions):
            break
        positions = sorted(more.union(positions))
    reached = {index for index, value in enumerate(body.inputs) if value in plan.reached}
    reached.update(len(constants) + index for index in positions if index < len(carries))
    return Block(node, [plan], positions, sorted(reached))


def _group_cond(node: Node, positions: list[int], classify: Classify) -> Block:
    plans = [_group(b, [b.outputs[index] for index in positions], classify) for b in node.bodies]
    reached = [
        index
        for index in range(1, len(node.inputs))
        if any(plan.graph.inputs[index - 1] in plan.reached for plan in plans)
    ]
    return Block(node, plans, positions, reached)
