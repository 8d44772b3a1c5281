"""Scores for an explanation. Each takes a batch, and returns a result for each sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.capture import capture
from layerkit.relevance.engine import channels, grouping
from layerkit.relevance.engine.model import trace
from layerkit.relevance.start import check_class_axis, target_mask

Array = jax.Array


def perturbation_curve(
    model: Callable[..., Array],
    x: ArrayLike,
    relevance: ArrayLike,
    *args: Any,
    target: ArrayLike | None = None,
    steps: int = 20,
    fraction: float = 1.0,
    baseline: ArrayLike = 0,
    order: Literal["most_first", "least_first"] = "most_first",
    class_axis: int | None = None,
) -> Array:
    """The target's output as ever more of the input is replaced (Samek et al. 2017).

    If the relevance is right, the output falls fast when the most relevant entries go first.

    Args:
      model: in eval mode. It is called as `model(x, *args)`, and returns `(N, ..., classes)`.
        Further axes are summed.
      x: `(N, ...)`.
      relevance: has the leading axes of `x`, and ranks its entries. Sum it over the channels to
        replace whole pixels.
      *args: further arguments of the model.
      target: as in `explain`. By default the largest output for the unchanged `x`.
      steps: how many times to replace more.
      fraction: how much of the input has been replaced after the last step.
      baseline: what replaces an entry, such as a blurred image or a mask token. Broadcasts to `x`.
      order: which entries go first.
      class_axis: as in `explain`.

    Returns:
      `(N, steps + 1)`, from the output for the unchanged `x` on. Relevance that holds a NaN has no
      order, and its sample's curve is NaN.

    Examples:
      >>> x = jnp.array([[1.0, 5.0, 2.0]])
      >>> perturbation_curve(lambda x: x.sum(1, keepdims=True), x, x, steps=3).tolist()
      [[8.0, 3.0, 1.0, 0.0]]
    """
    op = "perturbation_curve"
    data, scores = arguments.as_array(op, "x", x), _as_batch(op, "relevance", relevance)
    steps = arguments.integer(op, "steps", steps)
    fraction = arguments.real(op, "fraction", fraction, minimum=0, maximum=1)
    if order not in ("most_first", "least_first"):
        raise ValueError(f"{op}: unknown order {order!r}. Pass 'most_first' or 'least_first'.")
    shape = _aligned_shape(op, "relevance", scores.shape, "x", data.shape)
    filler = arguments.as_array(op, "baseline", baseline)
    try:
        filler = jnp.broadcast_to(filler, data.shape)
    except ValueError as error:
        raise ValueError(
            f"{op}: baseline has shape {filler.shape}, which does not broadcast to x's "
            f"{data.shape}. Pass a number, or an array shaped like x."
        ) from error

    flat = jax.lax.collapse(scores, 1)
    ranks = flat.argsort(1, descending=order == "most_first").argsort(1).reshape(shape)
    counts = jnp.array([round(flat.shape[1] * fraction * k / steps) for k in range(steps + 1)])
    captured = capture(model, args)

    def run(count: Array) -> Array:
        with jax.numpy_dtype_promotion("standard"):
            perturbed = jnp.where(ranks < count, filler, data)
        return captured.call(captured.arrays, perturbed)

    outputs = jax.lax.map(run, counts)
    if not isinstance(outputs, Array) or outputs.ndim < 3 or outputs.shape[1] != len(data):
        shapes = jax.tree.map(lambda leaf: leaf.shape[1:], outputs)
        raise ValueError(
            f"{op}: the model must return one array (N, ..., classes) with N = {len(data)}, got "
            f"{shapes}. For one score for each sample, make it return y[:, None]."
        )
    graph = trace(model, data, args)
    grouping.tag_model(op, graph)
    if class_axis is None:
        class_axis = channels.class_axis(graph)
    axis = check_class_axis(op, class_axis, outputs.shape[1:])
    chosen = target_mask(op, target, outputs[0], outputs[0], axis)
    curve = jnp.where(chosen[None], outputs, 0).sum(range(2, outputs.ndim)).T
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


def relevance_mass(relevance: ArrayLike, mask: ArrayLike) -> Array:
    """The part of the positive relevance that lies inside a mask (Arras et al. 2022).

    It is 0 for a sample with no positive relevance.

    Args:
      relevance: `(N, ...)`.
      mask: has the leading axes of `relevance`, which is first summed over the others (channels).

    Examples:
      >>> relevance_mass(jnp.array([[3.0, 1.0, -5.0]]), jnp.array([[True, False, False]])).tolist()
      [0.75]
    """
    scores, inside = _pooled("relevance_mass", relevance, mask)
    positive, axes = jax.nn.relu(scores), range(1, scores.ndim)
    total = positive.sum(axes)
    return jnp.where(inside, positive, 0).sum(axes) / jnp.where(total == 0, 1, total)


def pointing_game(
    relevance: ArrayLike,
    mask: ArrayLike,
    *,
    tolerance: float = 0,
    spacing: Sequence[float] | None = None,
) -> Array:
    """Whether the relevance peaks inside a mask, or near it (Zhang et al. 2018).

    The first of equal peaks counts. Relevance that is constant, or holds a NaN, misses.

    Args:
      relevance: `(N, ...)`.
      mask: has the leading axes of `relevance`, which is first summed over the others (channels).
      tolerance: the greatest Euclidean distance from the peak to the mask that is still a hit.
      spacing: a voxel's size along each of the mask's axes after the first. By default 1.

    Examples:
      >>> relevance, mask = jnp.array([[0.0, 1.0, 7.0]]), jnp.array([[True, False, False]])
      >>> [pointing_game(relevance, mask, tolerance=t).item() for t in (1, 2)]
      [False, True]
    """
    op = "pointing_game"
    scores, inside = _pooled(op, relevance, mask)
    tolerance = arguments.real(op, "tolerance", tolerance, minimum=0)
    grid = jnp.shape(mask)[1:]
    sizes = (1.0,) * len(grid) if spacing is None else spacing
    if not arguments.is_sequence(sizes) or len(sizes) != len(grid):
        raise ValueError(
            f"{op}: spacing is {spacing!r}, but mask has {len(grid)} axes after the batch axis. "
            "Pass one size for each."
        )
    steps = [arguments.real(op, "spacing", size, minimum=0) for size in sizes]

    def hits(scores: Array, inside: Array) -> Array:
        peak = jnp.unravel_index(scores.argmax(), grid)
        offsets = zip(jnp.indices(grid, sparse=True), peak, steps, strict=True)
        squared = sum(((position - at).astype(float) * step) ** 2 for position, at, step in offsets)
        near = jnp.any(inside.reshape(grid) & (squared <= tolerance**2 * (1 + 1e-6)))
        return near & (scores.max() > scores.min()) & ~jnp.isnan(scores).any()

    return jax.vmap(hits)(scores, inside)


def _as_batch(op: str, name: str, value: ArrayLike) -> Array:
    array = arguments.as_array(op, name, value)
    if array.ndim < 2 or math.prod(array.shape[1:]) == 0:
        raise ValueError(
            f"{op}: {name} has shape {array.shape}, but must be a batch (N, ...) of samples with "
            f"entries. For one sample, pass {name}[None]."
        )
    return array


def _aligned_shape(
    op: str, name: str, shape: tuple[int, ...], other: str, full: tuple[int, ...]
) -> tuple[int, ...]:
    """`shape` at the rank of `full`, whose leading axes it must have."""
    leading = shape
    while len(leading) > 1 and leading[-1] == 1:
        leading = leading[:-1]
    if len(shape) > len(full) or leading != full[: len(leading)]:
        raise ValueError(
            f"{op}: {name} has shape {shape}, but {other} has {full}. Give {name} that shape, "
            "or its leading axes."
        )
    return shape + (1,) * (len(full) - len(shape))


def _pooled(op: str, relevance: ArrayLike, mask: ArrayLike) -> tuple[Array, Array]:
    scores, inside = _as_batch(op, "relevance", relevance), _as_batch(op, "mask", mask)
    shape = _aligned_shape(op, "mask", inside.shape, "relevance", scores.shape)
    with jax.numpy_dtype_promotion("standard"):
        scores = scores.astype(arguments.accumulator_type(arguments.float_type(scores)))
    channels = [axis for axis, size in enumerate(shape) if size != scores.shape[axis]]
    return scores.sum(channels, keepdims=True), inside.reshape(shape).astype(bool)
