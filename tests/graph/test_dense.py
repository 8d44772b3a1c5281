"""A large product runs as a pointwise convolution, in whichever layout its operands come."""

import jax
import jax.numpy as jnp
import pytest

from layerkit import accelerate
from layerkit.acceleration import report
from tests.acceleration.compare import assert_same, count, fused, lowered, replaced, with_gradients
from tests.support import normal

X, W, B = normal((2, 90, 120), (120, 100), (100,))
W = W / 10

FORMS = {
    "Flax's": lambda x, w, b: x @ w + b[None, None],
    "weights first": lambda x, w, b: jax.vmap(jax.vmap(lambda row: w.T @ jnp.sin(row) + b))(x),
    "heads in": lambda x, w, b: jnp.einsum("bti,ihd->bhtd", x, w.reshape(120, 4, 25)),
    "heads out": lambda x, w, b: jnp.einsum(
        "bhtd,hdo->bto", x.reshape(2, 90, 4, 30).swapaxes(1, 2), w.reshape(4, 30, 100)
    ),
    "time first": lambda x, w, b: x.swapaxes(0, 1) @ w + b[None, None],
    "a bias for each row": lambda x, w, b: x @ w + b[None, :90, None],
}


@pytest.mark.parametrize("name", FORMS)
def test_it_is_found_and_means_the_same(name):
    assert replaced(FORMS[name], X, W, B) == ["dense"]
    assert_same(FORMS[name], X, W, B)


def test_an_mlp_is_two_kernels_and_no_transpose(instruction_set):
    def block(x, w, v):
        return x + jnp.tensordot(jax.nn.gelu(x @ w.T, False), v, (-1, -1))

    w, v = (each / 10 for each in normal((300, 120), (120, 300)))
    assert fused(block, X, w, v) == ["gelu + convolution + sum"]
    assert count("transpose", lowered(accelerate(block), X, w, v)) == 0
    assert count("dot_general", lowered(with_gradients(accelerate(block)), X, w, v)) == 0
    assert_same(block, X, w, v)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, :8] @ W, "as fast"),
        (lambda x: x.astype(jnp.bfloat16) @ W.astype(jnp.bfloat16), "as fast"),
        (lambda x: jnp.einsum("bti,to->bio", x, W[:90]), "not the last"),
    ],
)
def test_others_are_left_to_xla(function, reason):
    (row,) = report(function, X)
    assert reason in row.reason
