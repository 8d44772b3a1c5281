"""Matrix products, attention, distances and linear algebra."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.elementwise import scaled
from layerkit.interop.aten.random import dropout
from layerkit.interop.aten.reductions import vector_norm
from layerkit.interop.aten.table import Array, translates


@translates("matmul mm bmm mv dot", promotes=True)
def matmul(x: Array, y: Array) -> Array:
    return x @ y


@translates("linear", promotes=True)
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.tensordot(x, weight, (-1, -1))
    return y if bias is None else y + bias


@translates("addmm addmv baddbmm", promotes=True)
def add_product(bias: Array, x: Array, y: Array, *, beta: float, alpha: float) -> Array:
    product = scaled(x @ y, alpha)
    return product + scaled(bias, beta) if beta else product


@translates("bilinear")
def bilinear(x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
    product = jnp.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


@translates("einsum", promotes=True)
def einsum(equation: str, operands: Sequence[Array], *, path: Any) -> Array:
    return jnp.einsum(equation, *operands)


@translates("scaled_dot_product_attention", random_if=lambda q, k, v, mask, rate, _: rate > 0)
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
    logits = query @ keys.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        mask = jnp.tri(logits.shape[-2], logits.shape[-1], dtype=bool)
    if mask is not None and mask.dtype != bool:
        offsets, mask = mask, mask != -jnp.inf
        logits += jnp.where(mask, offsets, 0).astype(logits.dtype)
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min)
    output = dropout(jax.nn.softmax(logits), dropout_rate, True, key=key) @ values
    return output if mask is None else jnp.where(mask.any(-1, keepdims=True), output, 0)


@translates("cdist _cdist_forward")
def distances(x: Array, y: Array, order: float, _: int | None) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], order, [-1])


translates("linalg_inv inverse")(lambda x: jnp.linalg.inv(x))
translates("linalg_det det")(lambda x: jnp.linalg.det(x))
translates("linalg_slogdet slogdet")(lambda x: jnp.linalg.slogdet(x))
translates("linalg_cholesky")(lambda x, *, upper: jnp.linalg.cholesky(x, upper=upper))
translates("linalg_matrix_exp matrix_exp")(lambda x: jax.scipy.linalg.expm(x))


@translates("linalg_solve")
def solve(matrix: Array, x: Array, *, left: bool) -> Array:
    if x.shape == matrix.shape[:-1]:
        return jnp.linalg.solve(matrix, x[..., None])[..., 0]
    return jnp.linalg.solve(matrix, x) if left else jnp.linalg.solve(matrix.mT, x.mT).mT


@translates("linalg_householder_product")
def householder_product(reflectors: Array, scales: Array) -> Array:
    """`H₁ H₂ …` with `Hᵢ = I − τᵢ vᵢ vᵢᵀ`. JAX's own has no derivative."""
    identity = jnp.eye(reflectors.shape[-2], reflectors.shape[-1], dtype=reflectors.dtype)
    vectors = (jnp.tril(reflectors, -1) + identity)[..., : scales.shape[-1]]

    def reflect(product: Array, reflection: Any) -> tuple[Array, None]:
        vector, scale = reflection
        row = scale[..., None, None] * (vector[..., None, :] @ product)
        return product - vector[..., None] * row, None

    reflections = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(scales, -1, 0)
    start = jnp.broadcast_to(identity, reflectors.shape)
    return lax.scan(reflect, start, reflections, reverse=True)[0]
