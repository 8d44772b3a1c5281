"""Attention's gradient rule, which saves no scores."""

import functools
from typing import Any

import jax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from layerkit._attention import definition, native
from layerkit._attention.definition import AttentionSpec, Operands
from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable

Array = jax.Array


def _run_forward(spec: AttentionSpec, q: Array, *others: Any) -> tuple[Array, Array]:
    forms = definition.forward, native.forward
    return dispatch.run(spec.backend, *forms, spec, q, *others, samples=_samples(spec, q))


def _samples(spec: AttentionSpec, q: Array) -> int | None:
    return len(q) if spec.token_axis else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(spec: AttentionSpec, q: Array, k: Array, v: Array, operands: Operands) -> Array:
    """y = p v, with p = softmax(s) and s = q kᵀ + bias (Dao et al. 2022).

    With ds = p·(dy vᵀ − Σ dy·y), the sum being over a query's features, and zero where masked:

        dq = ds k    dk = dsᵀ q    dv = pᵀ dy    dbias = ds
    """
    return _run_forward(spec, q, k, v, operands)[0]


def _forward(spec: AttentionSpec, *primals: Any) -> Any:
    # A bias that is a mask may be as large as the scores, and its gradient would be too.
    wanted = tuple(
        index
        for index, edit in enumerate(spec.of_scores)
        if edit.kind == "add" and primals[3][index][0].perturbed
    )
    inputs = custom_vjp_primal_tree_values(primals)
    results = _run_forward(spec, *inputs)
    return results[0], jax.tree_util.Partial(
        functools.partial(_backward, spec, wanted), inputs, results
    )


def _backward(
    spec: AttentionSpec, wanted: tuple[int, ...], inputs: Any, results: Any, dy: Array
) -> Any:
    forms, samples = (definition.backward, native.backward), _samples(spec, inputs[0])
    dq, dk, dv, *dbiases = dispatch.run(
        spec.backend, *forms, (spec, wanted), inputs, results, dy, samples=samples
    )
    given = dict(zip(wanted, zip(dbiases), strict=True))
    return dq, dk, dv, tuple(given.get(i, (None,) * len(each)) for i, each in enumerate(inputs[3]))


attention = differentiable(_attention, definition.attention)

_attention.defvjp(_forward, lambda _, backward, dy: backward(dy), symbolic_zeros=True)
