"""How the heads of a Neural Turing Machine address, read and write its memory.

Memory is `(*batch, N, M)`, and the weights of a group of heads are `(*batch, heads, N)`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike

CLIP = 20.0  # On everything that the controller tells a head (Collier and Beel 2018).
NORM_EPSILON = 1e-6  # Under each root of the cosine, so that a zero vector has a gradient.
LOG_EPSILON = 1e-12  # In sharpening, so that a zero weight has one.
SCALARS = 3  # Key strength, interpolation gate and sharpening exponent.
GATE_COLUMN, SHARPENING_COLUMN = 1, 2


class HeadParams(NamedTuple):
    """The weights of all the read heads of `ntm`, or of all its write heads.

    For a memory of `N` rows by `M` columns and shifts from `-R` to `R`, the controller gives
    each head `P` numbers: key strength (1), interpolation gate (1), sharpening (1), key (`M`),
    shift (`2R + 1`), and for a write head erase (`M`) and add (`M`).

    Attributes:
      kernel: `(H, heads, P)`.
      bias: `(heads, P)`.
      initial_logits: `(heads, N)`. Their softmax is where the heads start.
    """

    kernel: Array
    bias: Array
    initial_logits: Array


def columns(reading: HeadParams, writing: HeadParams) -> int:
    """`M`: a write head takes an erase and an add vector more than a read head does."""
    return (writing.kernel.shape[-1] - reading.kernel.shape[-1]) // 2


def addressing_width(columns: int, shift_range: int) -> int:
    """How many numbers address one head: all of a read head's `P`."""
    return SCALARS + columns + 2 * shift_range + 1


def instructions(kernel: Array, bias: Array, hidden: Array, precision: PrecisionLike) -> Array:
    """Numbers for each head, `(*batch, heads, P)`, from the controller's output."""
    raw = jnp.tensordot(hidden, kernel, 1, precision=precision)
    return raw + lax.broadcast_to_rank(bias, raw.ndim)


def clipped(numbers: Array) -> Array:
    return jnp.clip(numbers, -CLIP, CLIP)


def read(memory: Array, weights: Array, precision: PrecisionLike) -> Array:
    """`r = Σ_i w(i)·M(i)` for each head, side by side."""
    vectors = jnp.matmul(weights, memory, precision=precision)
    return lax.collapse(vectors, vectors.ndim - 2)


def write(memory: Array, weights: Array, erase_and_add: Array, precision: PrecisionLike) -> Array:
    """`M(i)·Π_heads (1 - w(i)·e) + Σ_heads w(i)·a`, whatever the order of the heads."""
    erase, add = jnp.split(erase_and_add, 2, axis=-1)
    erase, add = jax.nn.sigmoid(erase), jnp.tanh(add)
    for head in range(weights.shape[-2]):
        memory = memory * (1 - weights[..., head, :, None] * erase[..., head, None, :])
    return memory + jnp.einsum("...hn,...hm->...nm", weights, add, precision=precision)


def address(memory: Array, previous: Array, controls: Array, precision: PrecisionLike) -> Array:
    """The heads' next weights: by content, then interpolation, shift and sharpening."""
    boundaries = [1, 2, SCALARS, SCALARS + memory.shape[-1]]
    strength, gate, sharpness, key, shift = jnp.split(controls, boundaries, axis=-1)

    similarity = _cosine(jnp.tanh(key), memory, precision)
    by_content = jax.nn.softmax(jax.nn.softplus(strength) * similarity)
    gate = jax.nn.sigmoid(gate)
    gated = gate * by_content + (1 - gate) * previous
    shifted = _rotate(gated, jax.nn.softmax(shift))
    return jax.nn.softmax((1 + jax.nn.softplus(sharpness)) * jnp.log(shifted + LOG_EPSILON))


def _cosine(keys: Array, memory: Array, precision: PrecisionLike) -> Array:
    def inverse_norm(vectors: Array) -> Array:
        return lax.rsqrt(jnp.sum(vectors * vectors, axis=-1) + NORM_EPSILON)

    products = jnp.einsum("...hm,...nm->...hn", keys, memory, precision=precision)
    return products * inverse_norm(keys)[..., :, None] * inverse_norm(memory)[..., None, :]


def _rotate(weights: Array, shift: Array) -> Array:
    """The circular convolution `Σ_d s(d)·w(i - d)`, for `d` from `-R` to `R`."""
    reach = shift.shape[-1] // 2
    moves = [
        shift[..., reach + distance, None] * jnp.roll(weights, distance, axis=-1)
        for distance in range(-reach, reach + 1)
    ]
    return sum(moves[1:], moves[0])
