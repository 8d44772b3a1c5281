import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import layerkit.linen
from layerkit.relevance import Epsilon, ZBox, ZPlus, epsilon_plus, relevance_mass
from tests.relevance import oracles
from tests.support import assert_close, normal

X = normal((6, 3))


def test_nnx_obeys_eval_and_takes_rules():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    lrp = layerkit.LRP(model, ZPlus())
    with pytest.raises(ValueError, match="training mode"):
        lrp(X)
    lrp.eval()
    result = nnx.jit(lambda lrp, x: lrp(x, target=1))(lrp, X)
    kernel = np.asarray(model.layers[0].kernel[...])
    assert_close(result.relevance, oracles.z_plus_rule(X, kernel, np.zeros(2), X @ kernel * [0, 1]))


def test_nnx_holds_bounds_that_are_arrays_and_a_plain_function():
    rules = epsilon_plus(first=ZBox(np.full(3, -9.0), np.full(3, 9.0)))
    lrp = layerkit.LRP(lambda x: x @ np.ones((3, 1), np.float32), rules)
    result = nnx.jit(lambda lrp, x: lrp(x, output_relevance=1.0))(lrp, X)
    assert_close(result.relevance, (X + 9) / (X + 9).sum(1, keepdims=True))


def test_training_on_explanations_moves_relevance_off_a_feature():
    lrp = layerkit.LRP(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), Epsilon())
    optimizer = nnx.Optimizer(lrp, optax.adam(0.05), wrt=nnx.Param)
    # The first two features are the same, so only the penalty can tell them apart.
    x, forbidden = X[:, [0, 0, 1]], np.tile([True, False, False], (6, 1))

    @nnx.jit
    def step(lrp, optimizer):
        def loss(lrp):
            result = lrp(x)
            error = ((result.output - x[:, :1]) ** 2).mean()
            return error + (result.relevance[:, 0] ** 2).mean(), result.relevance

        gradients, relevance = nnx.grad(loss, has_aux=True)(lrp)
        optimizer.update(lrp, gradients)
        return relevance_mass(abs(relevance), forbidden).mean()

    masses = [step(lrp, optimizer) for _ in range(200)]
    assert masses[0] > 0.2
    assert masses[-1] < 0.01


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(not training, use_bias=False, epsilon=0)(nn.Dense(2, name="head")(x))
        return nn.Dropout(0.5, deterministic=not training)(x)


def test_linen_initialises_its_model_and_is_differentiable():
    lrp = layerkit.linen.LRP(Network(), Epsilon(0))
    variables = lrp.init(jax.random.key(0), X, False)
    kernel = variables["params"]["model"]["head"]["kernel"]

    def total(variables):
        result = lrp.apply(variables, X, False, target=0)
        return result.relevance.sum(), result

    gradients, result = jax.jit(jax.grad(total, has_aux=True))(variables)
    assert_close(result.relevance, X * np.asarray(kernel[:, 0]))
    assert_close(gradients["params"]["model"]["head"]["kernel"][:, 0], X.sum(0), 1e-4)
    assert result.layers[0].name == "Network/head"
    with pytest.raises(ValueError, match="training mode"):
        lrp.apply(variables, X, True)
