"""The losses whose decompositions have other slopes than PyTorch's own backward, or no checks."""

from typing import Any

import jax.numpy as jnp

from layerkit.interop.aten import checks
from layerkit.interop.aten.slopes import with_slopes
from layerkit.interop.aten.table import Array, translates

# PyTorch's numbers for `reduction`.
_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _logarithms(x: Array) -> tuple[Array, Array]:
    return jnp.maximum(jnp.log(x), -100), jnp.maximum(jnp.log1p(-x), -100)


def _entropy(x: Array, target: Array) -> Array:
    of_one, of_zero = _logarithms(x)
    return (target - 1) * of_zero - target * of_one


def _entropy_slopes(x: Array, target: Array, _: Array) -> tuple[Array, Array]:
    of_one, of_zero = _logarithms(x)
    return (x - target) / jnp.maximum(x * (1 - x), 1e-12), of_zero - of_one


@translates("binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    """It stays finite at 0 and 1, and so does its gradient."""
    x = checks.probabilities(x, "an input of binary_cross_entropy")
    target = checks.probabilities(target, "a target of binary_cross_entropy")
    losses = with_slopes(_entropy, _entropy_slopes)(x, target)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _of_class(x: Array, labels: Array) -> Array:
    """Each sample's entry for its label. The classes lie along axis 1, if there is a batch."""
    axis = min(x.ndim - 1, 1)
    labels = labels.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return jnp.take_along_axis(x, labels, axis).squeeze(axis)


@translates("nll_loss_forward nll_loss2d_forward")
def negative_log_likelihood(
    x: Array, labels: Array, weights: Array | None, reduction: int, ignored: int, *, result: Any
) -> list[Array]:
    """Returns the loss, and the sum of the weights that count."""
    labels = labels if labels.dtype.itemsize >= 4 else labels.astype(jnp.int32)
    counts = labels != ignored
    classes = x.shape[min(x.ndim - 1, 1)]
    labels = checks.indices_below(classes, jnp.where(counts, labels, 0), "a loss's class label")
    shares = jnp.where(counts, 1 if weights is None else weights[labels], 0).astype(x.dtype)
    losses = -jnp.where(counts, _of_class(x, labels), 0) * shares
    if reduction == _NONE:
        return [losses.reshape(result[0].shape), jnp.zeros(())]
    return [losses.sum() / (shares.sum() if reduction == _MEAN else 1), shares.sum()]


def _hinge(x: Array) -> Array:
    """As in PyTorch's margin losses, NaN counts for nothing."""
    return jnp.where(x > 0, x, 0)


@translates("multi_margin_loss", lifts_scalars=True)
def multi_margin_loss(
    x: Array, labels: Array, order: int, margin: float, weights: Array | None, reduction: int
) -> Array:
    x = jnp.atleast_2d(x)
    labels = checks.indices_below(x.shape[1], labels, "a loss's class label")
    is_other = jnp.arange(x.shape[1], dtype=labels.dtype) != labels[:, None]
    gaps = jnp.where(is_other, margin - _of_class(x, labels)[:, None] + x, 0)
    losses = (_hinge(gaps) ** int(order)).mean(1)
    return _reduced(losses if weights is None else losses * weights[labels], reduction)


@translates("multilabel_margin_loss_forward", lifts_scalars=True)
def multilabel_margin_loss(x: Array, labels: Array, reduction: int) -> list[Array]:
    """A sample's labels end at its first negative one. Also returns which classes are labels."""
    shape, x, labels = x.shape, jnp.atleast_2d(x), jnp.atleast_2d(labels)
    counts = jnp.cumsum(labels < 0, 1) == 0
    labels = checks.indices_below(x.shape[1], jnp.where(labels == -1, 0, labels), "a class label")
    classes = jnp.arange(x.shape[1], dtype=labels.dtype)
    is_label = (counts[:, :, None] & (labels[:, :, None] == classes)).any(1)
    gaps = 1 - jnp.take_along_axis(x, labels, 1)[:, :, None] + x[:, None]
    losses = _hinge(jnp.where(counts[:, :, None] & ~is_label[:, None], gaps, 0)).sum(1).mean(1)
    return [_reduced(losses, reduction), is_label.reshape(shape)]
