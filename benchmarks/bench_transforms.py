"""Convolutions inside JAX's transformations, against the same calls in a Python loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.timing import Contender, Row, jitted
from benchmarks.torch_peer import normal
from layerkit.conv3d import conv3d

CALLS, VOLUME, KERNEL = 8, (1, 24, 24, 24, 32), (3, 3, 3, 32, 32)


def gradients(x: jax.Array, kernel: jax.Array) -> Any:
    return jax.grad(lambda *args: jnp.sum(conv3d(*args) ** 2), (0, 1))(x, kernel)


def against_a_loop(transformed: Any, mapped: tuple[bool, bool]) -> Any:
    shapes = [(CALLS, *s) if m else s for s, m in zip((VOLUME, KERNEL), mapped, strict=True)]
    args = jax.device_put(normal(*shapes))
    calls = [
        [arg[index] if is_mapped else arg for arg, is_mapped in zip(args, mapped, strict=True)]
        for index in range(CALLS)
    ]
    one = jax.jit(gradients)
    loop = Contender(
        lambda: jax.block_until_ready([one(*call) for call in calls]),
        lambda results: [jnp.stack(each) for each in zip(*results, strict=True)],
    )
    return jitted(transformed, *args), {"a loop of calls": loop}


def in_scan(xs: jax.Array, kernels: jax.Array) -> Any:
    return jax.lax.scan(lambda _, args: (None, gradients(*args)), None, (xs, kernels))[1]


ROWS = [
    Row(f"8 convolutions {name}", functools.partial(against_a_loop, transformed, mapped))
    for name, transformed, mapped in (
        ("in scan", in_scan, (True, True)),
        ("under vmap over kernels", jax.vmap(gradients, (None, 0)), (False, True)),
        ("as per-sample gradients", jax.vmap(gradients, (0, None)), (True, False)),
    )
]
