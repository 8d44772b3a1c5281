"""Batch, instance, group, layer and RMS norm."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from layerkit._core.arguments import accumulator_type
from layerkit.interop.aten.table import Array, translates
from layerkit.norm import batch_norm_inference, batch_norm_train, group_norm

Optional = Array | None


def _running_statistics(
    x: Any, scale: Any, bias: Any, mean: Any, var: Any, is_training: bool, *_: Any
) -> tuple[int, ...]:
    return (3, 4) if is_training and mean is not None else ()


def _moved(running: Array, batch: Array, momentum: float) -> Array:
    return lax.stop_gradient((1 - momentum) * running + momentum * batch)


@translates("batch_norm", updates=_running_statistics)
def batch_norm(
    x: Array,
    scale: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    is_training: bool,
    momentum: float,
    epsilon: float,
    _: bool = False,
) -> tuple[Array, ...]:
    x = jnp.moveaxis(x, 1, -1)
    if not is_training:
        y = batch_norm_inference(x, running_mean, running_var, scale, bias, epsilon=epsilon)
        return (jnp.moveaxis(y, -1, 1),)
    y, mean, var = batch_norm_train(x, scale, bias, epsilon=epsilon)
    if running_mean is None:
        return (jnp.moveaxis(y, -1, 1),)
    count = math.prod(x.shape[:-1])
    if not count:
        return jnp.moveaxis(y, -1, 1), running_mean, running_var
    unbiased = var * (count / max(count - 1, 1))
    updates = _moved(running_mean, mean, momentum), _moved(running_var, unbiased, momentum)
    return jnp.moveaxis(y, -1, 1), *updates


@translates("instance_norm", updates=_running_statistics)
def instance_norm(
    x: Array,
    scale: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    uses_own_statistics: bool,
    momentum: float,
    epsilon: float,
    _: bool,
) -> tuple[Array, ...]:
    if not uses_own_statistics:
        return batch_norm(x, scale, bias, running_mean, running_var, False, momentum, epsilon)
    y = in_groups(x, x.shape[1], scale, bias, epsilon)
    if running_mean is None:
        return (y,)
    axes = tuple(range(2, x.ndim))
    mean, var = x.mean(axes).mean(0), x.var(axes, ddof=1).mean(0)
    return y, _moved(running_mean, mean, momentum), _moved(running_var, var, momentum)


@translates("group_norm")
def in_groups(
    x: Array, groups: int, scale: Optional, bias: Optional, epsilon: float, _: bool = False
) -> Array:
    y = group_norm(jnp.moveaxis(x, 1, -1), scale, bias, num_groups=groups, epsilon=epsilon)
    return jnp.moveaxis(y, -1, 1)


@translates("layer_norm")
def layer_norm(
    x: Array, shape: Sequence[int], scale: Optional, bias: Optional, epsilon: float, _: bool
) -> Array:
    x = x.astype(accumulator_type(x.dtype))
    y = rms_norm(x - x.mean(range(-len(shape), 0), keepdims=True), shape, scale, epsilon)
    return y if bias is None else y + bias


@translates("rms_norm")
def rms_norm(x: Array, shape: Sequence[int], scale: Optional, epsilon: float | None) -> Array:
    x = x.astype(accumulator_type(x.dtype))
    epsilon = float(jnp.finfo(x.dtype).eps) if epsilon is None else epsilon
    y = x * lax.rsqrt(jnp.square(x).mean(range(-len(shape), 0), keepdims=True) + epsilon)
    return y if scale is None else y * scale
