"""JAX's default initialisers, with the same numbers for a key, but without their compilations.

JAX compiles a draw for each shape, which takes longer than all else in making a small model. Its
generator numbers the entries in order, so any small draw is the start of one that has a fixed size.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Drawing so many numbers takes a hundredth of the time of a compilation.
_COUNT = 2**18
# That of a standard normal distribution which is cut off at -2 and 2.
_TRUNCATED_DEVIATION = 0.87962566103423978

_lecun_normal = jax.nn.initializers.lecun_normal()


def lecun_normal(key: jax.Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Any:
    if len(shape) < 2 or out_sharding is not None or not _is_plain(key, shape, dtype):
        return _lecun_normal(key, shape, dtype, out_sharding=out_sharding)
    deviation = np.sqrt(np.float32(1 / math.prod(shape[:-1]))) / np.float32(_TRUNCATED_DEVIATION)
    return jax.device_put(_start(_truncated_normal, key, shape) * deviation)


def orthogonal(key: jax.Array, size: int, count: int) -> Any:
    """So many square matrices, side by side, in float32."""
    shape = count, size, size
    if not _is_plain(key, shape, np.float32):
        return jnp.concatenate(jax.random.orthogonal(key, size, (count,), np.float32), axis=1)
    q, r = np.linalg.qr(_start(_normal, key, shape))
    return jax.device_put(np.concatenate(q * np.sign(r.diagonal(0, 1, 2))[:, None], axis=1))


def _is_plain(key: jax.Array, shape: Any, dtype: Any) -> bool:
    """Whether the draw is small, and is made now, on one device, by the default generator."""
    return (
        not isinstance(jax.random.key_data(key), jax.core.Tracer)
        and not isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)
        and 0 < math.prod(shape) <= _COUNT
        and jax.dtypes.canonicalize_dtype(dtype or float) == np.float32
        and jax.config.values["jax_threefry_partitionable"]
        and str(jax.random.key_impl(key)) == "threefry2x32"
        and jax.sharding.get_abstract_mesh().empty
        and not key.committed
    )


def _start(draw: Callable[[jax.Array], jax.Array], key: jax.Array, shape: Any) -> np.ndarray:
    return np.asarray(draw(key))[: math.prod(shape)].reshape(shape)


def _truncated_normal(key: jax.Array) -> jax.Array:
    return jax.random.truncated_normal(key, -2, 2, (_COUNT,), np.float32)


def _normal(key: jax.Array) -> jax.Array:
    return jax.random.normal(key, (_COUNT,), np.float32)
