"""Runs convolutions and max pools on layerkit's kernels, whichever library wrote them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.conv3d import conv3d, conv_transpose3d, max_pool3d
from layerkit.conv3d.convolution.definition import swap_channels
from layerkit.relevance.engine.graph import Node
from layerkit.relevance.engine.operations import BILINEAR, COPIES

Array = jax.Array

# By default a GPU or TPU rounds factors to ten bits or seven, and rules divide by small sums.
_FLOAT32 = (jax.lax.Precision.HIGHEST,) * 2


def run(node: Node, arrays: Sequence[Array], *, exact: bool) -> list[Array]:
    """Computes an equation. `exact` rules out convolutions that do not keep exact zeros."""
    if node.name == "conv_general_dilated" and _suits_conv3d(node):
        return [_convolve(node, *arrays, exact=exact).astype(node.output.dtype)]
    if node.name == "reduce_window_max" and _suits_max_pool3d(node):
        return [_max_pool(node.params, *arrays)]
    if node.name in BILINEAR:
        return node.bind(arrays, precision=_FLOAT32)
    return node.bind(arrays)


def run_widened(node: Node, arrays: Sequence[Array], *, exact: bool) -> list[Array]:
    """Computes an equation on data in the type of the relevance, and stays in that type."""
    if node.name in COPIES:
        return list(arrays[:1])
    if node.name == "scatter-add":
        # Its own combiner is traced for the model's type.
        operand, indices, updates = arrays
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        return [jax.lax.scatter_add(operand, indices, updates, numbers, mode=mode)]
    if node.name == "conv_general_dilated" and _suits_conv3d(node):
        return [_convolve(node, *arrays, exact=exact)]
    if node.name in BILINEAR:
        return node.bind(arrays, precision=_FLOAT32, preferred_element_type=None)
    return run(node, arrays, exact=exact)


def _suits_conv3d(node: Node) -> bool:
    params = node.params
    strided, dilated = (
        max(params[key], default=1) > 1 for key in ("window_strides", "lhs_dilation")
    )
    return (
        len(node.output.shape) == 5
        and all(value.has_type(jnp.floating) and all(value.shape) for value in node.inputs)
        and all(node.output.shape)
        and params["batch_group_count"] == 1
        and not (strided and dilated)
        and (dilated or min(map(min, params["padding"])) >= 0)
    )


def _convolve(node: Node, x: Array, kernel: Array, *, exact: bool) -> Array:
    params = node.params
    (batch, channel, *space), (out, into, *window), output_axes = params["dimension_numbers"]
    x = jnp.transpose(x, (batch, *space, channel))
    kernel = jnp.transpose(kernel, (*window, into, out))
    backends = [call.params["backend"] for call in node.equations if "backend" in call.params]

    def convolve(precision: Any, x: Array, kernel: Array) -> Array:
        options = {
            "kernel_dilation": params["rhs_dilation"],
            "feature_group_count": params["feature_group_count"],
            "precision": precision,
            "implementation": "xla" if any(b.implementation == "xla" for b in backends) else None,
        }
        if max(params["lhs_dilation"]) == 1:
            strides, padding = params["window_strides"], params["padding"]
            return conv3d(x, kernel, strides=strides, padding=padding, **options)
        size = [node.output.shape[axis] for axis in output_axes[2:]]
        return _convolve_dilated(x, kernel, params, size, options)

    precise, fast = (functools.partial(convolve, p) for p in (_FLOAT32, params["precision"]))
    if exact:
        y = precise(x, kernel)
    else:
        y = jax.lax.platform_dependent(x, kernel, cpu=fast, default=precise)
    order = np.argsort([output_axes[0], *output_axes[2:], output_axes[1]])
    return jnp.transpose(y, order.tolist())


def _convolve_dilated(
    x: Array, kernel: Array, params: dict[str, Any], size: list[int], options: dict[str, Any]
) -> Array:
    """A convolution of a dilated input is the transpose of a strided one, with zeros around it."""
    reach = (np.array(kernel.shape[:3]) - 1) * np.array(params["rhs_dilation"])
    padding = reach[:, None] - np.array(params["padding"])
    border = np.maximum(-padding, 0)
    y = conv_transpose3d(
        x,
        swap_channels(kernel, params["feature_group_count"]),
        strides=params["lhs_dilation"],
        padding=np.maximum(padding, 0).tolist(),
        output_size=(size - border.sum(1)).tolist(),
        flip=True,
        **options,
    )
    return jnp.pad(y, [(0, 0), *border.tolist(), (0, 0)]) if border.any() else y


def _pooled_axes(params: dict[str, Any]) -> list[int]:
    settings = zip(
        *(params[k] for k in ("window_dimensions", "window_strides", "padding")), strict=True
    )
    return [axis for axis, setting in enumerate(settings) if setting != (1, 1, (0, 0))]


def _suits_max_pool3d(node: Node) -> bool:
    params = node.params
    pads = zip(params["padding"], params["window_dimensions"], strict=True)
    return (
        1 <= len(_pooled_axes(params)) <= 3
        and all(node.output.shape)
        and max(*params["base_dilation"], *params["window_dilation"]) == 1
        and all(0 <= pad < window for pair, window in pads for pad in pair)
    )


def _max_pool(params: dict[str, Any], x: Array) -> Array:
    axes = _pooled_axes(params)
    missing = 3 - len(axes)
    # The last axis serves as the channels, unless it is pooled itself.
    channels_last = axes[-1] < x.ndim - 1
    x = x if channels_last else x[..., None]
    places = range(x.ndim - 1 - len(axes), x.ndim - 1)
    dummies = range(places.start, places.start + missing)
    y = max_pool3d(
        jnp.expand_dims(jnp.moveaxis(x, axes, places), dummies),
        [1] * missing + [params["window_dimensions"][axis] for axis in axes],
        strides=[1] * missing + [params["window_strides"][axis] for axis in axes],
        padding=[(0, 0)] * missing + [params["padding"][axis] for axis in axes],
    )
    y = jnp.moveaxis(jnp.squeeze(y, tuple(dummies)), places, axes)
    return y if channels_last else y[..., 0]
