"""Layer norm and RMS norm, over the last axis: the op that `accelerate` runs them on."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit._core.native import Library, Options, float_bits

Array = jax.Array

# The backward pass sums over the rows in slices of at least so many entries.
_SLICE_ENTRIES, _MOST_SLICES = 1 << 15, 256


@dataclasses.dataclass(frozen=True)
class RowNormSpec:
    epsilon: float
    # An RMS norm does not.
    centres: bool
    backend: dispatch.Backend


def normalize_rows(spec: RowNormSpec, x: Array, scale: Array, bias: Array) -> Array:
    x = x - x.mean(-1, keepdims=True) if spec.centres else x
    unit = x * lax.rsqrt(lax.square(x).mean(-1, keepdims=True) + spec.epsilon)
    return unit * lax.broadcast(scale, x.shape[:-1]) + lax.broadcast(bias, x.shape[:-1])


def _backward(spec: RowNormSpec, x: Array, scale: Array, dy: Array) -> tuple[Array, ...]:
    return jax.vjp(functools.partial(normalize_rows, spec), x, scale, scale)[1](dy)


def _options(spec: RowNormSpec) -> Options:
    return {"epsilon": float_bits(spec.epsilon), "centres": spec.centres}


def _native(library: Library, spec: RowNormSpec, x: Array, *weights: Array) -> Array:
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return library.call("row_norm", [result], x, *weights, options=_options(spec), sample_inputs=1)[
        0
    ]


def _native_backward(
    library: Library, spec: RowNormSpec, x: Array, scale: Array, dy: Array
) -> Sequence[Array]:
    slices = min(-(-x.size // _SLICE_ENTRIES), math.prod(x.shape[:-1]), _MOST_SLICES)
    sums = jax.ShapeDtypeStruct((slices, len(scale)), x.dtype)
    dx, dscale, dbias = library.call(
        "row_norm_backward",
        [jax.ShapeDtypeStruct(x.shape, x.dtype), sums, sums],
        *(x, scale, dy),
        options=_options(spec),
        batch_axes=([0, None, 0], [0, None, None]),
    )
    return dx, dscale.sum(0), dbias.sum(0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _row_norm(spec: RowNormSpec, x: Array, scale: Array, bias: Array) -> Array:
    """y = u·scale + bias, with u = (x − mean)·r and r = (var + ε)^−½ (Ba et al. 2016).

    With du = dy·scale, and means along a row, of which an RMS norm lacks the first:

        dx = r·(du − mean(du) − u·mean(du·u))    dscale = Σ dy·u    dbias = Σ dy
    """
    return dispatch.run(spec.backend, normalize_rows, _native, spec, x, scale, bias, samples=len(x))


def _row_norm_backward(spec: RowNormSpec, saved: Any, dy: Array) -> Any:
    return dispatch.run(
        spec.backend, _backward, _native_backward, spec, *saved, dy, samples=len(dy)
    )


row_norm = differentiable(_row_norm, normalize_rows)

_row_norm.defvjp(lambda spec, *inputs: (row_norm(spec, *inputs), inputs[:2]), _row_norm_backward)
