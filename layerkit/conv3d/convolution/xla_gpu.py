"""The definitions, with the barriers that XLA needs to compile them well for a GPU."""

import jax
from jax import lax

from layerkit.conv3d.convolution import definition
from layerkit.conv3d.convolution.definition import ConvSpec

Array = jax.Array


def transpose(spec: ConvSpec, y: Array, kernel: Array, bias: Array | None) -> Array:
    """Keeps XLA from cancelling the definition's reversal against one that made the kernel."""
    if max(spec.geometry.strides) > 1:
        kernel = lax.optimization_barrier(kernel)
    return definition.transpose(spec, y, kernel, bias)


def kernel_grad(spec: ConvSpec, x: Array, dy: Array) -> Array:
    """With dilation XLA copies `x` into another layout. That copy must wait until `dy` exists."""
    if max(spec.geometry.dilation) > 1:
        x, dy = lax.optimization_barrier((x, dy))
    return definition.kernel_grad(spec, x, dy)
