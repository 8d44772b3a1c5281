"""Gradient rules of max pooling, unpooling and average pooling."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit._core.dispatch import Backend
from layerkit.conv3d.pooling import definition, native, xla_gpu
from layerkit.conv3d.pooling.definition import AvgPoolSpec, MaxPoolSpec

Array = jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(spec: MaxPoolSpec, x: Array) -> tuple[Array, Array]:
    """y[o] = x[winner(o)];  dx[v] = Σ dy[o], over the windows o that the voxel v won."""
    forms = definition.max_pool, native.max_pool
    return dispatch.run(
        spec.backend,
        *forms,
        spec,
        x,
        on_gpu=xla_gpu.max_pool,
        samples=x.shape[0],
        takes_half_types=True,
    )


def _max_pool_forward(spec: MaxPoolSpec, x: Array) -> Any:
    y, winners = max_pool(dataclasses.replace(spec, finds_winners=True), x)
    return (y, winners), winners


def _max_pool_backward(spec: MaxPoolSpec, winners: Array, cotangents: Any) -> tuple[Array]:
    dy, _ = cotangents
    implementations = definition.add_at_winners, native.add_at_winners
    return (dispatch.run(spec.backend, *implementations, spec, dy, winners, samples=dy.shape[0]),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unpool(size: tuple[int, ...], y: Array, indices: Array) -> Array:
    """x[v] = y[last writer of v];  dy[o] = dx[index(o)] if o wrote there last, and else 0."""
    return definition.unpool(size, y, indices)


def _unpool_backward(size: tuple[int, ...], indices: Array, dx: Array) -> tuple[Array, None]:
    def at_indices(volume: Array) -> Array:
        return jnp.take_along_axis(volume, indices, 1, mode="clip")

    window = lax.broadcasted_iota(jnp.int32, indices.shape, 1)
    wrote = at_indices(definition.last_writers(size, indices)) == window
    return jnp.where(wrote, at_indices(dx), 0), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _avg_pool(spec: AvgPoolSpec, x: Array) -> Array:
    """y[o] = Σ x[v] / count(o);  dx[v] = Σ dy[o] / count(o), over the windows o that hold v."""
    return definition.avg_pool(spec, x)


def _avg_pool_backward(spec: AvgPoolSpec, _: None, dy: Array) -> tuple[Array]:
    spread, on_cpu = definition.spread_over_windows, definition.spread_axis_by_axis
    return (dispatch.run(Backend("avg_pool3d", "xla"), spread, None, spec, dy, on_cpu=on_cpu),)


max_pool = differentiable(_max_pool, definition.max_pool)
unpool = differentiable(_unpool, definition.unpool)
avg_pool = differentiable(_avg_pool, definition.avg_pool)

_max_pool.defvjp(_max_pool_forward, _max_pool_backward)
_unpool.defvjp(lambda size, y, indices: (unpool(size, y, indices), indices), _unpool_backward)
_avg_pool.defvjp(lambda spec, x: (avg_pool(spec, x), None), _avg_pool_backward)
