"""Dropout and noise. The draws are JAX's, so they match PyTorch's in distribution only."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.interop.aten import checks
from layerkit.interop.aten.activations import leaky_relu
from layerkit.interop.aten.table import Array, Result, moves, translates, widened

# SELU's limit for very negative inputs, to which alpha dropout sets what it drops.
_SELU_SATURATION = -1.7580993408473766


def _is_dropping(x: Any, rate: float, is_training: bool) -> bool:
    return is_training and rate > 0


def _kept(key: Any, rate: float, shape: Any) -> Array:
    return jax.random.bernoulli(key, np.float32(1 - rate), shape)


def _of_whole_channels(x: Array) -> tuple[int, ...]:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@translates("dropout", random_if=_is_dropping, keeps_half=True)
def dropout(x: Array, rate: float, is_training: bool, shape: Any = None, *, key: Any) -> Array:
    if not _is_dropping(x, rate, is_training):
        return x
    if rate == 1:
        return x * 0
    return jnp.where(_kept(key, rate, shape or x.shape), x / (1 - rate), 0)


@translates("native_dropout", random_if=lambda x, rate, mode: mode is not False and rate > 0)
def dropout_and_mask(x: Array, rate: float, is_training: bool | None, *, key: Any) -> list[Array]:
    is_training = is_training is not False
    is_dropping = _is_dropping(x, rate, is_training)
    mask = _kept(key, rate, x.shape) if is_dropping else jnp.ones(x.shape, bool)
    return [dropout(x, rate, is_training, key=key), mask]


@translates("feature_dropout", random_if=_is_dropping, keeps_half=True)
def channel_dropout(x: Array, rate: float, is_training: bool, *, key: Any) -> Array:
    return dropout(x, rate, is_training, _of_whole_channels(x), key=key)


@translates("alpha_dropout", random_if=_is_dropping)
def alpha_dropout(
    x: Array, rate: float, is_training: bool, shape: Any = None, *, key: Any
) -> Array:
    """Keeps a mean of zero and a variance of one (Klambauer et al. 2017)."""
    if not _is_dropping(x, rate, is_training) or rate == 1:
        return dropout(x, rate, is_training, key=key)
    kept = jnp.where(_kept(key, rate, shape or x.shape), x, _SELU_SATURATION)
    return (kept - rate * _SELU_SATURATION) / ((1 - rate) * (1 + rate * _SELU_SATURATION**2)) ** 0.5


@translates("feature_alpha_dropout", random_if=_is_dropping)
def channel_alpha_dropout(x: Array, rate: float, is_training: bool, *, key: Any) -> Array:
    return alpha_dropout(x, rate, is_training, _of_whole_channels(x), key=key)


@translates("rrelu", random_if=lambda x, low, high, is_training, _: is_training)
def rrelu(x: Array, low: float, high: float, is_training: bool, _: Any, *, key: Any) -> Array:
    if not is_training:
        return leaky_relu(x, (low + high) / 2)
    return leaky_relu(x, jax.random.uniform(key, x.shape, x.dtype, low, high))


@translates(
    "rrelu_with_noise_functional",
    random_if=lambda x, noise, low, high, is_training, _: is_training,
)
def rrelu_and_slopes(x: Array, noise: Array, *options: Any, key: Any) -> list[Array]:
    slopes = -rrelu(-jnp.ones_like(x), *options, key=key)
    return [leaky_relu(x, slopes), jnp.where(x > 0, 1, slopes) if options[2] else noise]


@translates("bernoulli")
def bernoulli(x: Array, probability: Any = None, *, key: Any) -> Array:
    probability = x if probability is None else probability
    if isinstance(probability, Array):
        probability = checks.probabilities(probability, "a probability of bernoulli")
    return jax.random.bernoulli(key, probability * 1.0, x.shape)


@translates("multinomial")
def multinomial(weights: Array, count: int, replaces: bool, *, key: Any) -> Array:
    """The winners of a race, in which each class waits an exponential time at its weight's rate."""
    holds = (weights >= 0) & jnp.isfinite(weights) & (weights.sum(-1, keepdims=True) > 0)
    complaint = "multinomial's weights are negative, not finite or all zero. Pass probabilities."
    weights = jax.lax.stop_gradient(checks.provided(holds, weights, complaint))
    if not replaces:
        return jax.lax.top_k(weights / _waits(key, weights.shape, weights.dtype), count)[1]
    waits = _waits(key, (*weights.shape[:-1], count, weights.shape[-1]), weights.dtype)
    return (weights[..., None, :] / waits).argmax(-1)


@moves("rand rand_like")
def rand(_: Any, *, key: Any, result: Result) -> Array:
    return _uniform(key, result, 0, 1)


@moves("uniform")
def uniform(_: Array, low: float, high: float, *, key: Any, result: Result) -> Array:
    return _uniform(key, result, low, high)


def _uniform(key: Any, result: Result, low: float, high: float) -> Array:
    """Rounding must not give `high` itself. As in PyTorch, such a draw becomes `low`."""
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        part = result.update(dtype=jnp.finfo(result.dtype).dtype)
        return jax.lax.complex(*(_uniform(k, part, low, high) for k in jax.random.split(key)))
    draws = jax.random.uniform(key, result.shape, widened(result.dtype), low, high)
    # XLA may skip a cast to a half type, but not this.
    limits = jnp.finfo(result.dtype)
    draws = jax.lax.reduce_precision(draws, limits.nexp, limits.nmant).astype(result.dtype)
    return jnp.where(draws >= high, low, draws)


@translates("randn randn_like")
def randn(_: Any, *, key: Any, result: Result) -> Array:
    return jax.random.normal(key, result.shape, result.dtype)


@translates("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal(mean: Any, deviation: Any, _: Any = None, *, key: Any, result: Result) -> Array:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    if isinstance(deviation, Array):
        complaint = "a deviation of normal is negative or NaN. Pass its absolute value."
        deviation = checks.provided(deviation >= 0, deviation, complaint)
    return jax.lax.stop_gradient(mean + deviation * randn(None, key=key, result=result))


@translates("normal.default normal_functional")
def normal_like(_: Array, mean: float, deviation: float, *, key: Any, result: Result) -> Array:
    return normal(mean, deviation, key=key, result=result)


def _waits(key: Any, shape: Any, dtype: Any) -> Array:
    """Exponential draws, from the middles of the uniform's steps, so that none is zero."""
    return -jnp.log1p(-(jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2))


@moves("exponential")
def exponential(x: Array, rate: float, *, key: Any) -> Array:
    """It is never zero, even in a half type, because `gumbel_softmax` takes its logarithm."""
    draws = _waits(key, x.shape, widened(x.dtype)) / rate
    return jnp.maximum(draws, float(jnp.finfo(x.dtype).tiny))


@translates("geometric")
def geometric(x: Array, probability: float, *, key: Any) -> Array:
    """The number of trials up to the first success."""
    return jnp.ceil(_waits(key, x.shape, np.float32) / -math.log1p(-probability))


@translates("randint.low randint_like.low_dtype")
def randint(*args: Any, key: Any, result: Result) -> Array:
    """Its arguments are two bounds, with a shape after them or a tensor before them."""
    low, high = (each for each in args if isinstance(each, int))
    dtype = result.dtype if result.dtype == np.int64 else np.dtype(np.int32)
    return jax.random.randint(key, result.shape, low, high, dtype)


@translates("randint.default randint_like.default")
def randint_from_zero(*args: Any, key: Any, result: Result) -> Array:
    return randint(0, *args, key=key, result=result)


translates("randperm")(lambda count, *, key: jax.random.permutation(key, count))
