"""What the NNX and the Linen `BatchNorm` both do with their variables, free of Flax."""

from collections.abc import Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.dispatch import Implementation, check_implementation
from layerkit.norm import functions

_OP = "BatchNorm"

Running = tuple[jax.Array, jax.Array]


class Settings(Protocol):
    axis: int
    momentum: float
    epsilon: float
    unbiased_running_var: bool
    dtype: DTypeLike | None
    implementation: Implementation


def check(layer: Settings) -> None:
    arguments.integer(_OP, "axis", layer.axis, minimum=None)
    arguments.real(_OP, "momentum", layer.momentum, minimum=0.0, maximum=1.0)
    arguments.real(_OP, "epsilon", layer.epsilon, minimum=0.0)
    check_implementation(_OP, layer.implementation)


def feature_axis(layer: Settings, x: jax.Array) -> int:
    return functions.check_axes(_OP, "axis", layer.axis, x.shape)[0]


def apply(
    layer: Settings,
    x: ArrayLike,
    running: Running,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    use_running_average: bool,
    mask: ArrayLike | None,
    axis_name: Hashable | None,
) -> tuple[jax.Array, Running]:
    """Returns the output and the next running mean and variance."""
    x = arguments.as_array(_OP, "x", x)
    kept, features = feature_axis(layer, x), running[0].shape[0]
    if x.shape[kept] != features:
        raise ValueError(
            f"{_OP}: num_features is {features} but x has {x.shape[kept]} along axis {layer.axis}, "
            f"shape {x.shape}. {arguments.CHANNELS_LAST} Or set axis=1."
        )
    axes = tuple(axis for axis in range(x.ndim) if axis != kept)
    if arguments.flag(_OP, "use_running_average", use_running_average):
        y = functions.batch_norm_inference(
            x, *running, scale, bias, reduction_axes=axes, epsilon=layer.epsilon
        )
    else:
        y, batch = functions.train(
            _OP, x, scale, bias, axes, layer.epsilon, mask, axis_name, layer.implementation
        )
        running = _updated(layer, running, jax.lax.stop_gradient(batch))
    return (y if layer.dtype is None else y.astype(layer.dtype)), running


def _updated(layer: Settings, running: Running, batch: functions.Statistics) -> Running:
    def blend(old: jax.Array, new: jax.Array, fewest: int) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            moved = layer.momentum * old + (1 - layer.momentum) * new
        return jnp.where(batch.entries >= fewest, moved.astype(old.dtype), old)

    mean = blend(running[0], batch.mean, 1)
    if not layer.unbiased_running_var:
        return mean, blend(running[1], batch.var, 1)
    # One entry gives no unbiased estimate, so it leaves the running variance as it is.
    correction = batch.entries / jnp.maximum(batch.entries - 1, 1)
    return mean, blend(running[1], batch.var * correction, 2)
