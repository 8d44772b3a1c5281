"""The three convolutions as calls of the C++ kernels in `csrc/conv`."""

from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core.native import Library
from layerkit.conv3d.convolution.definition import ConvSpec


def conv(
    library: Library, spec: ConvSpec, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    shape = (x.shape[0], *spec.geometry.output_size, kernel.shape[-1])
    return _call(library, spec, "conv", shape, x, kernel, _or_zeros(bias, shape), sample_inputs=1)


def transpose(
    library: Library, spec: ConvSpec, y: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    shape = (y.shape[0], *spec.geometry.size, kernel.shape[-2] * spec.groups)
    bias = _or_zeros(bias, shape)
    return _call(library, spec, "conv_transpose", shape, y, kernel, bias, sample_inputs=1)


def kernel_grad(library: Library, spec: ConvSpec, x: jax.Array, dy: jax.Array) -> jax.Array:
    shape = (*spec.geometry.window, x.shape[-1] // spec.groups, dy.shape[-1])
    return _call(library, spec, "conv_kernel_grad", shape, x, dy, batch_axes=([0, 0], [None]))


def bias_grad(library: Library, spec: ConvSpec, dy: jax.Array) -> jax.Array:
    channels = dy.shape[-1]
    result = jax.ShapeDtypeStruct((channels,), jnp.float32)
    rows = dy.reshape(-1, channels)
    return library.call("column_sums", [result], rows, batch_axes=([0], [None]))[0]


def _or_zeros(bias: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape[-1], jnp.float32) if bias is None else bias


def _call(
    library: Library,
    spec: ConvSpec,
    name: str,
    shape: tuple[int, ...],
    *inputs: jax.Array,
    **batching: Any,
) -> jax.Array:
    return library.call(
        name,
        [jax.ShapeDtypeStruct(shape, jnp.float32)],
        *inputs,
        options=(*spec.geometry.options, spec.groups, spec.is_exact),
        **batching,
    )[0]
