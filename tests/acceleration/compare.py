"""An accelerated function is checked against the function itself."""

import re

import jax
import jax.numpy as jnp

from layerkit import accelerate
from layerkit.acceleration import report
from tests.support import assert_close


def with_gradients(function):
    """The output, and the gradients of a loss in which no two entries weigh the same."""

    def loss(*args):
        output = function(*args)
        weighted = [
            (y * jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)).sum()
            for y in jax.tree.leaves(output)
            if jnp.issubdtype(y.dtype, jnp.floating)
        ]
        return sum(weighted), output

    def both(*args):
        gradients, output = jax.grad(loss, tuple(range(len(args))), has_aux=True)(*args)
        return output, gradients

    return both


def assert_same(function, *args, tolerance=5e-5):
    """Compares values and gradients, with `accelerate` inside `grad` and outside it."""
    forms = with_gradients(function), with_gradients(accelerate(function))
    forms += (accelerate(forms[0]),)
    expected, *results = jax.jit(lambda *args: [form(*args) for form in forms])(*args)
    for result in results:
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, expected)
        assert_close(result, expected, tolerance)


def replaced(function, *args):
    layers = [row.layer for row in report(function, *args) if row.replaced]
    return [layer for layer in layers if not layer.startswith("fused")]


def fused(function, *args):
    layers = [row.layer for row in report(function, *args)]
    return [layer.removeprefix("fused: ") for layer in layers if layer.startswith("fused")]


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def count(operation, text):
    return len(re.findall(rf"stablehlo\.{operation}\b", text))
