"""Convolution and pooling as NNX modules."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.arguments import Size, is_sequence
from layerkit._core.dispatch import Implementation
from layerkit._core.initializers import lecun_normal
from layerkit.conv3d.convolution import layer
from layerkit.conv3d.geometry import Padding
from layerkit.conv3d.pooling.functions import avg_pool3d, max_pool3d


def _static(option: Any) -> Any:
    """Turns lists and arrays into tuples, which NNX keeps as settings and does not trace."""
    if is_sequence(option):
        return tuple(map(_static, option))
    return option.item() if isinstance(option, np.generic | np.ndarray | jax.Array) else option


class _Convolution(nnx.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size,
        strides: Size = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: Size = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: initializers.Initializer = lecun_normal,
        bias_init: initializers.Initializer = initializers.zeros,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = _static(in_features)
        self.out_features = _static(out_features)
        self.kernel_size = _static(kernel_size)
        self.strides = _static(strides)
        self.padding = _static(padding)
        self.kernel_dilation = _static(kernel_dilation)
        self.feature_group_count = _static(feature_group_count)
        self.mask = mask
        self.dtype = dtype
        self.precision = precision
        self.implementation = implementation
        shape = self._kernel_shape()
        self.kernel = nnx.Param(kernel_init(arguments.parameter_key(rngs), shape, param_dtype))
        self.bias: nnx.Param | None = (
            nnx.Param(bias_init(arguments.parameter_key(rngs), (self.out_features,), param_dtype))
            if use_bias
            else nnx.data(None)
        )

    def _kernel_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _weights(self) -> tuple[jax.Array, jax.Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]


class Conv3D(_Convolution):
    """A 3D convolution with the parameters of `nnx.Conv`.

    Args:
      kernel_size: three ints, or one for a cube.
      mask: shaped like the kernel, which it multiplies.
      dtype: the type to compute in; by default that to which `x` and the parameters promote.

    The other options are those of `layerkit.conv3d.conv3d`.

    Examples:
      >>> Conv3D(1, 8, 3, strides=2, rngs=nnx.Rngs(0))(jnp.ones((2, 8, 8, 8, 1))).shape
      (2, 4, 4, 4, 8)
    """

    def _kernel_shape(self) -> tuple[int, ...]:
        return layer.kernel_shape("Conv3D", self, self.in_features, self.out_features)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return layer.conv(self, x, *self._weights())


class ConvTranspose3D(_Convolution):
    """A transposed 3D convolution with the parameters of `nnx.ConvTranspose`.

    It takes the arguments of `Conv3D`. `"SAME"` and `"VALID"` give Flax's sizes, and numeric
    `padding` gives PyTorch's: it is cut from the output.

    Args:
      transpose_kernel: hold the kernel of the `Conv3D` that this layer is the adjoint of,
        `(kd, kh, kw, out // groups, in)`, and not Flax's `(kd, kh, kw, in // groups, out)`.
      output_padding: voxels added to the end of each axis, as in PyTorch.

    Examples:
      >>> up = ConvTranspose3D(8, 4, 3, strides=2, rngs=nnx.Rngs(0))
      >>> up(jnp.ones((4, 4, 4, 8)), output_size=(7, 8, 7)).shape
      (7, 8, 7, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size,
        strides: Size = 1,
        *,
        transpose_kernel: bool = False,
        output_padding: Size = 0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.transpose_kernel = transpose_kernel
        self.output_padding = _static(output_padding)
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **options)
        layer.check_output_padding(self)

    def _kernel_shape(self) -> tuple[int, ...]:
        features = self.in_features, self.out_features
        return layer.kernel_shape("ConvTranspose3D", self, *features, swapped=self.transpose_kernel)

    def __call__(self, x: ArrayLike, *, output_size: Size | None = None) -> jax.Array:
        """Upsamples `x`. `output_size` picks the size, in place of `output_padding`."""
        return layer.conv_transpose(self, x, *self._weights(), output_size)


class MaxPool3D(nnx.Module):
    """`layerkit.conv3d.max_pool3d` with fixed options."""

    def __init__(
        self,
        window: Size,
        *,
        strides: Size | None = None,
        padding: Padding = "VALID",
        window_dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        implementation: Implementation = None,
    ) -> None:
        self.window = _static(window)
        self.strides = _static(strides)
        self.padding = _static(padding)
        self.window_dilation = _static(window_dilation)
        self.ceil_mode = ceil_mode
        self.return_indices: Any = return_indices
        self.implementation = implementation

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


class AvgPool3D(nnx.Module):
    """`layerkit.conv3d.avg_pool3d` with fixed options."""

    def __init__(
        self,
        window: Size,
        *,
        strides: Size | None = None,
        padding: Padding = "VALID",
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.window = _static(window)
        self.strides = _static(strides)
        self.padding = _static(padding)
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad

    def __call__(self, x: ArrayLike) -> jax.Array:
        return avg_pool3d(
            x,
            self.window,
            strides=self.strides,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
        )
