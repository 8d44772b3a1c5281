"""What the NNX and the Linen `GroupNorm` and `InstanceNorm` do, free of Flax."""

from typing import Protocol

import jax
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.dispatch import Implementation, check_implementation
from layerkit.norm import functions


class Settings(Protocol):
    epsilon: float
    dtype: DTypeLike | None
    implementation: Implementation


def count_groups(
    op: str, layer: Settings, features: int, num_groups: int | None, group_size: int | None
) -> int:
    """Checks the settings. As in Flax, exactly one of the last two arguments is given."""
    arguments.real(op, "epsilon", layer.epsilon, minimum=0.0)
    check_implementation(op, layer.implementation)
    hint = "The channels are x's last axis, and come first in GroupNorm(num_features, num_groups)."
    if group_size is None and num_groups is not None:
        return features // functions.divide_channels(op, features, "num_groups", num_groups, hint)
    if group_size is not None and num_groups is None:
        return functions.divide_channels(op, features, "group_size", group_size, hint)
    raise ValueError(
        f"{op}: num_groups is {num_groups} and group_size is {group_size}. "
        "Pass one of them, and None for the other."
    )


def apply(
    op: str,
    layer: Settings,
    x: ArrayLike,
    features: int,
    groups: int,
    scale: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    x = functions.as_samples(op, x)
    if x.shape[-1] != features:
        raise ValueError(
            f"{op}: num_features is {features} but x has {x.shape[-1]} channels, shape {x.shape}. "
            f"{arguments.CHANNELS_LAST}"
        )
    if x.ndim == 2 and groups == features:
        raise ValueError(
            f"{op}: x has shape {x.shape}, so each value would be normalised by itself. "
            "Axis 0 is the batch: for one sample, use x[None]."
        )
    y = functions.in_groups(op, x, scale, bias, groups, layer.epsilon, layer.implementation)
    return y if layer.dtype is None else y.astype(layer.dtype)
