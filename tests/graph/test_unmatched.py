"""The report lists every costly part that is left, and says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from layerkit import accelerate
from layerkit.acceleration import report
from tests.acceleration.compare import lowered
from tests.support import normal

X, W = normal((2, 6, 2, 4), (4, 4))
NUMBERS = "NHWC", "HWIO", "NHWC"


def by_hand(x, weigh):
    return jnp.einsum("bhqk,bkhd->bqhd", weigh(jnp.einsum("bqhd,bkhd->bhqk", x, x)), x)


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (lambda x: jnp.tanh(x) + x.sum(), []),
        (lambda x: jnp.tanh(x @ W) @ W, ["dense", "dense"]),
        (lambda x: by_hand(x, lambda s: jax.nn.softmax(s, where=s > -1)), ["attention"]),
        (lambda x: by_hand(x, jnp.exp), ["batched product"] * 2),
        (lambda x: ((s := jnp.exp(x @ W)) @ W, s.sum()), ["dense", "dense"]),
        (jax.custom_batching.sequential_vmap(lambda x: x @ W), ["custom_vmap_call"]),
        (lambda x: by_hand(x, jax.nn.relu), ["batched product"] * 2),
        (lambda x: lax.map(lambda x: x @ W, x), ["scan", "dense"]),
        (
            lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y @ W, x),
            ["while loop", "dense"],
        ),
        (
            lambda x: jax.checkpoint(lambda x: lax.cond(x.sum() > 0, jnp.sort, jnp.sin, x))(x),
            ["sort"],
        ),
        (lambda x: jnp.fft.rfft(x), ["Fourier transform"]),
        (lambda x: jnp.linalg.cholesky(W @ W.T), ["linear algebra"]),
        (lambda x: jax.pure_callback(np.sin, x, x), ["outside code"]),
        (lambda x: lax.reduce_window(x, jnp.inf, lax.min, (1, 2, 2, 1)), ["min pool"]),
    ],
)
def test_what_is_left_is_listed_and_runs_as_written(function, layers):
    rows = report(function, X)
    assert [row.layer for row in rows] == layers
    assert all(row.reason and row.input and not row.replaced for row in rows)
    if layers != ["outside code"]:
        assert lowered(accelerate(function), X).count("\n") == lowered(function, X).count("\n")


def test_a_part_beside_a_fusion_is_listed_once():
    def model(x):
        y = lax.conv_general_dilated(x, W[None, None], (1, 1), "SAME", None, None, NUMBERS)
        return lax.map(lambda y: y @ W, jax.nn.relu(y + x))

    layers = ["convolution", "scan", "dense", "fused: convolution + sum + relu"]
    assert [row.layer for row in report(model, X)] == layers
