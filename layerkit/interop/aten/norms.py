"""Batch, instance, group, layer and RMS norm."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.table import Array, Result, translates, widened
from layerkit.norm import batch_norm_inference, batch_norm_train, group_norm

Optional = Array | None


def _running_statistics(
    x: Any, scale: Any, bias: Any, mean: Any, var: Any, is_training: bool, *_: Any
) -> tuple[int, ...]:
    return (3, 4) if is_training and mean is not None else ()


def _moved(running: Array, batch: Array, momentum: float) -> Array:
    return lax.stop_gradient((1 - momentum) * running + momentum * batch)


@translates("batch_norm", updates=_running_statistics, keeps_half=True)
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


@translates("instance_norm", updates=_running_statistics, keeps_half=True)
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
    x, axes = x.astype(widened(x.dtype)), tuple(range(2, x.ndim))
    mean, var = x.mean(axes).mean(0), x.var(axes, ddof=1).mean(0)
    return y, _moved(running_mean, mean, momentum), _moved(running_var, var, momentum)


@translates("group_norm", keeps_half=True)
def in_groups(
    x: Array, groups: int, scale: Optional, bias: Optional, epsilon: float, _: bool = False
) -> Array:
    y = group_norm(jnp.moveaxis(x, 1, -1), scale, bias, num_groups=groups, epsilon=epsilon)
    return jnp.moveaxis(y, -1, 1)


@translates("layer_norm")
def layer_norm(
    x: Array, shape: Sequence[int], scale: Optional, bias: Optional, epsilon: float, _: bool
) -> Array:
    y = rms_norm(x - x.mean(range(-len(shape), 0), keepdims=True), shape, scale, epsilon)
    return y if bias is None else y + bias


@translates("rms_norm")
def rms_norm(x: Array, shape: Sequence[int], scale: Optional, epsilon: float | None) -> Array:
    epsilon = float(jnp.finfo(x.dtype).eps) if epsilon is None else epsilon
    y = x * lax.rsqrt(jnp.square(x).mean(range(-len(shape), 0), keepdims=True) + epsilon)
    return y if scale is None else y * scale


# The forms that `run_decompositions` leaves also return their statistics, for PyTorch's backward.
# Only those of a group norm have gradients.


def _with_statistics(
    y: Array, x: Array, axes: Sequence[int], epsilon: float, result: Sequence[Result]
) -> list[Array]:
    """`y`, the mean and the reciprocal deviation. XLA drops the last two if nothing reads them."""
    x = x.astype(widened(x.dtype))
    statistics: Any = [x.mean(axes), lax.rsqrt(x.var(axes) + epsilon), None]
    pairs = zip(statistics, result[1:], strict=False)
    return [y, *(s.reshape(r.shape) if r.size else jnp.zeros(r.shape) for s, r in pairs)]


@translates("native_layer_norm")
def native_layer_norm(
    x: Array, shape: Sequence[int], scale: Optional, bias: Optional, epsilon: float, *, result: Any
) -> list[Array]:
    y = layer_norm(x, shape, scale, bias, epsilon, False)
    return _with_statistics(y, lax.stop_gradient(x), range(-len(shape), 0), epsilon, result)


@translates("native_group_norm", keeps_half=True)
def native_group_norm(
    x: Array, scale: Optional, bias: Optional, *sizes_and_epsilon: Any, result: Any
) -> list[Array]:
    batch, channels, positions, groups, epsilon = sizes_and_epsilon
    y = in_groups(x, groups, scale, bias, epsilon)
    grouped = x.reshape(batch, groups, channels // groups * positions)
    return _with_statistics(y, grouped, [2], epsilon, result)


@translates(
    "native_batch_norm _native_batch_norm_legit", updates=_running_statistics, keeps_half=True
)
def native_batch_norm(x: Array, *args: Any, result: Any) -> tuple[Any, ...]:
    y, *updates = batch_norm(x, *args)
    x, axes = lax.stop_gradient(x), [0, *range(2, x.ndim)]
    return _with_statistics(y, x, axes, args[-1], result[0]), *updates


@translates("_native_batch_norm_legit_functional", keeps_half=True)
def functional_batch_norm(x: Array, *args: Any, result: Any) -> list[Array]:
    """It returns the running statistics too, and writes to nothing."""
    outputs, *updates = native_batch_norm(x, *args, result=[result[:3]])
    return [*outputs, *(updates or args[2:4])]


@translates("_native_batch_norm_legit.no_stats", keeps_half=True)
def untracked_batch_norm(x: Array, scale: Any, bias: Any, *options: Any, result: Any) -> Any:
    return native_batch_norm(x, scale, bias, None, None, *options, result=[result])[0]


@translates("_native_batch_norm_legit_no_training", keeps_half=True)
def frozen_batch_norm(x: Array, *args: Any, result: Any) -> Any:
    return native_batch_norm(x, *args[:4], False, *args[4:], result=[result])[0]


@translates("_batch_norm_with_update", updates=lambda *_: (3, 4), keeps_half=True)
def training_batch_norm(x: Array, *args: Any, result: Any) -> Any:
    return native_batch_norm(x, *args[:4], True, *args[4:], result=result)
