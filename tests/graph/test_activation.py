"""Activations are known by their values, and never by the name of the function that holds them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit._graph.equations import WALKER
from layerkit._graph.layers import activation
from layerkit.relevance import ZPlus, explain
from tests.support import assert_close, normal

X, KERNEL = normal((3, 4), (4, 5))


def kernels_activation(function):
    graph = WALKER.graph(jax.make_jaxpr(function)(X))
    last = graph.outputs[0].producer
    found = activation.rectifier(last) or activation.gated(last, graph.sole_consumers())
    assert found is None or found[1] is graph.inputs[0]
    return found and (str(found[0]), found[0].slope_at_zero)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.nn.relu, ("relu", 0)),
        (lambda x: jnp.maximum(0, x), ("relu", 0.5)),
        (lambda x: jnp.where(x > 0, x, 0.25 * x), ("leaky relu", 0.25)),
        (lambda x: jax.nn.leaky_relu(x, 0.25), ("leaky relu", 1)),
        (jax.nn.gelu, ("gelu_tanh", 0)),
        (lambda x: x * (1 + jax.lax.erf(x / 2**0.5)) / 2, ("gelu", 0)),
        (lambda x: x / 2 + x / 2 * jnp.tanh(x / 2), ("silu", 0)),
        (lambda x: jnp.maximum(x, 0.1), None),
        (lambda x: jnp.where(x > 0, x, 0), None),
        (lambda x: x * jax.nn.sigmoid(1.702 * x), None),
        (lambda x: x * jax.lax.stop_gradient(jax.nn.sigmoid(x)), None),
        (lambda x: (x * (gate := jax.nn.sigmoid(x)), gate), None),
    ],
)
def test_what_the_kernels_have(function, expected):
    assert kernels_activation(function) == expected


def named(name, function):
    def renamed(*args):
        return function(*args)

    renamed.__name__ = name
    return jax.jit(renamed)


def relevance(function):
    return explain(lambda x: function(x @ KERNEL) @ np.abs(KERNEL.T), X, rules=ZPlus()).relevance


@pytest.mark.parametrize(
    ("library", "by_hand"),
    [
        (jax.nn.hard_sigmoid, lambda z: jnp.clip(z + 3, 0, 6) / 6),
        (jax.nn.log_sigmoid, lambda z: -jax.nn.softplus(-z)),
        (
            lambda z: jnp.hypot(z, z[::-1]),
            lambda z: named("length", jnp.hypot.__wrapped__)(z, z[::-1]),
        ),
        (lambda z: jax.nn.relu(z + 2), named("hard_sigmoid", lambda z: jax.nn.relu(z + 2))),
    ],
)
def test_an_explanation_does_not_depend_on_a_name(library, by_hand):
    assert_close(relevance(by_hand), relevance(library))
