"""What a printed explanation shows, and the names in it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit.relevance import Epsilon, ZPlus, epsilon_plus, explain
from tests.relevance.oracles import explained
from tests.support import normal

X, W = normal((2, 3, 4), (4, 4))
ONES = np.ones((2, 1), np.float32)


def test_the_account_prints_as_a_table():
    kernel, bias = jnp.array([[2.0], [-1.0]]), jnp.array([[1.0]])
    result = explained(
        lambda x: jax.nn.relu(x @ kernel + bias), np.array([[3.0, 3.0]]), rules=Epsilon(0)
    )
    assert isinstance(result.layers, tuple)
    assert str(result).splitlines() == [
        "layer         kind        rule     relevance  absolute  absorbed",
        "(input)                                    3         9",
        "dense_0       dense       Epsilon          4         4         1",
        "activation_0  activation  pass             4         4         0",
        "(start)                                    4         4         1",
    ]
    assert str(result.layers).splitlines()[1:] == str(result).splitlines()[2:4]


@pytest.mark.parametrize(
    ("model", "rules", "message"),
    [
        (lambda x: jax.nn.relu(x @ ONES) + 1, Epsilon(bias="ignore"), "dense_0.*absorb"),
        (lambda x: jnp.cos(x @ ONES), None, "dense_0.*by_name={'dense_0': Epsilon"),
        (lambda x: jnp.cos(x.sum(1, keepdims=True)), None, "sum_0.*stabilizer="),
    ],
)
def test_a_blow_up_is_reported_with_its_layer_and_a_remedy(model, rules, message):
    result = explained(model, np.float32([[1, -0.9999]]), rules=rules)
    assert "blown up" in str(result)
    assert re.search(message, str(result).splitlines()[-1])


def test_a_logit_near_zero_is_no_blow_up():
    assert "blown up" not in str(explained(lambda x: x @ ONES, np.float32([[1, -0.9999]])))


def test_a_long_scan_is_no_blow_up():
    def running_sum(x):
        return jax.lax.scan(lambda total, step: (total + step, None), x[0], x)[0][None] * 2

    assert "blown up" not in str(explained(running_sum, np.ones((4000, 1), np.float32)))


def test_relevance_that_is_not_finite_is_reported():
    assert "not finite" in str(explain(lambda x: x @ ONES, np.float32([[1, np.nan]])))


@pytest.mark.parametrize(
    ("target", "rows", "text"), [(4, [0, 1], "samples 0, 1"), ([2, -100], [1], "sample 1")]
)
def test_samples_without_a_target_get_zeros_and_are_listed(target, rows, text):
    run = jax.jit(explain, static_argnums=0)
    result = run(lambda x: x @ W, X[:, 0], target=np.array(target))
    assert np.flatnonzero(~np.any(result.relevance, axis=1)).tolist() == rows
    assert f"No target for {text}:" in str(result)


def transformer(x):
    h = jax.nn.standardize(x @ W) * 2 + 1
    weights = jax.nn.softmax(jnp.tanh(h @ W) @ (h @ W.T).swapaxes(1, 2))
    return (jax.nn.relu(weights @ (h @ W)) * 2 + 1) @ W


@pytest.mark.parametrize(
    ("tail", "rules"),
    [
        (lambda y: y @ W, []),
        (lambda y: jax.nn.standardize(y, 1) @ W, []),
        (lambda y: (transformer(y) + y) @ W @ W, ["Gamma"] * 4 + ["Epsilon", "Gamma"]),
    ],
)
def test_the_default_is_gamma_but_for_the_last_layer_and_that_after_attention(tail, rules):
    def model(x):
        return tail(jax.lax.conv(x, np.ones((3, 3, 1), np.float32), (1,), "SAME") @ W)

    layers = jax.eval_shape(lambda x: explain(model, x), X).layers
    found = [layer.rule for layer in layers if layer.kind in ("conv", "dense")]
    assert found == ["Gamma", "Gamma", *rules, "Epsilon"]


@pytest.mark.parametrize("options", [{"attention": "cp_lrp"}, {"deviation": "constant"}])
def test_names_do_not_depend_on_the_composite(options):
    def names(**options):
        rules = epsilon_plus(by_name={"dense_4": ZPlus()}, **options)
        layers = jax.eval_shape(lambda x: explain(transformer, x, rules=rules), X).layers
        assert [layer.name for layer in layers if layer.rule == "ZPlus"] == [layers[-1].name]
        return [layer.name for layer in layers]

    assert names(**options) == [name for name in names() if name in names(**options)]
