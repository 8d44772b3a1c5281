"""`rank_rules`: which composite is the most faithful to a model, on its own data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.ordering import order_of, restore_order
from layerkit.relevance import patches
from layerkit.relevance.metrics import embeddings, explained
from layerkit.relevance.metrics.candidates import Candidates, default_for, name_candidates
from layerkit.relevance.metrics.faithfulness import (
    REFERENCES,
    Bind,
    Samples,
    ScaledModel,
    faithfulness,
)
from layerkit.relevance.metrics.results import Ranking
from layerkit.relevance.metrics.shapes import aligned_shape, as_baseline, as_batch
from layerkit.relevance.start import OutputRelevance, weigh

_OP = "rank_rules"


def rank_rules(
    model: Callable[..., jax.Array],
    x: ArrayLike,
    *args: Any,
    candidates: Candidates | None = None,
    target: ArrayLike | None = None,
    output_relevance: OutputRelevance | None = None,
    class_axis: int | None = None,
    centered: bool | None = None,
    start_at: str | None = None,
    patch_size: arguments.Size | None = None,
    baseline: ArrayLike | None = None,
    removable: ArrayLike | None = None,
    references: bool = True,
    batch_size: int | None = None,
    **model_options: Any,
) -> Ranking:
    """Ranks composites by how faithful their maps are to a model. It needs no ground truth.

    Faithfulness is the explained logit with the least relevant patches removed, less that with the
    most relevant removed, averaged over removing 10, 30, 50, 70 and 90% of them. A random order
    scores 0 on average. This function compiles what it runs, so call it outside `jit`.

    Args:
      model: in eval mode. It is called as `model(x, *args, **model_options)`.
      x: `(N, ...)`: volumes, images, signals or token ids. The errors shrink as `N` grows.
      *args: further arguments of the model, such as a mask. Nothing is removed from them.
      candidates: a list of what `explain` takes as `rules`, or a dict that names them. By default
        the usual composites for the model's kinds of layer.
      target: as in `explain`. By default the largest output for the unchanged `x`.
      output_relevance: as in `explain` and `perturbation_curve`.
      class_axis: as in `explain`.
      centered: as in `explain`.
      start_at: as in `explain`.
      patch_size: an int or one for each spatial axis, for patches that span the channels; or one
        for each axis of a sample. By default the least power of two that gives at most 512.
      baseline: what replaces a removed entry, and for token ids the id that does. Broadcasts to
        `x`. By default zero, and for token ids an embedding of zeros.
      removable: has the leading axes of `x`, and is false for what must stay, such as padding.
      references: also score gradient × input, integrated gradients and a random order.
      batch_size: run this many samples at a time, to save memory. Any array among the model's
        arguments whose first axis has length `N` is divided with them.
      **model_options: keyword arguments of the model.

    Examples:
      >>> from layerkit.relevance import Epsilon, Flat
      >>> x, kernel = np.random.default_rng(0).normal(size=(2, 10, 10))
      >>> ranking = rank_rules(lambda x: x @ kernel, x, candidates=[Flat(), Epsilon()])
      >>> list(ranking.candidates)
      ['Epsilon()', 'Flat()']
      >>> ranking.best.dense
      Epsilon(epsilon=1e-06, bias='absorb')
    """
    if isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer) or isinstance(x, jax.core.Tracer):
        raise TypeError(f"{_OP}: it was called under a JAX transformation. Call it outside jit.")
    explained.bind_keywords(rank_rules, model, model_options)
    explained.check_options(_OP, target, output_relevance, centered)
    compared = REFERENCES if arguments.flag(_OP, "references", references) else {}
    data = _checked_input(x)
    count = len(data)
    batch = count if batch_size is None else arguments.integer(_OP, "batch_size", batch_size)
    batch = min(batch, count)
    others, bind = _divide_arguments(model, args, model_options, count if batch < count else None)

    bound, rest = bind([array[:batch] for array in others])
    graph = explained.trace_logits(_OP, bound, data[:batch], rest, start_at)
    if not embeddings.reads_tokens(_OP, graph):
        data = data.astype(arguments.float_type(data))
    patch = patches.patch_shape(_OP, patch_size, graph)
    plan = explained.plan_of(explained.trace_tagged(_OP, bound, data[:batch], rest))
    named = name_candidates(_OP, candidates, plan)

    samples = Samples(np.asarray(data), _baseline(baseline, data), _mask(removable, data), others)
    scaled = ScaledModel(_OP, bind, samples, patch, batch, start_at)
    if (most := scaled.removable.sum(1).max()) < 2:
        raise ValueError(
            f"{_OP}: in patches of {patch}, no sample of shape {data.shape[1:]} has more than "
            f"{most} to remove, so there is no order to judge. Pass a smaller patch_size, or a "
            "wider removable."
        )
    output, logits = map(jnp.asarray, scaled.outputs(scaled.whole))
    if output_relevance is not None:
        weights = explained.given_weights(output_relevance, logits)
    else:
        axis = explained.choose_class_axis(_OP, class_axis, graph, start_at)
        centered = explained.is_centered(centered, graph, axis, start_at)
        weights = explained.target_weights(_OP, target, output, logits, axis, centered)
    start = np.asarray(weigh(weights, logits))
    _check_start(start)

    orders = {name: scaled.relevance(rules, start) for name, rules in named.items()}
    orders |= {name: order(scaled, weights) for name, order in compared.items()}
    scores = {name: faithfulness(scaled, weights, order) for name, order in orders.items()}
    if not any(np.isfinite(scores[name]).all() for name in named):
        raise ValueError(
            f"{_OP}: no candidate has a finite score on every sample. Check that the model's "
            "output stays finite where x is replaced, or pass another baseline."
        )
    names = sorted(scores, key=lambda name: _shortfall(scores[name]))
    ranked = {name: named[name] for name in names if name in named}
    return Ranking({name: scores[name] for name in names}, ranked, default_for(plan), patch)


def _shortfall(scores: np.ndarray) -> float:
    return -scores.mean() if np.isfinite(scores).all() else np.inf


def _checked_input(x: Any) -> jax.Array:
    if isinstance(x, tuple | dict):
        raise TypeError(
            f"{_OP}: x must be one array, got a {type(x).__name__}. Pass the input to remove from "
            "as x, and the model's others after it."
        )
    data = as_batch(_OP, "x", x)
    if not len(data):
        raise ValueError(f"{_OP}: x has shape {data.shape}, with no samples. Pass at least one.")
    return data


def _baseline(baseline: ArrayLike | None, x: jax.Array) -> np.ndarray | None:
    if baseline is None:
        return None
    filler = np.asarray(as_baseline(_OP, baseline, x.shape))
    if jnp.issubdtype(x.dtype, jnp.integer) and not jnp.issubdtype(filler.dtype, jnp.integer):
        raise TypeError(
            f"{_OP}: x holds token ids, but baseline has dtype {filler.dtype}. Pass the id of a "
            "token, or None for an embedding of zeros."
        )
    return np.broadcast_to(filler.astype(x.dtype), x.shape)


def _mask(removable: ArrayLike | None, x: jax.Array) -> np.ndarray:
    mask = np.ones((len(x), 1)) if removable is None else as_batch(_OP, "removable", removable)
    return np.reshape(mask, aligned_shape(_OP, "removable", mask.shape, "x", x.shape)) != 0


def _divide_arguments(
    model: Any, args: tuple[Any, ...], options: dict[str, Any], count: int | None
) -> tuple[list[np.ndarray], Bind]:
    """The arrays that have `count` samples, and the way to put parts of them in their place."""
    if count is None:
        return [], lambda _: (explained.bind_keywords(rank_rules, model, options), args)
    leaves, structure = jax.tree.flatten((args, options), is_leaf=callable)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    divided = {i: np.asarray(leaf) for i, leaf in arrays.items() if leaf.shape[:1] == (count,)}

    def bind(parts: list[Any]) -> tuple[Any, tuple[Any, ...]]:
        given = dict(zip(divided, parts, strict=True))
        filled = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
        own, named = restore_order(jax.tree.unflatten(structure, filled), order_of((args, options)))
        return explained.bind_keywords(rank_rules, model, named), own

    return list(divided.values()), bind


def _check_start(start: np.ndarray) -> None:
    flat = start.reshape(len(start), -1)
    if (broken := np.flatnonzero(~np.isfinite(flat).all(1))).size:
        raise ValueError(
            f"{_OP}: the explained output of sample {broken[0]} is not finite. Check x, the "
            "baseline and the weights for NaN, and token ids for their range."
        )
    if not flat.any():
        raise ValueError(
            f"{_OP}: the explained output is zero for every sample, so there is nothing to "
            "explain. Pass another target, or an output_relevance whose region is not empty."
        )
