"""Max pooling as calls of the C++ kernels in `csrc/pool`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerkit._core.native import Library
from layerkit.conv3d.pooling.definition import MaxPoolSpec


def max_pool(library: Library, spec: MaxPoolSpec, x: jax.Array) -> Sequence[jax.Array]:
    shape = (x.shape[0], *spec.geometry.output_size, x.shape[-1])
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
    results = [jax.ShapeDtypeStruct(shape, x.dtype)]
    results += [jax.ShapeDtypeStruct(shape, jnp.int32)] * spec.finds_winners
    y, *winners = library.call(
        "max_pool", results, x, options=spec.geometry.options, sample_inputs=1
    )
    return y, winners[0] if winners else jnp.zeros_like(y, jnp.int32)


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
