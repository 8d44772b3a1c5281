"""Leaves out a model's final sigmoid, softmax or log-softmax."""

from layerkit.relevance.engine import operations, patterns
from layerkit.relevance.engine.graph import Graph, Node, Value


def logits_of(graph: Graph, output: Value) -> Value:
    """A value shaped like `output` that holds its logits. It may add equations to the graph."""
    moves: list[tuple[Node, Value]] = []
    value = output
    while (node := value.producer) and patterns.is_rearrangement(node):
        moves.append((node, value))
        value = next(operand for operand in operations.data(node) if operand.dependent)
    logits = _before_last_equation(value)
    if logits is value:
        return output
    # The model may reshape or slice its probabilities, so the logits go the same way.
    for node, result in reversed(moves):
        copy = node.with_inputs(logits if operand is value else operand for operand in node.inputs)
        graph.nodes.append(copy)
        logits, value = copy.outputs[node.outputs.index(result)], result
    return logits


def _before_last_equation(value: Value) -> Value:
    node = value.producer
    if node is None:
        return value
    if node.name == "logistic":
        return node.inputs[0]
    if node.name == "scan" and (index := node.outputs.index(value)) >= node.params["carries"]:
        (body,) = node.bodies
        logits = logits_of(body, body.outputs[index])
        if logits is body.outputs[index]:
            return value
        body.outputs.append(logits)
        return node.add_output(value.aval)
    if node.name == "log" and (inner := patterns.source(node.inputs[0]).made_by("div")):
        node = inner
    match = patterns.softmax(node) or patterns.log_softmax(node)
    return match.logits if match else value
