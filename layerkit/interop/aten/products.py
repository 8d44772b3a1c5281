"""Matrix products, attention and distances. XLA sums the products of half types in float32."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.interop.aten.elementwise import scaled
from layerkit.interop.aten.random import dropout
from layerkit.interop.aten.reductions import vector_norm
from layerkit.interop.aten.slopes import scale_gradient
from layerkit.interop.aten.table import Array, translates, widened


@translates("matmul mm bmm mv dot", promotes=True, keeps_half=True)
def matmul(x: Array, y: Array) -> Array:
    return x @ y


@translates("linear", promotes=True, keeps_half=True)
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.tensordot(x, weight, (-1, -1))
    return y if bias is None else y + bias


def _wide_product(x: Array, y: Array) -> Array:
    """In float32 at least, since a scale may follow that brings it into a half type's range."""
    return jnp.matmul(x, y, preferred_element_type=widened(x.dtype))


def _scaled_sum(product: Array, bias: Array, alpha: float, beta: float) -> Array:
    product = scaled(product, alpha)
    return product + scaled(bias.astype(product.dtype), beta) if beta else product


@translates("addmm addmv baddbmm", promotes=True, keeps_half=True)
def add_product(bias: Array, x: Array, y: Array, *, beta: float, alpha: float) -> Array:
    return _scaled_sum(x @ y if alpha == 1 == beta else _wide_product(x, y), bias, alpha, beta)


@translates("addbmm", promotes=True)
def add_products(bias: Array, x: Array, y: Array, *, beta: float, alpha: float) -> Array:
    return _scaled_sum(jnp.tensordot(x, y, ((0, 2), (0, 1))), bias, alpha, beta)


@translates("bilinear")
def bilinear(x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
    product = jnp.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


@translates("einsum", promotes=True, keeps_half=True)
def einsum(equation: str, operands: Sequence[Array], *, path: Any) -> Array:
    return jnp.einsum(equation, *operands)


@translates(
    "scaled_dot_product_attention",
    random_if=lambda q, k, v, mask, rate, _: rate > 0,
    keeps_half=True,
)
def attention(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    dropout_rate: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    key: Any,
) -> Array:
    """A query that may see no key gives zeros."""
    if enable_gqa:
        keys, values = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    logits = _wide_product(query, keys.mT) * scale
    if mask is not None and mask.dtype != bool:
        offsets, mask = mask, mask != -jnp.inf
        logits += jnp.where(mask, offsets, 0).astype(logits.dtype)
    # Under causality alone every query sees the first key.
    may_be_blind = mask is not None
    if is_causal:
        is_past = jnp.tri(logits.shape[-2], logits.shape[-1], dtype=bool)
        mask = is_past if mask is None else mask & is_past
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min)
    weights = dropout(jax.nn.softmax(logits), dropout_rate, True, key=key)
    output = weights.astype(values.dtype) @ values
    if mask is None or not may_be_blind:
        return output
    return jnp.where(mask.any(-1, keepdims=True), output, 0)


def _lengths(differences: Array, order: float) -> Array:
    lengths = vector_norm(differences, order, [-1])
    if order != math.inf:
        return lengths
    # Equal extremes share the gradient of a norm, but each gets the whole of a distance's.
    ties = (jnp.abs(differences) == lengths[..., None]).sum(-1)
    return scale_gradient(lengths, ties.astype(lengths.dtype))


@translates("cdist _cdist_forward")
def distances(x: Array, y: Array, order: float, _: int | None) -> Array:
    return _lengths(x[..., :, None, :] - y[..., None, :, :], order)


@translates("pdist _pdist_forward")
def pairwise_distances(x: Array, order: float) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return _lengths(x[first] - x[second], order)
