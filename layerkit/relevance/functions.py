"""`explain`: trace the model, group its equations into layers, and pass relevance back."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.relevance import start as starts
from layerkit.relevance.composites import Composite, as_composite, default_composite
from layerkit.relevance.engine import assignment, channels, forward, grouping, meshes, propagation
from layerkit.relevance.engine.model import trace
from layerkit.relevance.explanation import Account, Explanation
from layerkit.relevance.rules import Rule


def explain(
    model: Callable[..., jax.Array],
    x: Any,
    *args: Any,
    target: ArrayLike | None = None,
    output_relevance: starts.OutputRelevance | None = None,
    rules: Composite | Rule | None = None,
    class_axis: int | None = None,
    centered: bool = False,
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
      rules: a `Composite`, or one rule for every weighted layer. By default `epsilon_plus()`,
        with `dense=Gamma(0.25), last=Epsilon()` for a model with attention, and with
        `conv=Gamma(0.25)` for a convolutional one with instance, group or layer norms.
      class_axis: the axis that `target` indexes. By default the last, unless the output comes from
        a convolution whose channels lie on another.
      centered: start from the target's logit less the mean logit. A language model needs that: its
        logits share a large offset, which says nothing about any word.

    Raises:
      ValueError: if relevance reaches an operation with no rule, or the model is in training mode.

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
    given = as_composite("explain", rules)
    x = jax.tree.map(lambda leaf: arguments.as_array("explain", "x", leaf), x)
    leaves, structure = jax.tree.flatten(x)
    if not leaves:
        raise TypeError(f"explain: x is {x!r}, which holds no array. Pass the model's input.")

    graph = trace(model, x, args)
    shape = graph.outputs[0].shape
    # The model has been traced under the user's settings. They do not bind the rules' arithmetic.
    with jax.numpy_dtype_promotion("standard"), jax.debug_infs(False):
        dtype = arguments.accumulator_type(jnp.result_type(*leaves, graph.outputs[0].dtype))
        composite = given or default_composite()
        grouping.tag_model("explain", graph)
        if class_axis is None:
            axis = channels.class_axis(graph)
        else:
            axis = starts.check_class_axis("explain", class_axis, shape)

        def choose_start(output: jax.Array, logits: jax.Array) -> jax.Array:
            if output_relevance is not None:
                return starts.given_start(output_relevance, logits, dtype)
            chosen = starts.target_mask("explain", target, output, logits, axis)
            return starts.target_start(chosen, logits, axis, centered)

        def run(inputs: Sequence[jax.Array], choose_start: meshes.Start) -> tuple[Any, ...]:
            plan = grouping.group_model(graph, composite)
            settings = forward.Settings(dtype, assignment.assign(plan, given), composite.stabilizer)
            if output_relevance is None:
                starts.check_unambiguous("explain", shape, x)
            values = forward.Values(graph, inputs, settings)
            output = jnp.asarray(values[graph.outputs[0]])
            start = choose_start(output, values.widened(graph.outputs[1]))
            relevance, account = propagation.propagate(plan, values, [start], graph.inputs)
            return list(relevance), output, start, Account(account)

        relevance, output, start, account = meshes.run_on_mesh(run, graph, leaves, choose_start)
        no_target = None if target is None else starts.lacks_target(target, shape, axis)
    return Explanation(jax.tree.unflatten(structure, relevance), output, start, account, no_target)
