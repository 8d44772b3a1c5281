"""`explain`: trace the model, group its equations into layers, and pass relevance back."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._graph.graph import Graph
from layerkit.relevance import concepts
from layerkit.relevance import start as starts
from layerkit.relevance.composites import Composite, as_composite, default_composite
from layerkit.relevance.engine import (
    assignment,
    channels,
    competition,
    deletion,
    forward,
    grouping,
    meshes,
    propagation,
)
from layerkit.relevance.engine.model import trace
from layerkit.relevance.engine.routes import find_route
from layerkit.relevance.explanation import Account, Explanation
from layerkit.relevance.keywords import with_keywords
from layerkit.relevance.rules import Rule


def explain(
    model: Callable[..., jax.Array],
    x: Any,
    *args: Any,
    target: ArrayLike | None = None,
    output_relevance: starts.OutputRelevance | None = None,
    rules: Composite | Rule | None = None,
    class_axis: int | None = None,
    centered: bool | None = None,
    start_at: str | None = None,
    stop_at: str | None = None,
    through: Mapping[str, Any] | None = None,
    account: Literal["arrays", "sums"] = "arrays",
    **model_options: Any,
) -> Explanation:
    """Divides a model's output among its inputs, by Layer-wise Relevance Propagation.

    Relevance starts as the target's own output value, and each layer hands it back to its inputs
    by a rule (Bach et al. 2015; Montavon et al. 2019). A final sigmoid, softmax, softplus or
    exponential is left out. It works under `jit`, `vmap` and `grad`.

    Args:
      model: any callable from `x` to an array, in eval mode. It is not changed.
      x: an array, or a pytree of arrays. Token ids get one relevance for each token.
      *args: further arguments of the model, such as a mask. They count as constants.
      target: an index into the output's class axis, or one for each sample. By default the largest
        output. A traced one that is out of range explains nothing: `start` is zero.
      output_relevance: in place of `target`, the starting relevance itself: an array, or a function
        of the logits.
      rules: a `Composite`, or one rule for every weighted layer. By default
        `Gamma(0.25)`, with `Epsilon()` for the last layer and for each that follows attention.
      class_axis: the axis that `target` indexes. By default the last, unless the output comes from
        a convolution whose channels lie on another.
      centered: start from the target's logit less the mean logit. By default that is done where
        the outputs are known to compete: after a softmax, and over a vocabulary.
      start_at: the name of a layer, as in `Explanation.layers`. Its output, before its activation,
        stands in for the model's, and `target` indexes its channels.
      stop_at: the name of a layer. The result's `relevance` is that at its output.
      through: maps names of layers to channels: an index, several, or a boolean mask. Only those
        pass relevance on, and what would go around the layer is dropped (Achtibat et al. 2023).
        They may be traced, so that `vmap` gives a map for each.
      account: with `"sums"`, the result's `layers` keep sums in place of arrays, to save memory.
      **model_options: keyword arguments of the model, such as `train=False`.

    Raises:
      ValueError: if relevance reaches an operation with no rule, or the model is in training mode.
      TypeError: for a keyword that the model does not take, or that is one of these misspelt.

    Examples:
      >>> kernel = jnp.array([[1.0, -1.0], [2.0, 0.5], [0.0, 1.0]])
      >>> explanation = explain(lambda x: x @ kernel, jnp.array([[3.0, 1.0, 2.0]]))
      >>> with jnp.printoptions(precision=3):
      ...     print(explanation.start, explanation.relevance)
      [[5. 0.]] [[3. 2. 0.]]
    """
    if not callable(model):
        raise TypeError(
            f"explain: model must be callable, got {type(model).__name__}. Pass the model first, "
            "and then its input."
        )
    if target is not None and output_relevance is not None:
        raise ValueError(
            f"explain: got both target={target!r} and output_relevance, which each say where "
            "relevance starts. Pass only one."
        )
    if output_relevance is not None and not (centered is False or centered is None):
        raise ValueError(
            f"explain: got both centered={centered!r} and output_relevance, which each say where "
            "relevance starts. Pass target with centered, or output_relevance alone."
        )
    if not isinstance(account, str) or account not in ("arrays", "sums"):
        raise ValueError(f"explain: unknown account {account!r}. Pass 'arrays' or 'sums'.")
    given, through = as_composite("explain", rules), concepts.check_through(through)
    x = jax.tree.map(lambda leaf: arguments.as_array("explain", "x", leaf), x)
    leaves, structure = jax.tree.flatten(x)
    if not leaves:
        raise TypeError(f"explain: x is {x!r}, which holds no array. Pass the model's input.")

    graph = trace(with_keywords(explain, model, model_options), x, args)
    # The model has been traced under the user's settings. They do not bind the rules' arithmetic.
    with jax.numpy_dtype_promotion("standard"), jax.debug_infs(False):
        dtype = arguments.accumulator_type(jnp.result_type(*leaves, graph.outputs[0].dtype))
        composite = given or default_composite()
        grouping.tag_model("explain", graph)
        plan = grouping.group_model(graph, composite)
        route = find_route(plan, start_at, stop_at, through)
        exact = assignment.assign(plan, given, starts_inside=route.first is not None)
        passes = any(layer.kind == "norm" and layer.rule == "gradient" for layer in plan.layers())
        settings = forward.Settings(dtype, exact, composite.stabilizer, account == "arrays", passes)

        first, last = route.first, route.last
        # The values of the output and of its logits.
        begin, logits = (first.result, first.result) if first else graph.outputs
        if class_axis is not None:
            axis = starts.check_class_axis("explain", class_axis, begin.shape)
        else:
            axis = channels.channel_axis(graph, begin) if first else channels.class_axis(graph)
        if output_relevance is None:
            starts.check_unambiguous("explain", begin.shape, x)
            if centered is None:
                centered = not first and competition.outputs_compete(graph, axis)
        masks = {
            key: concepts.channel_mask(
                key, through[key], end.result.shape, channels.channel_axis(graph, end.result)
            )
            for _, end, key, _ in route.segments
            if end and key is not None
        }

        def choose_start(output: jax.Array, logits: jax.Array) -> jax.Array:
            if output_relevance is not None:
                return starts.given_start(output_relevance, logits, dtype)
            chosen = starts.target_mask("explain", target, output, logits, axis)
            return starts.target_start(chosen, logits, axis, centered)

        needed = Graph(graph.inputs, graph.nodes, [begin, logits])
        needed.prune()
        test = deletion.plan_test(needed, plan, route)

        def run(arrays: Any, choose_start: meshes.Start) -> tuple[Any, ...]:
            inputs, masks = arrays

            def start_of(values: forward.Values) -> jax.Array:
                return choose_start(jnp.asarray(values[begin]), values.widened(logits))

            values = forward.Values(needed, inputs, settings)
            start, chosen = start_of(values), None
            if test is None:
                relevance, lines = propagation.follow_route(route, values, start, masks)
            else:
                # The user's function is called once, and outside the test's loop.
                again = (lambda _: start) if callable(output_relevance) else start_of
                relevance, lines, chosen = deletion.follow_route(
                    test, route, inputs, settings, start, again, masks
                )
            return relevance, jnp.asarray(values[begin]), start, (Account(lines), chosen)

        ends = [last.result] if last else graph.inputs
        parts, output, start, (layers, chosen) = meshes.run_on_mesh(
            run, graph, (leaves, masks), choose_start, begin, ends
        )
        no_target = None if target is None else starts.lacks_target(target, begin.shape, axis)
    relevance = parts[0] if last else jax.tree.unflatten(structure, parts)
    return Explanation(relevance, output, start, layers, no_target, chosen)
