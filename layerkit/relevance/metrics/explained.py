"""What an explanation explains, as a weighted sum of logits that any input can be put into."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import arguments
from layerkit._graph.graph import Graph
from layerkit.relevance import start as starts
from layerkit.relevance.composites import default_composite
from layerkit.relevance.engine import channels, competition, forward, grouping, logits
from layerkit.relevance.engine.model import trace
from layerkit.relevance.engine.plan import Plan
from layerkit.relevance.engine.routes import find_route
from layerkit.relevance.functions import explain
from layerkit.relevance.keywords import options_of, with_keywords

Array = jax.Array


def check_options(op: str, target: Any, output_relevance: Any, centered: Any) -> None:
    centers = centered is not None and arguments.flag(op, "centered", centered)
    if output_relevance is not None and (target is not None or centers):
        other = "centered=True" if target is None else f"target={target!r}"
        raise ValueError(
            f"{op}: got both {other} and output_relevance, which each say what is explained. "
            "Pass only one."
        )


def bind_keywords(caller: Callable[..., Any], model: Any, keywords: Mapping[str, Any]) -> Any:
    """`model` with `keywords`. Options of `explain` that have no meaning here are refused."""
    op = caller.__name__
    if not callable(model):
        raise TypeError(
            f"{op}: model must be callable, got {type(model).__name__}. Pass the model first, and "
            "then its input."
        )
    if key := next((key for key in keywords if key in options_of(explain)), None):
        remedy = "For rank_rules, pass candidates=[rules]." if key == "rules" else "Omit it."
        raise TypeError(
            f"{op}: got {key}={keywords[key]!r}, which only explain takes: {op} removes parts of x "
            f"and runs the model. {remedy} If it is the model's, pass "
            f"functools.partial(model, {key}=...)."
        )
    return with_keywords(caller, model, keywords)


def trace_tagged(op: str, model: Any, x: Array, args: tuple[Any, ...]) -> Graph:
    graph = trace(model, x, args)
    with jax.numpy_dtype_promotion("standard"):
        grouping.tag_model(op, graph)
    return graph


def plan_of(graph: Graph) -> Plan:
    with jax.numpy_dtype_promotion("standard"):
        return grouping.group_model(graph, default_composite())


def trace_logits(
    op: str, model: Any, x: Array, args: tuple[Any, ...], start_at: str | None = None
) -> Graph:
    """The model's tagged graph. It returns what `explain` takes as the output, and its logits."""
    graph = trace_tagged(op, model, x, args)
    if start_at is None:
        with jax.numpy_dtype_promotion("standard"):
            graph.outputs = [graph.outputs[0], logits.logits_of(graph, graph.outputs[0])]
            grouping.tag_model(op, graph)
    else:
        first = find_route(plan_of(graph), start_at, None, {}).first
        assert first
        graph.outputs = [first.result, first.result]
        graph.prune()
    if (shape := graph.outputs[0].shape)[:1] != x.shape[:1]:
        raise ValueError(
            f"{op}: the model must return a result for each of the {len(x)} samples, (N, ...), got "
            f"shape {shape}. If it takes one sample, pass jax.vmap(model) and a batch."
        )
    return graph


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs, computed on layerkit's kernels as in `explain`."""
    settings = forward.Settings(jnp.dtype(jnp.float32), exact=(), stabilizer=0, keeps_arrays=False)
    with jax.numpy_dtype_promotion("standard"):
        return list(map(jnp.asarray, forward.Values(graph, inputs, settings).outputs))


def choose_class_axis(op: str, class_axis: Any, graph: Graph, start_at: str | None) -> int:
    shape = graph.outputs[0].shape
    if class_axis is None and start_at is None:
        class_axis = channels.class_axis(graph)
    elif class_axis is None:
        class_axis = channels.channel_axis(graph, graph.outputs[0])
    if (axis := starts.check_class_axis(op, class_axis, shape)) == 0:
        raise ValueError(
            f"{op}: the output has shape {shape}, and its axis 0 holds the samples, not classes. "
            "For one score for each sample, make the model return y[:, None], or pass "
            "output_relevance=lambda y: y."
        )
    return axis


def is_centered(centered: bool | None, graph: Graph, axis: int, start_at: str | None) -> bool:
    """As in `explain`."""
    if centered is None:
        return start_at is None and competition.outputs_compete(graph, axis)
    return centered


def target_weights(
    op: str, target: Any, output: Array, scores: Array, axis: int, centered: bool
) -> Array:
    """The weights of `scores` whose sum is the target's score, or that less the mean score."""
    chosen = starts.target_mask(op, target, output, scores, axis)
    wide = scores.astype(arguments.accumulator_type(scores.dtype))
    with jax.numpy_dtype_promotion("standard"):
        return jax.grad(lambda y: starts.target_start(chosen, y, axis, centered).sum())(wide)


def given_weights(output_relevance: starts.OutputRelevance, scores: Array) -> Array:
    """The weights of `scores` that make them the starting relevance.

    They are fixed on the unchanged input. A region that is chosen by the logits, as in
    `lambda y: y * (y > 0)`, would otherwise shrink as the input is removed.
    """
    wide = scores.astype(arguments.accumulator_type(scores.dtype))
    with jax.numpy_dtype_promotion("standard"):
        start = starts.given_start(output_relevance, wide, wide.dtype)
    return starts.weights_of(start, wide)


def weighted_sum(weights: Array, scores: Array) -> Array:
    return starts.weigh(weights, scores).sum(range(1, scores.ndim))
