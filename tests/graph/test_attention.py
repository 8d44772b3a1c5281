"""Attention is found however it is written, and the kernel gives what the function gave."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st

from layerkit import accelerate
from layerkit.acceleration import report
from layerkit.interop import from_torch
from tests.acceleration.compare import assert_same, replaced, with_gradients
from tests.support import assert_close, normal

TOKENS = 21
Q, K, V, BIAS = normal(*[(2, TOKENS, 4, 6)] * 3, (1, 4, TOKENS, TOKENS))
LENGTHS = np.array([TOKENS, 9], np.int32)
VALID = np.arange(TOKENS) < LENGTHS[:, None]
SCATTERED = np.random.default_rng(0).random((2, 1, TOKENS, TOKENS)) < 0.7


def by_hand(q, k, v, weigh):
    return jnp.einsum("bhqk,bkhd->bqhd", weigh(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


def weighing(weigh):
    return lambda q, k, v, b: by_hand(q, k, v, lambda s: weigh(s, b))


def past():
    return jnp.tri(TOKENS, dtype=bool)[None, None]


def in_windows(s, b):
    """As Swin adds a mask for each window."""
    shifted = s.reshape(1, 2, 4, TOKENS, TOKENS) + jnp.where(SCATTERED, 0, -100.0)[None]
    return jax.nn.softmax(shifted.reshape(s.shape) + b)


def transposed(q, k, v, _):
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->bhkq", k, q), 2)
    return jnp.einsum("bkhd,bhkq->bhdq", v, weights)


def merged_heads(q, k, v, _):
    q, k, v = (x.swapaxes(1, 2).reshape(8, TOKENS, 6) for x in (q, k, v))
    weights = jax.nn.softmax((q @ k.mT).reshape(2, 4, TOKENS, TOKENS) / 3)
    return weights.reshape(8, TOKENS, TOKENS) @ v


def with_dropout(q, k, v, _):
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.3, "broadcast_dropout": False}
    return nn.dot_product_attention(q, k, v, **options)


def flax_masks(q, k, v, b):
    mask = nn.combine_masks(nn.make_attention_mask(VALID, VALID), nn.make_causal_mask(VALID))
    return nn.dot_product_attention(q, k, v, b, mask)


def segments(q, k, v, _):
    ids = jnp.arange(TOKENS)[None].repeat(2, 0) // 8
    return nn.dot_product_attention(q, k, v, mask=nn.make_attention_mask(ids, ids, jnp.equal))


def strictly_later(s, _):
    places = jnp.arange(TOKENS)
    return jax.nn.softmax(jnp.where((places[None] > places[:, None])[None, None], s, -1e9))


def one_of_three():
    index = np.arange(SCATTERED.size, dtype=np.int32).reshape(SCATTERED.shape) % 3
    return jax.lax.select_n(index, jnp.zeros(index.shape, bool), SCATTERED, ~SCATTERED)


def first_keys():
    places = jnp.arange(1) + jnp.full(TOKENS, 3)
    return (places[:, None] >= jnp.arange(TOKENS)[None])[None, None]


stock = jax.nn.dot_product_attention
FOUND = {
    "JAX's": lambda q, k, v, b: stock(q, k, v, b),
    "causal": lambda q, k, v, _: stock(q, k, v, is_causal=True),
    "grouped heads": lambda q, k, v, b: stock(q, k[:, :, :2], v[:, :, :2], b, is_causal=True),
    "repeated heads": lambda q, k, v, _: stock(q, *(x[:, :, :2].repeat(2, 2) for x in (k, v))),
    "lengths": lambda q, k, v, _: stock(
        q, k, v, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS
    ),
    "a local window": lambda q, k, v, _: stock(q, k, v, local_window_size=(3, 1)),
    "Flax's masks, which blind some queries": flax_masks,
    "Flax's dropout": with_dropout,
    "segments": segments,
    "Equinox's": lambda q, k, v, _: jax.vmap(
        jax.vmap(eqx.nn._attention.dot_product_attention, 1, 1)
    )(q, k, v),
    "other values and fewer keys": lambda q, k, v, _: by_hand(
        q, k[:, :7], v[:, :7, :, :5], jax.nn.softmax
    ),
    "keys before queries": transposed,
    "merged heads": merged_heads,
    "windows": weighing(in_windows),
    "a choice of three masks": weighing(
        lambda s, _: jax.nn.softmax(jnp.where(one_of_three(), s, -1e9))
    ),
    "one position for all queries": weighing(
        lambda s, _: jax.nn.softmax(jnp.where(first_keys(), s, -1e9))
    ),
    "a strict order": weighing(strictly_later),
    "where": weighing(lambda s, _: jax.nn.softmax(s, where=SCATTERED)),
    "a bias after a mask": weighing(
        lambda s, b: jax.nn.softmax(jnp.where(past(), s, -30.0) - 9 * b[:, :, :1])
    ),
    "a scale after both": weighing(
        lambda s, b: jax.nn.softmax(jnp.where(SCATTERED, s + b, -9.0) / 4)
    ),
    "a temperature for each head": weighing(lambda s, b: jax.nn.softmax(s * b[:, :, :1, :1])),
    "no shift": weighing(lambda s, _: (e := jnp.exp(s)) * (1 / e.sum(-1, keepdims=True))),
}


@pytest.mark.parametrize("name", FOUND)
def test_it_is_found_and_means_the_same(name):
    assert replaced(FOUND[name], Q, K, V, BIAS) == ["attention"]
    assert_same(FOUND[name], Q, K, V, BIAS)


def returned_too(q, k, v, _):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


def frozen_sum(s, _):
    return (e := jnp.exp(s)) / jax.lax.stop_gradient(e.sum(-1, keepdims=True))


LEFT = {
    "returned weights": (returned_too, "reads its weights"),
    "along the queries": (weighing(lambda s, _: jax.nn.softmax(s, 2)), "along the keys"),
    "capped scores": (weighing(lambda s, _: jax.nn.softmax(jnp.tanh(s))), "its scores"),
    "a mask from the scores": (weighing(lambda s, _: jax.nn.softmax(s, where=s > -1)), "made from"),
    "a scale for each key": (weighing(lambda s, b: jax.nn.softmax(s * b)), "scaled by key"),
    "a frozen sum": (weighing(frozen_sum), "its weights"),
    "a sum of other rows": (
        weighing(lambda s, _: (e := jnp.exp(s)) / e.sum(-1)[:, :, None]),
        "its weights",
    ),
    "one query": (lambda q, k, v, _: stock(q[:, :1], k, v), "few queries"),
}


@pytest.mark.parametrize("name", LEFT)
def test_a_near_miss_runs_as_written(name):
    function, reason = LEFT[name]
    (row,) = [row for row in report(function, Q, K, V, BIAS) if row.layer == "attention"]
    assert not row.replaced
    assert reason in row.reason
    ours, plain = (with_gradients(f) for f in (accelerate(function), function))
    assert_close(*jax.jit(lambda *args: [ours(*args), plain(*args)])(Q, K, V, BIAS))


def sdpa(q, k, v, bias=None, is_causal=False):
    """PyTorch's output and gradients in float64, for the loss of `with_gradients`."""
    inputs = [torch.tensor(np.float64(x), requires_grad=True) for x in (q, k, v, bias)]
    mask = inputs[3] + torch.where(
        torch.ones(q.shape[1], k.shape[1]).tril().bool() | (not is_causal), 0, -torch.inf
    )
    heads_first = (x.transpose(1, 2) for x in inputs[:3])
    y = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    y = y.transpose(1, 2)
    (y * torch.arange(y.numel()).double().cos().reshape(y.shape)).sum().backward()
    return y.detach().numpy(), tuple(x.grad.numpy() for x in inputs)


