"""Two kits of layers, stock Flax's and layerkit's, so that a network is written once for both.

Their arguments and defaults are PyTorch's. Both are channels-last.
"""

import functools

import jax
import numpy as np
from flax import nnx

import layerkit
from layerkit.conv3d import resize3d

EPSILON, MOMENTUM = 1e-5, 0.9


def _each(value, axes):
    return value if isinstance(value, tuple) else (value,) * axes


class Stock:
    """Flax's layers, over `axes` spatial axes."""

    def __init__(self, axes):
        self.axes, self.rngs = axes, nnx.Rngs(0)

    def lift(self, array):
        return array

    def conv(self, inputs, outputs, size, stride=1, *, bias=True):
        size = _each(size, self.axes)
        options = {"padding": [n // 2 for n in size]}
        return nnx.Conv(inputs, outputs, size, stride, use_bias=bias, rngs=self.rngs, **options)

    def up_conv(self, inputs, outputs):
        two = _each(2, self.axes)
        return nnx.ConvTranspose(inputs, outputs, two, two, padding="VALID", rngs=self.rngs)

    def batch_norm(self, features):
        return nnx.BatchNorm(features, momentum=MOMENTUM, epsilon=EPSILON, rngs=self.rngs)

    def group_norm(self, features, groups):
        return nnx.GroupNorm(features, groups, epsilon=EPSILON, rngs=self.rngs)

    def instance_norm(self, features):
        return nnx.InstanceNorm(features, epsilon=EPSILON, rngs=self.rngs)

    def max_pool(self, size, stride, padding=0):
        size, stride, padding = ((each,) * self.axes for each in (size, stride, (padding, padding)))
        return lambda x: nnx.max_pool(x, size, stride, padding)

    @staticmethod
    def upsample(x):
        batch, *size, channels = x.shape
        return jax.image.resize(x, (batch, *(2 * n for n in size), channels), "linear")


class Layerkit:
    """layerkit's layers. They take images and signals as volumes whose first axes have size one."""

    def __init__(self, axes):
        self.axes, self.rngs = axes, nnx.Rngs(0)

    def lift(self, array):
        """Adds those axes to an input or a kernel in PyTorch's layout."""
        return np.expand_dims(array, tuple(range(2, 5 - self.axes))) if array.ndim > 2 else array

    def _triple(self, value, fill=1):
        return (fill,) * (3 - self.axes) + _each(value, self.axes)

    def conv(self, inputs, outputs, size, stride=1, *, bias=True):
        size, stride = self._triple(size), self._triple(stride)
        options = {"padding": [n // 2 for n in size]}
        options |= {"use_bias": bias, "rngs": self.rngs}
        return layerkit.Conv3D(inputs, outputs, size, stride, **options)

    def up_conv(self, inputs, outputs):
        two = self._triple(2)
        return layerkit.ConvTranspose3D(inputs, outputs, two, two, padding="VALID", rngs=self.rngs)

    def batch_norm(self, features):
        return layerkit.BatchNorm(features, momentum=MOMENTUM, epsilon=EPSILON, rngs=self.rngs)

    def group_norm(self, features, groups):
        return layerkit.GroupNorm(features, groups, epsilon=EPSILON, rngs=self.rngs)

    def instance_norm(self, features):
        return layerkit.InstanceNorm(features, epsilon=EPSILON, rngs=self.rngs)

    def max_pool(self, size, stride, padding=0):
        options = {"strides": self._triple(stride), "padding": self._triple(padding, fill=0)}
        return layerkit.MaxPool3D(self._triple(size), **options)

    @staticmethod
    def upsample(x):
        return resize3d(x, [2 * n for n in x.shape[1:4]])


class Named(nnx.Module):
    """Applies its layers in order, as a PyTorch `Sequential` whose layers have names."""

    def __init__(self, **layers):
        self.order = tuple(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, x):
        return functools.reduce(lambda x, name: getattr(self, name)(x), self.order, x)


def global_mean(x):
    return x.mean(tuple(range(1, x.ndim - 1)))
