"""A similarity to a prototype is explained by the features that match, and an error by the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from layerkit.relevance import ZPlus, epsilon_plus
from tests.relevance.oracles import explained, kinds
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float64")

PROTOTYPES = np.array([[1.0, 2, -1, 0], [-3, 0, 1, 2]])
# It matches the first prototype in all but its last feature.
X = np.array([[1.0, 2, -1, 0.5]])
MATCHES = np.array([[1, 4, 1, -0.25]])
EXACT = epsilon_plus(stabilizer=0)


def squared(x):
    return ((x[:, None] - PROTOTYPES[None]) ** 2).sum(-1)


def by_convolutions(x):
    def conv(x, kernel):
        return lax.conv(x[..., None], kernel[..., None], (1,), "VALID")[..., 0]

    rest = -2 * conv(x, PROTOTYPES) + (PROTOTYPES**2).sum(1)[None]
    return nnx.relu(conv(x**2, np.ones((2, 4))) + rest)


@pytest.mark.parametrize(
    "distance",
    [
        squared,
        lambda x: jnp.linalg.norm(PROTOTYPES[None] - x[:, None], axis=-1) ** 2,
        lambda x: 4 * jnp.stack([jnp.square(x - p[None]).mean(1) for p in PROTOTYPES], 1),
        jax.vmap(lambda x: jax.vmap(lambda p: (d := x - p) @ d)(PROTOTYPES)),
        lambda x: (x * x).sum(1)[:, None] - 2 * x @ PROTOTYPES.T + (PROTOTYPES**2).sum(1)[None],
        by_convolutions,
        lambda x: (((x[:, None] - PROTOTYPES[None]) @ np.eye(4)[::-1]) ** 2).sum(-1),
    ],
)
def test_however_a_distance_is_written(distance):
    options = {"target": 0, "centered": False, "rules": EXACT}
    result = explained(lambda x: jax.nn.softmax(-distance(x)), X, **options)
    assert kinds(result) == ["similarity"]
    assert_close(result.relevance, MATCHES, 1e-9)


@pytest.mark.parametrize(
    "similarity",
    [
        lambda d: jnp.exp(-np.array([[0.5]]) * d),
        lambda d: 1 / (1 + d),
        lambda d: 3 - jnp.sqrt(d),
        lambda d: jnp.log((d + 1) / (d + 1e-4)),
    ],
)
def test_the_matches_share_what_the_similarity_gains_over_an_input_of_zero(similarity):
    result = explained(lambda x: similarity(squared(x).min(1, keepdims=True)) @ np.eye(1), X)
    gain = similarity(0.25) - similarity(6.0)
    assert_close(result.relevance, gain * MATCHES / MATCHES.sum(), 1e-4)


@pytest.mark.parametrize("size", [jnp.abs, lambda d: jnp.where(d >= 0, d, -d)])
def test_an_absolute_distance(size):
    result = explained(lambda x: -size(x - PROTOTYPES[:1]).sum(1), X, rules=EXACT)
    assert_close(result.relevance, np.array([[1, 2, 1, -0.5]]), 1e-9)


def test_a_batch_norm_before_an_rms_norm_is_no_distance():
    norm = nnx.RMSNorm(4, rngs=nnx.Rngs(0))
    result, expected = (
        explained(lambda x, f=f: norm(f(x @ np.eye(4))), X, rules=ZPlus()).relevance
        for f in (lambda z: z - PROTOTYPES[1:], lambda z: z + -PROTOTYPES[1:])
    )
    assert_close(result, expected, 1e-9)


def test_a_perfect_match_keeps_its_relevance():
    result = explained(lambda x: (1 / (1 + squared(x)))[:, 0], PROTOTYPES[:1], rules=EXACT)
    assert_close(result.relevance, PROTOTYPES[:1] ** 2 / 7, 1e-9)


def test_a_prototype_is_no_bias_of_the_layer_before_it():
    def model(x):
        return -((x @ np.eye(4) - PROTOTYPES[:1]) ** 2).sum(1)

    result = explained(model, np.abs(X), rules=ZPlus())
    assert kinds(result) == ["dense", "similarity"]
    assert_close(result.relevance, np.array([[1, 4, -3, -0.25]]), 1e-4)


@pytest.mark.parametrize("nearest", [lambda d: d.min(1), lambda d: -lax.top_k(-d, 1)[0]])
def test_an_anomaly_score_is_explained_by_the_mismatch(nearest):
    result = explained(lambda x: jnp.sqrt(nearest(squared(x))), X, rules=EXACT)
    assert_close(result.relevance, np.array([[0, 0, 0, 0.5]]), 1e-9)
