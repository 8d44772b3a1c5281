"""Gradient rules of normalisation.

Training chains the two rules. With `r = (var + ε)^−½` and `d = x − mean`, their sum is the
gradient of Ioffe and Szegedy (2015):

    dx = scale·r·(dy − mean(dy) − d·r²·mean(dy·d))

Both are written in differentiable operations, so that this gradient has a gradient too. Keeping
them apart leaves room between them for the sum over devices.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit.norm import definition, native
from layerkit.norm.definition import NormSpec

Array = jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _moments(spec: NormSpec, x: Array, mask: Array | None) -> tuple[Array, Array]:
    """dx = (dmean + 2·dvar·(x − mean)) / count, and zero where the mask hides."""
    return dispatch.run(spec.backend, definition.moments, native.moments, spec, x, mask)


def _moments_forward(spec: NormSpec, x: Array, mask: Array | None) -> Any:
    mean, var = moments(spec, x, mask)
    return (mean, var), (x, mean, mask)


def _moments_backward(spec: NormSpec, saved: Any, cotangents: Any) -> tuple[Array, None]:
    x, mean, mask = saved
    count = jnp.maximum(definition.count(spec, x, mask), 1)
    dmean, dvar = (spec.spread(cotangent / count) for cotangent in cotangents)
    dx = dmean + 2 * dvar * definition.centred(spec, x, mean, mask)
    return definition.visible(dx, mask).astype(x.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(spec: NormSpec, *inputs: Any) -> Array:
    """y = (x − mean)·g + bias, with g = scale·r and r = (var + ε)^−½.

    With s = Σ dy and p = Σ dy·(x − mean), both over the visible entries:

        dx = dy·g    dmean = −s·g    dvar = −p·g·r² / 2    dscale = p·r    dbias = s
    """
    return definition.normalize(spec, *inputs)


def _normalize_backward(spec: NormSpec, inputs: Any, dy: Array) -> Any:
    x, mean, var, scale, _, mask = inputs
    sums = definition.gradient_sums, native.gradient_sums
    total, product = dispatch.run(spec.backend, *sums, spec, dy, x, mean, mask)
    inverse_deviation = jax.lax.rsqrt(var + spec.epsilon)
    gain, zero = scale * inverse_deviation, jnp.zeros_like(mean)
    dx = definition.affine(spec, dy, zero, gain, zero, mask)
    dvar = -0.5 * product * gain * inverse_deviation**2
    return dx, -total * gain, dvar, product * inverse_deviation, total, None


moments = differentiable(_moments, definition.moments)
normalize = differentiable(_normalize, definition.normalize)

_moments.defvjp(_moments_forward, _moments_backward)
_normalize.defvjp(lambda spec, *inputs: (normalize(spec, *inputs), inputs), _normalize_backward)
