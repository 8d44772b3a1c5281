"""The gradient rule of the recurrent layers: backpropagation through time.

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

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from layerkit._core import autodiff, dispatch
from layerkit.recurrent import definition, native, xla
from layerkit.recurrent.schedule import Schedule

Spec = tuple[dispatch.Backend, definition.Cell]

# The kernels repack the weights at every call. Fewer steps than this, over the whole batch, do not
# repay that: a stream that is fed one step at a time.
_FEWEST_NATIVE_STEPS = 16


class Passes(NamedTuple):
    """One implementation of a layer: inference, and the two passes of training."""

    run: Callable[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _for_steps(backend: dispatch.Backend, x: Array) -> dispatch.Backend:
    """This is asked within the rule, where `x` has the axes of any `vmap` around it."""
    steps = math.prod(x.shape[:-1])
    are_few = jax.export.is_symbolic_dim(steps) or steps < _FEWEST_NATIVE_STEPS
    is_free = backend.implementation is None
    return dispatch.Backend(backend.op, "xla") if is_free and are_few else backend


def through_time(
    op: Callable[..., Any],
    *,
    plain: Passes,
    kernels: Passes,
    run_on_gpu: Callable[..., Any] | None = None,
) -> Callable[..., tuple[Array, Any, Any]]:
    """Gives `op(spec, params, x, state, initial_state, schedule)` its gradient and its kernels."""

    def run_pass(name: str, spec: Spec, params: Any, x: Array, *rest: Any, **forms: Any) -> Any:
        (backend, cell), samples = spec, math.prod(x.shape[:-2])
        functions = getattr(plain, name), getattr(kernels, name)
        return dispatch.run(
            _for_steps(backend, x), *functions, cell, params, x, *rest, samples=samples, **forms
        )

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def rule(spec: Spec, *args: Any) -> tuple[Array, Any, Any]:
        return run_pass("run", spec, *args, on_gpu=run_on_gpu)

    def forward(
        spec: Spec, params: Any, x: Array, state: Any, initial_state: Any, schedule: Schedule
    ) -> tuple[Any, Any]:
        results, saved = run_pass("forward", spec, params, x, state, initial_state, schedule)
        return results, (params, x, schedule, saved)

    def backward(spec: Spec, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
        return *run_pass("backward", spec, *residuals, cotangents), None

    rule.defvjp(forward, backward)
    return autodiff.differentiable(rule, op, takes_any_batch=True)


def gated_recurrence(spec: Spec, *args: Any) -> tuple[Array, Any, Any]:
    """What forward mode differentiates."""
    _, cell = spec
    return definition.run(cell, *args)


recurrence = through_time(
    gated_recurrence,
    plain=Passes(definition.run, xla.forward, xla.backward),
    kernels=Passes(native.run, native.forward, native.backward),
    run_on_gpu=xla.run_on_gpu,
)