def check_against_torch(batch, queries, keys, heads, width, bias, is_causal):
    shapes = (batch, queries, heads[0], width), *[(batch, keys, heads[1], width)] * 2
    bias_shape = [
        n if varies else 1 for n, varies in zip((batch, heads[0], queries, keys), bias, strict=True)
    ]
    args = normal(*shapes, bias_shape)
    function = functools.partial(stock, is_causal=is_causal)
    y, (*gradients, dbias) = jax.jit(with_gradients(accelerate(function)))(*args)
    expected, (*of_torch, their_dbias) = sdpa(*args, is_causal)
    assert_close((y, gradients), (expected, of_torch))
    # A bias that is the same for all keys has a gradient of zero.
    np.testing.assert_allclose(dbias, their_dbias, 1e-4, 1e-4)


@pytest.mark.parametrize("is_causal", [False, True])
def test_many_blocks_match_torch(is_causal, instruction_set):
    check_against_torch(2, 530, 811, (2, 1), 19, (False, True, True, True), is_causal)


@given(
    st.integers(1, 3),
    st.integers(4, 70),
    st.integers(4, 70),
    st.sampled_from([(1, 1), (3, 3), (4, 2)]),
    st.integers(2, 40),
    st.tuples(*[st.booleans()] * 4),
    st.booleans(),
)
def test_any_shape_matches_torch(batch, queries, keys, heads, width, bias, is_causal):
    check_against_torch(batch, queries, keys, heads, width, bias, is_causal)


