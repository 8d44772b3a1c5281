"""Gradient rules of normalisation.

`train` is `moments` followed by `normalize`, with one rule that passes over the data less often.
It serves group norm too. The two also stand apart, for batch norm's masks, for a sum over devices
between them, and for inference. Every backward function is itself differentiable.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit.norm import definition, native, xla_gpu
from layerkit.norm.definition import NormSpec

Array = jax.Array

_run = functools.partial(dispatch.run, takes_half_types=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _moments(spec: NormSpec, x: Array, mask: Array | None) -> tuple[Array, Array]:
    """dx = (dmean + 2·dvar·(x − mean)) / count, and zero where the mask hides."""
    return _take_moments(spec, x, mask)


def _take_moments(spec: NormSpec, x: Array, mask: Array | None) -> tuple[Array, Array]:
    forms = definition.moments, native.moments
    return _run(spec.backend, *forms, spec, x, mask, on_gpu=xla_gpu.moments, samples=_samples(x))


def _samples(x: Array) -> int:
    return x.shape[0] if x.ndim else 1


def settled(spec: NormSpec, statistics: Sequence[Array]) -> Sequence[Array]:
    """The same values, of which XLA cannot see where they come from.

    It would work out their formulas again for every entry of a volume, which for a group norm is
    three times as slow. Its own `optimization_barrier` is gone by the time it decides that.
    """
    return _run(spec.backend, lambda _, arrays: arrays, native.copies, spec, statistics)


def _moments_forward(spec: NormSpec, x: Array, mask: Array | None) -> Any:
    mean, var = moments(spec, x, mask)
    return (mean, var), (x, mean, mask)


def _moments_backward(spec: NormSpec, saved: Any, cotangents: Any) -> tuple[Array, None]:
    x, mean, mask = saved
    count = jnp.maximum(definition.count(spec, x, mask), 1)
    dmean, dvar = map(
        spec.spread, settled(spec, [spec.pooled(each) / count for each in cotangents])
    )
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
    zero = jnp.zeros_like(mean)
    dx = definition.affine(spec, dy, zero, definition.gain(spec, var, scale), zero, mask)
    return dx, *_feature_gradients(spec, dy, x, mean, var, scale, mask), None


def _feature_gradients(
    spec: NormSpec, dy: Array, x: Array, mean: Array, var: Array, scale: Array, mask: Array | None
) -> tuple[Array, Array, Array, Array]:
    """`dmean`, `dvar`, `dscale` and `dbias` of `normalize`."""
    sums = definition.gradient_sums, native.gradient_sums
    s, p = _run(spec.backend, *sums, spec, dy, x, mean, mask, samples=_samples(x))
    r = jax.lax.rsqrt(var + spec.epsilon)
    return -s * scale * r, -0.5 * p * scale * r**3, p * r, s


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _train(spec: NormSpec, x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    """The gradient of Ioffe and Szegedy (2015), plus what arrives at the mean and variance.

    With d = x − mean, and g and r as in `normalize`:

        dx = g·(dy − mean(dy) − d·r²·mean(dy·d)) + (dmean + 2·dvar·d) / count

    In a group norm (Wu and He 2018) the means also run over a group's channels, with each
    channel's scale inside them.
    """
    mean, var = _take_moments(spec, x, None)
    return definition.normalize(spec, x, mean, var, scale, bias, None), mean, var


def _train_forward(spec: NormSpec, x: Array, scale: Array, bias: Array) -> Any:
    y, mean, var = train(spec, x, scale, bias)
    return (y, mean, var), (x, mean, var, scale)


def _train_backward(spec: NormSpec, saved: Any, cotangents: Any) -> tuple[Array, Array, Array]:
    (x, mean, var, scale), (dy, dmean, dvar) = saved, cotangents
    via_mean, via_var, dscale, dbias = _feature_gradients(spec, dy, x, mean, var, scale, None)
    count = jnp.maximum(definition.count(spec, x, None), 1)
    slope, offset = 2 * spec.pooled(dvar + via_var) / count, spec.pooled(dmean + via_mean) / count
    terms = dy, x, mean, definition.gain(spec, var, scale), slope, offset
    forms = definition.input_gradient, native.input_gradient
    dx = _run(spec.backend, *forms, spec, *terms, samples=_samples(x))
    return dx, dscale, dbias


moments = differentiable(_moments, definition.moments)
normalize = differentiable(_normalize, definition.normalize)
train = differentiable(_train, definition.train)

_moments.defvjp(_moments_forward, _moments_backward)
_normalize.defvjp(lambda spec, *inputs: (normalize(spec, *inputs), inputs), _normalize_backward)
_train.defvjp(_train_forward, _train_backward)
