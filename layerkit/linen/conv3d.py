"""Convolution and pooling as Linen modules."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from layerkit._core.arguments import CHANNELS_LAST, Size
from layerkit._core.dispatch import Implementation
from layerkit._core.initializers import lecun_normal
from layerkit.conv3d.convolution import layer
from layerkit.conv3d.geometry import Padding, as_volume
from layerkit.conv3d.pooling.functions import avg_pool3d, max_pool3d


class _Convolution(nn.Module):
    features: int
    kernel_size: Size
    strides: Size = 1
    _: dataclasses.KW_ONLY
    padding: Padding = "SAME"
    kernel_dilation: Size = 1
    feature_group_count: int = 1
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    kernel_init: initializers.Initializer = lecun_normal
    bias_init: initializers.Initializer = initializers.zeros
    implementation: Implementation = None

    @nn.nowrap
    def _weights(self, op: str, x: ArrayLike, swapped: bool) -> tuple[jax.Array, jax.Array | None]:
        x = as_volume(op, "x", x)
        if self.has_variable("params", "kernel"):
            *_, rows, columns = nn.unbox(self.get_variable("params", "kernel")).shape
            expected = columns if swapped else rows * self.feature_group_count
            if x.shape[-1] != expected:
                raise ValueError(
                    f"{op}: kernel has {expected} input channels but x has {x.shape[-1]}, "
                    f"shape {x.shape}. {CHANNELS_LAST}"
                )
        shape = layer.kernel_shape(op, self, x.shape[-1], self.features, swapped=swapped)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, (self.features,), self.param_dtype)


class Conv3D(_Convolution):
    """`layerkit.Conv3D` for Linen, with the parameters of `nn.Conv`."""

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        return layer.conv(self, x, *self._weights("Conv3D", x, False))


class ConvTranspose3D(_Convolution):
    """`layerkit.ConvTranspose3D` for Linen, with the parameters of `nn.ConvTranspose`."""

    _: dataclasses.KW_ONLY
    transpose_kernel: bool = False
    output_padding: Size = 0

    @nn.compact
    def __call__(self, x: ArrayLike, *, output_size: Size | None = None) -> jax.Array:
        weights = self._weights("ConvTranspose3D", x, self.transpose_kernel)
        return layer.conv_transpose(self, x, *weights, output_size)


class MaxPool3D(nn.Module):
    """`layerkit.conv3d.max_pool3d` with fixed options."""

    window: Size
    _: dataclasses.KW_ONLY
    strides: Size | None = None
    padding: Padding = "VALID"
    window_dilation: Size = 1
    ceil_mode: bool = False
    return_indices: Any = False
    implementation: Implementation = None

    def __call__(self, x: ArrayLike) -> Any:
        return max_pool3d(
            x,
            self.window,
            strides=self.strides,
            padding=self.padding,
            window_dilation=self.window_dilation,
            ceil_mode=self.ceil_mode,
            return_indices=self.return_indices,
            implementation=self.implementation,
        )


class AvgPool3D(nn.Module):
    """`layerkit.conv3d.avg_pool3d` with fixed options."""

    window: Size
    _: dataclasses.KW_ONLY
    strides: Size | None = None
    padding: Padding = "VALID"
    ceil_mode: bool = False
    count_include_pad: bool = True

    def __call__(self, x: ArrayLike) -> jax.Array:
        return avg_pool3d(
            x,
            self.window,
            strides=self.strides,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
        )
