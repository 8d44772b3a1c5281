"""Splits layerkit's own norm in training into its two steps, of which the second can be fused."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from layerkit.acceleration.norms.rows import keep_shape, without
from layerkit.acceleration.views import View, as_array
from layerkit.norm import gradient
from layerkit.norm.definition import NormSpec


def split(spec: NormSpec, held: Any, scale: Any, bias: Any) -> list[View]:
    """The output, the mean and the variance."""
    x, kept = View.of(held), jnp.shape(as_array(scale))
    shape, axes = x.shape, spec.axes
    if x.is_in_order and axes and axes == tuple(range(axes[0], axes[-1] + 1)):
        # XLA computes a volume again for each shape that it is read in.
        own_shape, own_axes = keep_shape(x.memory.shape, shape, axes)
        if own_axes and own_shape[-1] == shape[-1] and own_axes[-1] + 1 < len(own_shape):
            shape, axes = own_shape, own_axes
    spec, data = dataclasses.replace(spec, axes=axes), x.reshape(shape).array()
    scale, bias = (as_array(each).reshape(without(shape, axes)) for each in (scale, bias))
    mean, var = gradient.moments(spec, data, None)
    y = gradient.normalize(spec, data, mean, var, scale, bias, None)
    return [View.of(y).reshape(x.shape), *(View.of(each).reshape(kept) for each in (mean, var))]
