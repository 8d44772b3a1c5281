"""Dropout and noise. The draws are JAX's, so they match PyTorch's in distribution only."""

from typing import Any

import jax
import jax.numpy as jnp

from layerkit.interop.aten.activations import leaky_relu
from layerkit.interop.aten.table import Array, Result, translates

# SELU's limit for very negative inputs, to which alpha dropout sets what it drops.
_SELU_SATURATION = -1.7580993408473766


def _is_dropping(x: Any, rate: float, is_training: bool) -> bool:
    return is_training and rate > 0


def _of_whole_channels(x: Array) -> tuple[int, ...]:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@translates("dropout", random_if=_is_dropping)
def dropout(x: Array, rate: float, is_training: bool, shape: Any = None, *, key: Any) -> Array:
    if not _is_dropping(x, rate, is_training):
        return x
    if rate == 1:
        return jnp.zeros_like(x)
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shape or x.shape), x / (1 - rate), 0)


@translates("feature_dropout", random_if=_is_dropping)
def channel_dropout(x: Array, rate: float, is_training: bool, *, key: Any) -> Array:
    return dropout(x, rate, is_training, _of_whole_channels(x), key=key)


@translates("alpha_dropout", random_if=_is_dropping)
def alpha_dropout(
    x: Array, rate: float, is_training: bool, shape: Any = None, *, key: Any
) -> Array:
    """Keeps a mean of zero and a variance of one (Klambauer et al. 2017)."""
    if not _is_dropping(x, rate, is_training) or rate == 1:
        return dropout(x, rate, is_training, key=key)
    kept = jnp.where(jax.random.bernoulli(key, 1 - rate, shape or x.shape), x, _SELU_SATURATION)
    return (kept - rate * _SELU_SATURATION) / ((1 - rate) * (1 + rate * _SELU_SATURATION**2)) ** 0.5


@translates("feature_alpha_dropout", random_if=_is_dropping)
def channel_alpha_dropout(x: Array, rate: float, is_training: bool, *, key: Any) -> Array:
    return alpha_dropout(x, rate, is_training, _of_whole_channels(x), key=key)


@translates("rrelu", random_if=lambda x, low, high, is_training, _: is_training)
def rrelu(x: Array, low: float, high: float, is_training: bool, _: Any, *, key: Any) -> Array:
    if not is_training:
        return leaky_relu(x, (low + high) / 2)
    return leaky_relu(x, jax.random.uniform(key, x.shape, x.dtype, low, high))


@translates("bernoulli")
def bernoulli(x: Array, probability: Any = None, *, key: Any) -> Array:
    return jax.random.bernoulli(key, x if probability is None else probability, x.shape)


@translates("rand rand_like")
def rand(_: Any, *, key: Any, result: Result) -> Array:
    return jax.random.uniform(key, result.shape, result.dtype)


@translates("uniform")
def uniform(x: Array, low: float, high: float, *, key: Any) -> Array:
    return jax.random.uniform(key, x.shape, x.dtype, low, high)


@translates("randn randn_like")
def randn(_: Any, *, key: Any, result: Result) -> Array:
    return jax.random.normal(key, result.shape, result.dtype)


@translates("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal(mean: Any, deviation: Any, _: Any = None, *, key: Any, result: Result) -> Array:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    return jax.lax.stop_gradient(mean + deviation * randn(None, key=key, result=result))


@translates("normal.default normal_functional")
def normal_like(_: Array, mean: float, deviation: float, *, key: Any, result: Result) -> Array:
    return normal(mean, deviation, key=key, result=result)


@translates("exponential")
def exponential(x: Array, rate: float, *, key: Any) -> Array:
    return jax.random.exponential(key, x.shape, x.dtype) / rate


@translates("randint.low")
def randint(low: int, high: int, shape: Any, *, key: Any) -> Array:
    return jax.random.randint(key, shape, low, high)


translates("randint.default")(lambda high, shape, *, key: randint(0, high, shape, key=key))
translates("randperm")(lambda count, *, key: jax.random.permutation(key, count))
