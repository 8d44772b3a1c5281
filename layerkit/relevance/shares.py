"""The arithmetic that all rules share: dividing a unit's relevance among its contributions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Array = jax.Array
Linear = Callable[[Array, Array], Array]

# Masks are -inf, the least float, -1e9 or -1e4. No real logit comes near.
MASKED_BELOW = -5e3


@dataclasses.dataclass(frozen=True, eq=False)
class LayerMap:
    """A layer's bilinear map, with what the engine knows that can spare a rule a pass.

    Attributes:
      function: the map itself.
      nonnegative_input: no entry of the layer's input is negative.
      output: `function(x, kernel) + bias`, if the forward pass left it in the right type.
      is_rectified: only the units whose output is positive have any relevance.
    """

    function: Linear
    nonnegative_input: bool = False
    output: Array | None = None
    is_rectified: bool = False

    def __call__(self, x: Array, kernel: Array) -> Array:
        return self.function(x, kernel)


def positive(array: Array) -> Array:
    return jax.nn.relu(array)


def negative(array: Array) -> Array:
    return -jax.nn.relu(-array)


def stabilized_ratio(relevance: Array, total: Array, epsilon: ArrayLike) -> Array:
    """`relevance / (total + ε·sign(total))` with `sign(0) = 1`, and 0 where that divides by 0."""
    epsilon = jnp.asarray(epsilon, total.dtype)
    divisor = total + jnp.where(total < 0, -epsilon, epsilon)
    return jnp.where(divisor == 0, 0, relevance / jnp.where(divisor == 0, 1, divisor))


def unbroadcast(relevance: Array, shape: tuple[int, ...]) -> Array:
    """Sums the relevance of all the copies that broadcasting made of an array of `shape`."""
    padded = (1,) * (relevance.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != relevance.shape[axis])
    return (relevance.sum(axes) if axes else relevance).reshape(shape)


class Contributions(NamedTuple):
    """The contributions `n_ij` of inputs to units, which are never formed.

    Attributes:
      total: `Σ_i n_ij`, for each unit.
      weigh: maps `s` to `Σ_j n_ij·s_j`, for each input.
    """

    total: Array
    weigh: Callable[[Array], Array]


def contributions(linear: Linear, terms: Sequence[tuple[Array, Array]]) -> Contributions:
    """`n_ij = Σ x_i·w_ij` over the `(x, w)` in `terms`, for one pass each way for each term."""

    def total(inputs: list[Array]) -> Array:
        first, *others = (linear(x, kernel) for x, (_, kernel) in zip(inputs, terms, strict=True))
        return sum(others, first)

    inputs = [x for x, _ in terms]
    output, transpose = jax.vjp(total, inputs)

    def weigh(ratio: Array) -> Array:
        (gradients,) = transpose(ratio.astype(output.dtype))
        first, *others = (x * gradient for x, gradient in zip(inputs, gradients, strict=True))
        return sum(others, first)

    return Contributions(output, weigh)


def by_input_sign(
    linear: Linear, x: Array, for_positive: Array, for_negative: Array
) -> Contributions:
    """The contributions when positive inputs meet one kernel, and negative inputs another."""
    if isinstance(linear, LayerMap) and linear.nonnegative_input:
        return contributions(linear, [(x, for_positive)])
    return contributions(linear, [(positive(x), for_positive), (negative(x), for_negative)])


def magnitudes(linear: Linear, x: Array, kernel: Array) -> Contributions:
    """The contributions' absolute values."""
    is_nonnegative = isinstance(linear, LayerMap) and linear.nonnegative_input
    return contributions(linear, [(x if is_nonnegative else jnp.abs(x), jnp.abs(kernel))])


def spread_evenly(linear: Linear, x: Array, kernel: Array, relevance: Array) -> Array:
    """Gives each of a unit's inputs the same part of its relevance, and the padding none."""
    counts = contributions(linear, [(jnp.ones_like(x), jnp.ones_like(kernel))])
    # The counts are whole numbers, even where a fast convolution only comes close to them.
    return counts.weigh(stabilized_ratio(relevance, jnp.round(counts.total), 0.0))
