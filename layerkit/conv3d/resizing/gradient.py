"""The gradient rule of resampling."""

import dataclasses
import functools
from typing import Any

import jax

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit.conv3d.resizing import definition
from layerkit.conv3d.resizing.definition import ResampleSpec

_PLAIN_JAX = dispatch.Backend("resize3d", "xla")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _resample(spec: ResampleSpec, x: jax.Array) -> jax.Array:
    """y[o] = Σ w(o, v)·x[v];  dx[v] = Σ w(o, v)·dy[o].

    The gradient is a resampling too, which gathers where JAX's own would scatter.
    """
    form: Any = definition.resample_on_cpu
    return dispatch.run(_PLAIN_JAX, definition.resample, form, spec, x, on_cpu=form)


def _resample_backward(spec: ResampleSpec, _: None, dy: jax.Array) -> tuple[jax.Array]:
    return (resample(dataclasses.replace(spec, transposed=not spec.transposed), dy),)


resample = differentiable(_resample, definition.resample)

_resample.defvjp(lambda spec, x: (resample(spec, x), None), _resample_backward)
