"""The gradient rule of resampling."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit.conv3d.resizing import definition, native
from layerkit.conv3d.resizing.definition import ResampleSpec


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _resample(spec: ResampleSpec, x: jax.Array) -> jax.Array:
    """y[o] = Σ w(o, v)·x[v];  dx[v] = Σ w(o, v)·dy[o].

    The gradient is a resampling too, which gathers where JAX's own would scatter.
    """
    has_kernel = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    return dispatch.run(
        spec.backend if has_kernel else dispatch.Backend("resize3d", "xla"),
        definition.resample,
        native.resample,
        spec,
        x,
        on_cpu=definition.resample_on_cpu,
        samples=x.shape[0],
        takes_half_types=True,
    )


def _resample_backward(spec: ResampleSpec, _: None, dy: jax.Array) -> tuple[jax.Array]:
    return (resample(dataclasses.replace(spec, transposed=not spec.transposed), dy),)


resample = differentiable(_resample, definition.resample)

_resample.defvjp(lambda spec, x: (resample(spec, x), None), _resample_backward)
