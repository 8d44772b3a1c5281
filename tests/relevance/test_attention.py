"""Attention and squeeze-and-excitation, against loops in NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from layerkit.relevance import Epsilon, epsilon_plus
from tests.relevance.oracles import epsilon_rule, explained, kinds, sigmoid, stabilize, sum_rule
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

LENGTH, WIDTH, HEADS = 4, 6, 2
X, START, KERNELS = normal((2, LENGTH, WIDTH), (2, LENGTH, WIDTH), (4, WIDTH, WIDTH), dtype=float)
KERNELS /= 2
VISIBLE = np.tril(np.ones((LENGTH, LENGTH), bool))


def attention_by_loops(x, start, method):
    q, k, v = (x @ kernel for kernel in KERNELS[:3])
    size = WIDTH // HEADS
    heads = [(t, slice(h * size, (h + 1) * size)) for t in range(LENGTH) for h in range(HEADS)]
    mixed, saved = np.zeros_like(x), []
    for t, head in heads:
        products = q[t, head] * k[: t + 1, head]
        logits = products.sum(1) / np.sqrt(size)
        weights = np.exp(logits) / np.exp(logits).sum()
        mixed[t, head] = weights @ v[: t + 1, head]
        saved.append((products, logits, weights))

    at_mixed = epsilon_rule(mixed, KERNELS[3], 0, start, 0)
    at_q, at_k, at_v = np.zeros((3, *x.shape))
    for (t, head), (products, logits, weights) in zip(heads, saved, strict=True):
        factors = 2 if method == "attn_lrp" else 1
        parts = weights[:, None] * v[: t + 1, head]
        parts *= at_mixed[t, head] / stabilize(factors * mixed[t, head], 0)
        at_v[: t + 1, head] += parts
        if method == "attn_lrp":
            at_logits = logits * (parts.sum(1) - weights * parts.sum())
            halves = products * (at_logits / (2 * products.sum(1)))[:, None]
            at_q[t, head] += halves.sum(0)
            at_k[: t + 1, head] += halves
    pairs = zip(KERNELS, (at_q, at_k, at_v), strict=False)
    return sum(epsilon_rule(x, kernel, 0, relevance, 0) for kernel, relevance in pairs)


def by_hand(mask):
    def model(x):
        q, k, v = (
            (x @ kernel).reshape(-1, LENGTH, HEADS, 3).swapaxes(1, 2) for kernel in KERNELS[:3]
        )
        weights = mask(q @ k.swapaxes(2, 3) / np.sqrt(3), VISIBLE[None, None])
        return (weights @ v).swapaxes(1, 2).reshape(x.shape) @ KERNELS[3]

    return model


def flax_params():
    split = [{"kernel": jnp.array(kernel.reshape(WIDTH, HEADS, -1))} for kernel in KERNELS[:3]]
    out = {"kernel": jnp.array(KERNELS[3].reshape(HEADS, -1, WIDTH))}
    return dict(zip(("query", "key", "value", "out"), [*split, out], strict=True))


def in_nnx():
    model = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    nnx.update(model, flax_params())
    return lambda x: model(x, mask=VISIBLE[None, None])


def in_linen():
    model = nn.MultiHeadDotProductAttention(HEADS, use_bias=False)
    return lambda x: model.apply({"params": flax_params()}, x, mask=VISIBLE[None, None])


def in_equinox():
    model = eqx.tree_at(
        lambda m: [p.weight for p in (m.query_proj, m.key_proj, m.value_proj, m.output_proj)],
        eqx.nn.MultiheadAttention(HEADS, WIDTH, key=jax.random.key(0)),
        [jnp.array(kernel.T) for kernel in KERNELS],
    )
    return jax.vmap(lambda x: model(x, x, x, VISIBLE))


MODELS = {
    "nnx": in_nnx,
    "linen": in_linen,
    "equinox": in_equinox,
    "where": lambda: by_hand(lambda z, seen: jax.nn.softmax(jnp.where(seen, z, -jnp.inf))),
    "added": lambda: by_hand(lambda z, seen: jax.nn.softmax(z + np.where(seen, 0, -np.inf))),
    "finite": lambda: by_hand(lambda z, seen: jax.nn.softmax(z - 1e9 * ~seen)),
    "option": lambda: by_hand(lambda z, seen: jax.nn.softmax(z, where=seen)),
}


@pytest.mark.parametrize("method", ["attn_lrp", "cp_lrp"])
@pytest.mark.parametrize("name", MODELS)
def test_masked_attention_matches_loops(name, method):
    rules = epsilon_plus(dense=Epsilon(0), attention=method, stabilizer=0)
    result = explained(MODELS[name](), X, output_relevance=START, rules=rules)
    expected = [attention_by_loops(x, start, method) for x, start in zip(X, START, strict=True)]
    # `jax.nn.dot_product_attention`, which NNX calls, takes its softmax in float32.
    assert_close(result.relevance, np.array(expected), 1e-5 if name == "nnx" else 1e-9)
    assert "attention" in kinds(result)
    assert ("softmax" in kinds(result)) == (method == "attn_lrp")


def test_a_wholly_masked_row_stays_finite():
    def hide_all(logits, _):
        return jax.nn.softmax(logits + jnp.full(logits.shape, np.finfo(float).min))

    assert np.abs(explained(by_hand(hide_all), X).relevance).max() < 100


def test_squeeze_and_excitation_leaves_all_to_the_signal():
    def block(x):
        y = x @ KERNELS[0]
        excitation = jax.nn.sigmoid(jax.nn.relu(y.mean(1) @ KERNELS[1]) @ KERNELS[2])
        return x + y * excitation[:, None]

    y = X @ KERNELS[0]
    gate = sigmoid((y.mean(1) @ KERNELS[1]).clip(0) @ KERNELS[2])[:, None]
    skip, branch = sum_rule(X, y * gate, START)
    result = explained(block, X, output_relevance=START, rules=Epsilon())
    assert kinds(result) == ["dense", "gate", "sum"]
    assert_close(result.relevance, skip + epsilon_rule(X, KERNELS[0], 0, branch), 1e-9)
