"""The gradient rule of the RNN, the LSTM and the GRU: backpropagation through time."""

import functools
import math
from typing import Any

import jax
from jax import Array

from layerkit._core import autodiff, dispatch
from layerkit.recurrent import definition, native, xla
from layerkit.recurrent.schedule import Schedule

Spec = tuple[dispatch.Backend, definition.Cell]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rule(spec: Spec, *args: Any) -> tuple[Array, Any, Any]:
    """`definition.run`, with a gradient that keeps only the recurrence inside the loop.

    The forward pass saves each step's gates, and the state `c, h` that it started from. The
    backward pass carries `dc', dh'` from the last step to the first. `da` is the gradient at
    the gates' sums, `W` the input kernel, `U` the hidden kernel and `p` the peepholes.

    RNN, whose one gate is its output `h'`::

        da = dh'·(1 - h'²) for tanh, or dh'·[h' > 0] for ReLU         dh = da Uᵀ

    LSTM::

        da_o = dh'·tanh(c')·o(1 - o)
        dc' += dh'·o·(1 - tanh²(c')) + p_o·da_o
        da_i = dc'·g·i(1 - i)        da_f = dc'·c·f(1 - f)        da_g = dc'·i·(1 - g²)
        dc   = dc'·f + p_i·da_i + p_f·da_f                        dh   = da Uᵀ

    GRU, with `da_n = dh'·(1 - z)(1 - n²)` and `da_z = dh'·(h - n)·z(1 - z)`::

        reset after:   da_r = da_n·(h U_n + b_n)·r(1 - r)
                       dh   = dh'·z + [da_r, da_z, r·da_n] Uᵀ
        reset before:  da_r = (da_n U_nᵀ)·h·r(1 - r)
                       dh   = dh'·z + r·(da_n U_nᵀ) + [da_r, da_z] U_rzᵀ

    A masked step hands `dc', dh'` on, a restart sends `dc, dh` to the initial state, and a
    frozen step drops them. Then, over all steps at once, `dx = da Wᵀ`, `dW = xᵀ da`,
    `db = Σ da` and `dU = hᵀ da`; for the GRU's `U_n`, `hᵀ (r·da_n)` or `(r·h)ᵀ da_n`.
    """
    backend, cell = spec
    forms, samples = (definition.run, native.run), _samples(args[1])
    return dispatch.run(backend, *forms, cell, *args, on_gpu=xla.run_on_gpu, samples=samples)


def _samples(x: Array) -> int:
    return math.prod(x.shape[:-2])


def _forward(
    spec: Spec, params: Any, x: Array, state: Any, initial_state: Any, schedule: Schedule
) -> tuple[Any, Any]:
    backend, cell = spec
    args = params, x, state, initial_state, schedule
    results, saved = dispatch.run(
        backend, xla.forward, native.forward, cell, *args, samples=_samples(x)
    )
    return results, (params, x, schedule, saved)


def _backward(spec: Spec, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    backend, cell = spec
    gradients = dispatch.run(
        backend,
        xla.backward,
        native.backward,
        cell,
        *residuals,
        cotangents,
        samples=_samples(residuals[1]),
    )
    return *gradients, None


def gated_recurrence(spec: Spec, *args: Any) -> tuple[Array, Any, Any]:
    """What forward mode differentiates."""
    _, cell = spec
    return definition.run(cell, *args)


_rule.defvjp(_forward, _backward)
recurrence = autodiff.differentiable(_rule, gated_recurrence)
