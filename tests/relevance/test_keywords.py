"""Keywords that `explain` does not know go on to the model."""

import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import layerkit
import layerkit.linen
from layerkit.interop import from_torch
from layerkit.relevance import explain
from tests.support import assert_close, normal, torch

X, W = normal((2, 3), (3, 2))
MASK = np.float32([[1, 0, 1]])
EXPECTED = X * MASK * W[:, 1]


class InNNX(nnx.Module):
    def __init__(self):
        self.head = nnx.Linear(3, 2, kernel_init=lambda *_: W, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x, train=True, *, mask=1, rngs=None, targets=None):
        return self.head(self.dropout(x, deterministic=not train, rngs=rngs) * mask)


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, x, *, train, mask):
        x = nn.Dropout(0.5, deterministic=not train)(x) * mask
        return nn.Dense(2, kernel_init=lambda *_: W, name="head")(x)


def linen_apply(partial=functools.partial):
    return partial(InLinen().apply, {"params": {"head": {"kernel": W, "bias": 0 * W[0]}}})


def converted():
    class InTorch(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(3, 2, bias=False)
            self.head.weight.data = torch.tensor(W.T)

        def forward(self, x, train=True, mask=None):
            return self.head(torch.nn.functional.dropout(x, 0.5, train) * mask)

    return from_torch(InTorch(), X, train=False, mask=MASK)


@pytest.mark.parametrize(
    "make",
    [
        InNNX,
        lambda: layerkit.accelerate(InNNX()),
        lambda: linen_apply(jax.tree_util.Partial),
        converted,
    ],
)
def test_keywords_reach_the_model_whose_layers_keep_their_names(make):
    run = jax.jit(explain, static_argnames="train")
    result = run(make(), X, target=1, train=False, mask=MASK)
    assert_close(result.relevance, EXPECTED, 1e-4)
    assert result.layers[-1].name.endswith("head")


def test_the_modules_pass_keywords_on():
    options = {"target": 1, "train": False, "mask": MASK, "account": "sums"}
    assert_close(layerkit.LRP(InNNX())(X, **options).relevance, EXPECTED, 1e-4)
    result, _ = layerkit.linen.LRP(InLinen()).init_with_output(jax.random.key(0), X, **options)
    assert_close(result.relevance, EXPECTED, 1e-4)


def test_random_streams_among_the_keywords_are_left_unchanged():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match="training mode"):
        explain(InNNX(), X, rngs=rngs)
    assert rngs.default.count[...] == 0


def test_a_keyword_that_the_model_names_is_no_misspelling():
    for model in (InNNX(), layerkit.accelerate(InNNX())):
        result = jax.eval_shape(functools.partial(explain, model, train=False, targets=0), X)
        assert result.relevance.shape == X.shape


@pytest.mark.parametrize("model", [InNNX(), linen_apply(), lambda x, **ignored: x @ W])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("traget", "target"), ("rule", "rules"), ("centred", "centered"), ("stopAt", "stop_at")],
)
def test_a_misspelt_option_raises(model, typed, meant):
    with pytest.raises(TypeError, match=f"{typed!r}.*Did you mean {meant!r}"):
        explain(model, X, **{typed: 1})


@pytest.mark.parametrize(("typed", "remedy"), [("trian", "mean 'train'"), ("q", "options are")])
def test_a_keyword_that_neither_takes_raises(typed, remedy):
    with pytest.raises(TypeError, match=f"the model does not take either.*{remedy}"):
        explain(InNNX(), X, **{typed: False})
