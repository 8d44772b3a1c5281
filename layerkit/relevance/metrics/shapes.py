"""Checks that the arrays of a metric fit each other."""

import math

import jax
import numpy as np
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.relevance.patches import Shape


def as_batch(op: str, name: str, value: ArrayLike) -> jax.Array:
    array = arguments.as_array(op, name, value)
    if array.ndim < 2 or math.prod(array.shape[1:]) == 0:
        raise ValueError(
            f"{op}: {name} has shape {array.shape}, but must be a batch (N, ...) of samples with "
            f"entries. For one sample, pass {name}[None]."
        )
    return array


def aligned_shape(op: str, name: str, shape: Shape, other: str, full: Shape) -> Shape:
    """`shape` at the rank of `full`, whose leading axes it must have, or else axes of size 1."""
    fits = all(size in (1, whole) for size, whole in zip(shape, full, strict=False))
    if len(shape) > len(full) or shape[0] != full[0] or not fits:
        raise ValueError(
            f"{op}: {name} has shape {shape}, but {other} has {full}. Give {name} that shape, "
            "or its leading axes. An axis of channels may have size 1."
        )
    return shape + (1,) * (len(full) - len(shape))


def as_baseline(op: str, baseline: ArrayLike, shape: Shape) -> jax.Array:
    """`baseline` at the rank of `shape`, to which it must broadcast."""
    filler = arguments.as_array(op, "baseline", baseline)
    try:
        np.broadcast_to(np.broadcast_to(False, filler.shape), shape)
    except ValueError as error:
        raise ValueError(
            f"{op}: baseline has shape {filler.shape}, which does not broadcast to x's "
            f"{shape}. Pass a number, or an array shaped like x."
        ) from error
    return filler.reshape((1,) * (len(shape) - filler.ndim) + filler.shape)
