"""The engine's refusals, each with the line of the user's code that caused it."""

import linecache

from layerkit._graph import sources
from layerkit._graph.graph import Node


def no_rule(node: Node, operation: str | None = None, advice: str = "") -> ValueError:
    return ValueError(
        f"explain: relevance reaches {operation or repr(node.primitive.name)}, which has no rule, "
        f"at {_source_line(node)}\n{advice}"
        "Wrap the function that calls it with one of these, from layerkit.relevance:\n"
        "    as_activation(f)    relevance passes through it unchanged\n"
        "    as_gate(f)          its result scales a signal, which gets all the relevance\n"
        "    as_constant(f)      its result counts as a constant\n"
        "    with_rule(f, rule)  rule(*inputs, output, relevance) gives the inputs' relevance"
    )


def training_mode(op: str, node: Node, symptom: str) -> ValueError:
    return ValueError(
        f"{op}: the model seems to be in training mode: {symptom} at {_source_line(node)}\n"
        "Put it in eval mode: model.eval() in NNX, use_running_average=True and "
        "deterministic=True in Linen, eqx.nn.inference_mode(model) in Equinox. If it has no batch "
        "axis, explain jax.vmap(model) on a batch. If this is meant, wrap that function in "
        "layerkit.relevance.as_constant."
    )


def _source_line(node: Node) -> str:
    if (place := sources.line(node)) is None:
        return "an unknown line."
    text = linecache.getline(*place).strip()
    return f"{place[0]}:{place[1]}" + (f":\n    {text}" if text else "")
