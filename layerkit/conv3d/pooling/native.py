"""Max pooling as calls of the C++ kernels in `csrc/pool`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerkit._core.native import Library
from layerkit.conv3d.pooling.definition import MaxPoolSpec


def max_pool(library: Library, spec: MaxPoolSpec, x: jax.Array) -> Sequence[jax.Array]:
    shape = (x.shape[0], *spec.geometry.output_size, x.shape[-1])
    return library.call(
        "max_pool",
        [jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, jnp.int32)],
        x.astype(jnp.float32),
        options=spec.geometry.options,
        sample_inputs=1,
    )


def add_at_winners(
    library: Library, spec: MaxPoolSpec, dy: jax.Array, winners: jax.Array
) -> jax.Array:
    shape = (dy.shape[0], *spec.geometry.size, dy.shape[-1])
    return library.call(
        "add_at_winners",
        [jax.ShapeDtypeStruct(shape, jnp.float32)],
        dy,
        winners,
        options=spec.geometry.options,
        sample_inputs=2,
    )[0]
