"""Keeps XLA from computing early what a rule needs late.

On a CPU, XLA runs an operation as soon as its operands are ready. A rule's denominators need only
the forward pass, so those of all layers would be held at once, each as large as its layer's output.
`optimization_barrier` is no help, since it is removed before XLA orders the program.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from layerkit._core.dispatch import partitioned_devices

# An array with fewer entries is not worth a longer program.
_LEAST_SIZE = 2**15


def after(earlier: jax.Array, array: jax.Array) -> jax.Array:
    """`array` itself. What is computed from it waits until `earlier` has been computed."""
    # In an export, a size may be a symbol.
    is_large = isinstance(earlier.size, int) and earlier.size >= _LEAST_SIZE
    return _after_p.bind(array, earlier) if is_large else array


def in_each_step(step: jax.Array, array: jax.Array) -> jax.Array:
    """`array` itself. What a loop computes from it stays in the loop, whose counter is `step`.

    XLA would compute that once before the loop, and store all of it, even what is cheap to repeat.
    """
    return _after_p.bind(array, step)


def _depend(array: jax.Array, earlier: jax.Array) -> jax.Array:
    entry = lax.slice(earlier, (0,) * earlier.ndim, (1,) * earlier.ndim).reshape(())
    bits = lax.bitcast_convert_type(entry.astype(jnp.float32), jnp.uint32)
    # XLA fuses nothing across a sort. Fused, the entry would keep all that it is made from alive.
    bits = lax.sort(jnp.stack([bits, ~bits]))[0]
    # This holds for any entry, NaN included. Only LLVM sees that, when the order has been fixed.
    always = bits | jnp.uint32(1) != 0
    return lax.select(always, array, jnp.zeros_like(array))


def _lower_for_cpu(ctx: Any, array: Any, earlier: Any) -> Any:
    if partitioned_devices(ctx.module_context.axis_context) > 1:
        # The one entry would have to be sent to every device.
        return [array]
    return mlir.lower_fun(_depend, multiple_results=False)(ctx, array, earlier)


_after_p = core.Primitive("layerkit_after")
_after_p.def_impl(lambda array, _: array)
_after_p.def_abstract_eval(lambda array, _: array)
ad.primitive_jvps[_after_p] = lambda args, tangents: (_after_p.bind(*args), tangents[0])
# A `vmap` over the relevance alone still shares the denominators.
batching.primitive_batchers[_after_p] = lambda args, axes: (_after_p.bind(*args), axes[0])
mlir.register_lowering(_after_p, lambda _, array, __: [array])
mlir.register_lowering(_after_p, _lower_for_cpu, platform="cpu")
