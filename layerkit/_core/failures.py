"""Raises from a compiled program, on values that are known only when it runs.

The check is a primitive, so that `vmap` leaves one branch for the whole batch and good values never
reach the code that raises. On a CPU that code is a kernel, since JAX keeps no program that holds a
Python callback in its persistent cache. `jax.export` can store neither, so an exported program
goes on, and its caller must make the result NaN where it can.
"""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from layerkit._core import native


def require(holds: Any, message: str, culprit: Any = 0) -> jax.Array:
    """Raises `message` unless the scalar `holds` is true, and returns `holds`.

    JAX drops what nothing reads, so a result must depend on the returned value. The integer
    `culprit` takes the place of `{}` in the message.
    """
    holds, culprit = jnp.asarray(holds, bool), jnp.asarray(culprit).astype(np.int32)
    return _require_p.bind(holds, culprit, message=message)


def require_between(indices: jax.Array, low: int, high: int, message: str) -> jax.Array:
    """`indices`, once it is checked that `low <= indices < high`.

    In an exported program, one bad index puts them all far out of range.
    """
    if not indices.size:
        return indices
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    # Without their signs, the offsets that are too small are too large, so one pass finds both.
    offsets = (indices - low if low else indices).astype(f"uint{8 * indices.dtype.itemsize}")
    worst, limits = offsets.max(), np.iinfo(np.int32)
    holds = require(worst < min(high - low, limits.max), message, worst.astype(np.int32) + low)
    # To `explain` this is a function of each index alone, where a `where` would be a layer.
    floor = jnp.where(holds, np.iinfo(indices.dtype).min, limits.max).astype(indices.dtype)
    return jnp.maximum(indices, floor)


def _raise(message: str, culprit: Any) -> Any:
    raise ValueError(message.replace("{}", str(culprit), 1))


def _evaluate(holds: jax.Array, culprit: jax.Array, *, message: str) -> jax.Array:
    return holds if holds else _raise(message, culprit)


def _batch(args: Any, axes: Any, *, message: str) -> Any:
    holds, culprits = jnp.broadcast_arrays(*args)
    return require(holds.all(), message, culprits[holds.argmin()]), None


def _runs_here(ctx: Any) -> bool:
    """JAX cannot put a callback into a program for a platform that this process does not have."""
    try:
        return all(map(jax.devices, ctx.module_context.platforms))
    except RuntimeError:
        return False


def _lower(ctx: Any, holds: Any, culprit: Any, *, message: str, on_cpu: bool) -> Any:
    if ctx.module_context.lowering_parameters.for_export or not _runs_here(ctx):
        return [holds]
    result = jax.ShapeDtypeStruct((), bool)
    fail: Any = functools.partial(jax.pure_callback, functools.partial(_raise, message), result)
    if on_cpu:
        with contextlib.suppress(native.UnavailableError):
            call = functools.partial(native.load().call, "check", options={"message": message})
            fail = lambda culprit: call([result], culprit)[0]  # noqa: E731

    def branch(holds: jax.Array, culprit: jax.Array) -> list[jax.Array]:
        return [lax.cond(holds, lambda: holds, lambda: holds & fail(culprit))]

    return mlir.lower_fun(branch)(ctx, holds, culprit)


_require_p = core.Primitive("layerkit_require")
_require_p.def_impl(_evaluate)
_require_p.def_abstract_eval(lambda holds, _, *, message: holds)
batching.primitive_batchers[_require_p] = _batch
mlir.register_lowering(_require_p, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_require_p, functools.partial(_lower, on_cpu=True), platform="cpu")
