"""Attention in the plainest JAX.

Queries, keys and values are `(*batch, D)` with a further axis of tokens at `token_axis`. An edit's
operands are `(*batch, queries, keys)`. All but the queries may have size 1 along any batch axis,
which is how heads share their keys, and an edit's operands along the last two as well.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from layerkit._core.dispatch import Backend

Array = jax.Array
# For each edit, its one or two arrays.
Operands = tuple[tuple[Array, ...], ...]


class Edit(NamedTuple):
    """One thing that is done to the scores, or to the weights. A hidden entry becomes `fill`.

    `"add"` takes a bias, and `"mask"` booleans. `"order"` takes an integer for each query and one
    for each key, and hides a key whose integer is the greater: so causality needs no matrix.
    """

    kind: Literal["add", "mask", "order"]
    fill: float = 0.0


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    token_axis: int
    # Before the softmax, and after it. The later ones are masks that fill with zero.
    of_scores: tuple[Edit, ...]
    of_weights: tuple[Edit, ...]
    backend: Backend


def _edited(x: Array, edits: Sequence[Edit], operands: Operands) -> Array:
    for edit, (first, *others) in zip(edits, operands, strict=True):
        if edit.kind == "add":
            x = x + first
        else:
            x = jnp.where(first >= others[0] if others else first, x, edit.fill)
    return x


def attention(spec: AttentionSpec, q: Array, k: Array, v: Array, operands: Operands) -> Array:
    """`edited(softmax(edited(q kᵀ))) v`."""
    q, k, v = (jnp.moveaxis(x, spec.token_axis, -2) for x in (q, k, v))
    count = len(spec.of_scores)
    scores = _edited(q @ k.mT, spec.of_scores, operands[:count])
    weights = _edited(jax.nn.softmax(scores), spec.of_weights, operands[count:])
    return jnp.moveaxis(weights @ v, -2, spec.token_axis)


def forward(spec: AttentionSpec, *inputs: Any) -> tuple[Array, Array]:
    """Also room for the two statistics of each row that the kernels save."""
    y = attention(spec, *inputs)
    return y, jnp.zeros_like(y, shape=(*y.shape[:-1], 2))


def backward(
    described: tuple[AttentionSpec, tuple[int, ...]], inputs: Any, _: Any, dy: Array
) -> tuple[Array, ...]:
    """The gradients of the queries, keys and values, and of the biases at the given indices."""
    (spec, wanted), (q, k, v, operands) = described, inputs

    def of_some(q: Array, k: Array, v: Array, *biases: Array) -> Array:
        given = dict(zip(wanted, zip(biases), strict=True))
        return attention(spec, q, k, v, tuple(map(given.get, range(len(operands)), operands)))

    biases = (operands[index][0] for index in wanted)
    return jax.vjp(of_some, q, k, v, *biases)[1](dy)
