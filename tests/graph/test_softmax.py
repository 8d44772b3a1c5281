"""Softmaxes and their logarithms, in the ways that they are written, and their near misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit._graph.layers import softmax
from layerkit._graph.tracing import Walker
from tests.support import normal


def normalized(weights, others=None):
    return weights / (weights if others is None else others).sum(0, keepdims=True)


@pytest.mark.parametrize(
    ("function", "matcher", "expected"),
    [
        (jax.nn.softmax, softmax.softmax, ((1,), 1)),
        (lambda z: normalized(jnp.exp(z)), softmax.softmax, ((0,), 1)),
        (lambda z: normalized(3.0**z), softmax.softmax, ((0,), np.log(3))),
        (lambda z: jnp.exp(jax.nn.log_softmax(z)), softmax.softmax, ((1,), 1)),
        (lambda z: z - jax.nn.logsumexp(z, 0, keepdims=True), softmax.log_softmax, ((0,), 1)),
        (lambda z: normalized(z**2), softmax.softmax, None),
        (lambda z: normalized(jnp.exp(z), jnp.exp(2 * z)), softmax.softmax, None),
        (lambda z: z - jnp.log2(jnp.exp(z).sum(0, keepdims=True)), softmax.log_softmax, None),
    ],
)
def test_matches_and_near_misses(function, matcher, expected):
    graph = Walker("values").graph(jax.make_jaxpr(function)(normal((3, 4))))
    graph.inputs[0].dependent = True
    for node in graph.nodes:
        node.output.dependent = bool(node.dependents)
    match = matcher(graph.outputs[0].producer)
    assert match == (expected and (graph.inputs[0], expected[0], pytest.approx(expected[1])))