def test_one_long_head_is_shared_among_tasks(instruction_set):
    assert_same(functools.partial(stock, is_causal=True), *normal(*[(1, 600, 1, 8)] * 3))


def test_a_query_that_sees_nothing_gives_what_it_gave():
    mask = SCATTERED & (np.arange(TOKENS) != 3)[:, None]
    forms = (
        lambda s: jax.nn.softmax(jnp.where(mask, s, -jnp.inf)),
        lambda s: jax.nn.softmax(s, where=mask),
        lambda s: jax.nn.softmax(jnp.where(mask, s, np.finfo(np.float32).min)),
    )
    for weigh in forms:
        function = functools.partial(by_hand, weigh=weigh)
        np.testing.assert_allclose(accelerate(function)(Q, K, V), function(Q, K, V), atol=1e-5)


@pytest.mark.parametrize("shapes", [[(0, 8, 4)] * 3, [(2, 8, 0), (2, 8, 0), (2, 8, 4)]])
def test_empty_arrays_run_as_written(shapes):
    def function(q, k, v):
        return jax.nn.softmax(q @ k.mT) @ v

    assert_close(accelerate(function)(*normal(*shapes)), function(*normal(*shapes)))


def test_second_derivatives_tangents_and_vmap():
    def measures(function):
        def penalty(*args):
            return jnp.square(jax.grad(lambda *a: jnp.sin(function(*a)).sum())(*args)).sum()

        args = Q, K, V, BIAS
        mapped = jax.vmap(with_gradients(function), (None, 0, None, None))
        return (
            jax.grad(penalty, (0, 1, 2, 3))(*args),
            jax.jvp(function, args, args),
            mapped(Q, np.stack([K, V]), V, BIAS),
        )

    function = FOUND["grouped heads"]
    assert_close(*jax.jit(lambda: [measures(accelerate(function)), measures(function)])(), 1e-4)


def test_a_batch_that_is_split_over_devices():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "n"), jax.P("n"))
    args = *jax.device_put((Q, K, V), split), BIAS
    step = jax.jit(with_gradients(accelerate(flax_masks))).lower(*args).compile()
    assert "all-gather" not in step.as_text()
    assert_close(step(*args), jax.jit(with_gradients(flax_masks))(Q, K, V, BIAS))


class Causal(torch.nn.Module):
    def forward(self, x):
        x = x.transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def padded_and_causal(x):
    valid = x[..., 0, 0] > -1
    mask = nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))
    return nn.dot_product_attention(x, x, x, mask=mask)


@pytest.mark.parametrize(
    "build",
    [
        lambda: accelerate(lambda x: stock(x, x, x, is_causal=True, local_window_size=99)),
        lambda: accelerate(padded_and_causal),
        lambda: from_torch(Causal(), torch.ones(1, 8, 2, 16)),
    ],
    ids=["JAX", "Flax", "PyTorch"],
)
def test_memory_grows_as_the_tokens_do(build):
    function = build()

    def memory(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 2, 16), np.float32)
        step = jax.jit(jax.grad(lambda x: jnp.square(function(x)).sum()))
        return step.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert memory(30_000) <= 10.1 * memory(3000)
