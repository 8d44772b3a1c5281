"""What happens to the output as the input is replaced, in the order of its relevance."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.capture import capture
from layerkit.relevance import patches
from layerkit.relevance.metrics import explained
from layerkit.relevance.metrics.shapes import aligned_shape, as_baseline, as_batch
from layerkit.relevance.start import OutputRelevance

Array = jax.Array


def perturbation_curve(
    model: Callable[..., Array],
    x: ArrayLike,
    relevance: ArrayLike,
    *args: Any,
    target: ArrayLike | None = None,
    output_relevance: OutputRelevance | None = None,
    steps: int = 20,
    fraction: float = 1.0,
    patch_size: arguments.Size | None = None,
    baseline: ArrayLike = 0,
    order: Literal["most_first", "least_first"] = "most_first",
    class_axis: int | None = None,
    centered: bool | None = None,
    start_at: str | None = None,
    **model_options: Any,
) -> Array:
    """The target's output as ever more of the input is replaced (Samek et al. 2017).

    If the relevance is right, the output falls fast when the most relevant entries go first.

    Args:
      model: in eval mode. It is called as `model(x, *args, **model_options)`, and returns
        `(N, ..., classes)`. Further axes are summed.
      x: `(N, ...)`.
      relevance: has the leading axes of `x`, and ranks its entries. Sum it over the channels to
        replace whole pixels; if those come first, with `keepdims=True`.
      *args: further arguments of the model.
      target: as in `explain`. By default the largest output for the unchanged `x`.
      output_relevance: as in `explain`, in place of `target`. The curve then follows the sum of the
        logits, each weighted so that for the unchanged `x` it is its starting relevance.
      steps: how many times to replace more.
      fraction: how much of the input has been replaced after the last step.
      patch_size: replace whole patches, ranked by the sum of their relevance. It is an int or one
        for each spatial axis, for patches that span the channels; or one for each axis of a sample.
      baseline: what replaces an entry, such as a blurred image or a mask token. Broadcasts to `x`.
      order: which entries go first.
      class_axis: as in `explain`.
      centered: follow the target's logit less the mean logit. By default that is done for the
        logits over a vocabulary. A softmax's probability needs no centring.
      start_at: as in `explain`: follow a hidden layer's output.
      **model_options: keyword arguments of the model.

    Returns:
      `(N, steps + 1)`, from the output for the unchanged `x` on. Relevance that holds a NaN has no
      order, and its sample's curve is NaN.

    Examples:
      >>> x = jnp.array([[1.0, 5.0, 2.0]])
      >>> perturbation_curve(lambda x: x.sum(1, keepdims=True), x, x, steps=3).tolist()
      [[8.0, 3.0, 1.0, 0.0]]
    """
    op = "perturbation_curve"
    data, scores = arguments.as_array(op, "x", x), as_batch(op, "relevance", relevance)
    steps = arguments.integer(op, "steps", steps)
    fraction = arguments.real(op, "fraction", fraction, minimum=0, maximum=1)
    if order not in ("most_first", "least_first"):
        raise ValueError(f"{op}: unknown order {order!r}. Pass 'most_first' or 'least_first'.")
    explained.check_options(op, target, output_relevance, centered)
    scores = scores.reshape(aligned_shape(op, "relevance", scores.shape, "x", data.shape))
    filler = as_baseline(op, baseline, data.shape)
    with jax.numpy_dtype_promotion("standard"):
        data = data.astype(jnp.result_type(filler, data))
        filler = filler.astype(data.dtype)

    model = explained.bind_keywords(perturbation_curve, model, model_options)
    captured = capture(model, args)
    output = jax.eval_shape(captured.call, captured.arrays, data)
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{op}: the model must return one array (N, ..., classes), got the shapes "
            f"{jax.tree.map(jnp.shape, output)}. Choose one with a lambda."
        )
    graph = explained.trace_logits(op, model, data, args, start_at)

    patch = (1,) * (data.ndim - 1)
    if patch_size is not None:
        patch = patches.patch_shape(op, patch_size, graph)
        scores = patches.pool(scores.astype(arguments.accumulator_type(scores.dtype)), patch)
    flat = jax.lax.collapse(scores, 1)
    ranks = flat.argsort(1, descending=order == "most_first").argsort(1).reshape(scores.shape)
    counts = jnp.array([round(flat.shape[1] * fraction * k / steps) for k in range(steps + 1)])

    if output_relevance is None:
        axis = explained.choose_class_axis(op, class_axis, graph, start_at)
        if graph.outputs[1] is graph.outputs[0]:
            centered = explained.is_centered(centered, graph, axis, start_at)

    def run(x: Array) -> Array:
        if output_relevance is None and start_at is None and not centered:
            return captured.call(captured.arrays, x)
        return explained.run(graph, [x])[1]

    # As a loop of one step it is compiled, as the other steps are, and not run op by op.
    whole = jax.lax.map(run, data[None])[0]
    if output_relevance is not None:
        weights = explained.given_weights(output_relevance, whole)
    else:
        weights = explained.target_weights(op, target, whole, whole, axis, bool(centered))

    def point(count: Array) -> Array:
        replaced = patches.spread(ranks < count, patch, data.shape)
        return explained.weighted_sum(weights, run(jnp.where(replaced, filler, data)))

    first = explained.weighted_sum(weights, whole)
    curve = jnp.concatenate([first[None], jax.lax.map(point, counts[1:])]).T.astype(whole.dtype)
    return jnp.where(jnp.isnan(flat).any(1, keepdims=True), jnp.nan, curve)


def perturbation_area(curve: ArrayLike) -> Array:
    """The area over a perturbation curve, `mean_k(curve[0] − curve[k])` (Samek et al. 2017).

    Higher is better for the order `"most_first"`, and lower for `"least_first"`.

    Examples:
      >>> perturbation_area(jnp.array([[8.0, 3.0, 1.0, 0.0]])).tolist()
      [5.0]
    """
    points = arguments.as_array("perturbation_area", "curve", curve)
    if points.ndim == 0 or points.shape[-1] == 0:
        raise ValueError(
            f"perturbation_area: curve has shape {points.shape}, with no points. "
            "Pass what perturbation_curve returns."
        )
    return (points[..., :1] - points).mean(-1)
