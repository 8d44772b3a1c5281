"""Cuts patches from an array, and adds the model's outputs to a weighted sum.

Each function reshapes, pads and crops inside its own compilation, so that no volume is copied.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit._core import arguments
from layerkit._core.autodiff import vary_together
from layerkit._core.sharding import partitioned
from layerkit._patches.planning import Batch, Weights, margin

Array = jax.Array
Shape = tuple[int, ...]


@functools.partial(jax.jit, static_argnums=2)
def cut(x: Array, corners: Array, patch: Shape) -> Array:
    def slices(extent: Shape, x: Array, corners: Array) -> Array:
        samples = lax.collapse(x[None], 0, -len(extent))
        return lax.map(lambda corner: lax.dynamic_slice(samples, corner, (1, *extent))[0], corners)

    extent = tuple(map(min, patch, x.shape[-len(patch) :]))
    patches = partitioned(slices, extent, x, corners, keeps_batch=False)
    return jnp.pad(patches, [(0, 0), *map(margin, patch, extent)])


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def zeros(shape: Shape, outputs: Array) -> Array:
    """A sum to add `outputs` to, which lies on the same devices."""

    def make(shape: Shape, outputs: Array) -> Array:
        wide = arguments.accumulator_type(outputs.dtype)
        return vary_together((jnp.zeros(shape, wide), outputs))[0]

    return partitioned(make, shape, outputs, keeps_batch=False)


@functools.partial(jax.jit, donate_argnums=0)
def add(total: Array, outputs: Array, batch: Batch, weights: Weights) -> Array:
    """Adds a batch of outputs to `total`, in place."""

    def add_all(total: Array, outputs: Array, batch: Batch, weights: Weights) -> Array:
        patch, sample = outputs.shape[1:], total.shape[1 - outputs.ndim :]
        margins = zip(patch, map(margin, patch, sample), strict=True)
        inside = [slice(low, length - high) for length, (low, high) in margins]

        def add_one(total: Array, entry: tuple[Array, Batch]) -> tuple[Array, None]:
            output, (corner, counts) = entry
            share = _weight(weights, corner[1:], total.dtype) * output[*inside].astype(total.dtype)
            return _add_at(total, jnp.where(counts, share, 0)[None], corner), None

        samples, _ = lax.scan(add_one, total.reshape(-1, *sample), (outputs, batch))
        return samples.reshape(total.shape)

    return _partitioned(add_all, total, outputs, batch, weights)


@functools.partial(jax.jit, donate_argnums=0)
def divide_by_weights(total: Array, corners: Array, weights: Weights) -> Array:
    """Divides `total` in place by the summed weights of one sample's patches, at `corners`."""

    def divide(total: Array, corners: Array, weights: Weights) -> Array:
        def add_one(so_far: Array, corner: Array) -> tuple[Array, None]:
            return _add_at(so_far, _weight(weights, corner, total.dtype), corner), None

        empty = jnp.zeros(tuple(map(len, weights.totals)), total.dtype)
        return total / lax.broadcast_to_rank(lax.scan(add_one, empty, corners)[0], total.ndim)

    return _partitioned(divide, total, corners, weights)


def _weight(weights: Weights, corner: Array, dtype: Any) -> Array:
    factors = (
        profile / lax.dynamic_slice_in_dim(total, start, len(profile))
        for profile, total, start in zip(weights.profiles, weights.totals, corner, strict=True)
    )
    product = functools.reduce(jnp.multiply, jnp.meshgrid(*factors, indexing="ij", sparse=True))
    return jnp.maximum(product, weights.least).astype(dtype)


def _add_at(total: Array, part: Array, corner: Array) -> Array:
    so_far = lax.dynamic_slice(total, corner, part.shape)
    return lax.dynamic_update_slice(total, so_far + part, corner)


def _partitioned(function: Any, *trees: Any) -> Array:
    leaves, tree = jax.tree.flatten(trees)
    return partitioned(
        lambda _, *leaves: function(*jax.tree.unflatten(tree, leaves)),
        None,
        *leaves,
        keeps_batch=False,
    )
