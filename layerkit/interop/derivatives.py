"""Identities whose derivatives are those of PyTorch's autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Arrays = Sequence[jax.Array]


@jax.custom_jvp
def unrecorded(old: jax.Array, new: jax.Array) -> jax.Array:
    """A write that autograd does not see: the gradient goes to the tensor as it was."""
    return new


unrecorded.defjvp(lambda primals, tangents: (unrecorded(*primals), tangents[0]))


def as_weight(weight: jax.Array, why_untrainable: str | None) -> jax.Array:
    if why_untrainable and jnp.issubdtype(weight.dtype, jnp.inexact):
        return without_derivative(why_untrainable, [weight], [])[0]
    return _descending(weight) if jnp.iscomplexobj(weight) else weight


@jax.custom_jvp
def _descending(weight: jax.Array) -> jax.Array:
    """JAX's gradient is the conjugate of PyTorch's, and a step against it need not go downhill."""
    return weight


_descending.defjvp(lambda primals, tangents: (_descending(*primals), jnp.conj(tangents[0])))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(reason: str, outputs: Arrays, inputs: Arrays) -> Arrays:
    """`outputs`. Differentiating by them, or by `inputs`, raises."""
    return outputs


@without_derivative.defjvp
def _(reason: str, primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(f"from_torch: the module cannot be differentiated: {reason}")


def with_backward(
    backward: Callable[[Arrays, Any], Any],
    saved_outputs: Sequence[int | None],
    outputs: Arrays,
    inputs: Arrays,
    saved: Arrays,
    *,
    key: Any,
) -> Arrays:
    """`outputs`, whose gradients reach `inputs` by `backward([*gradients, *saved], key)`.

    `saved_outputs` says for each of `saved` which output it is, if any. Such a one has this
    derivative in turn.
    """

    @jax.custom_vjp
    def attach(outputs: Arrays, inputs: Arrays, saved: Arrays, key: Any) -> Arrays:
        return outputs

    def forward(outputs: Arrays, inputs: Arrays, saved: Arrays, key: Any) -> Any:
        results = attach(outputs, inputs, saved, key)
        own = [x if i is None else results[i] for i, x in zip(saved_outputs, saved, strict=True)]
        return results, (own, key)

    def pullback(residuals: Any, gradients: Arrays) -> Any:
        saved, key = residuals
        return None, list(backward([*gradients, *saved], key)[0]), None, None

    attach.defvjp(forward, pullback)
    return attach(list(outputs), list(inputs), list(saved), key)
