"""Division by a normaliser, log-sum-exp and extremes by segment, against formulas in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ops import segment_max, segment_min, segment_sum

from layerkit.relevance import epsilon_plus, explain
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

X, Y, START, KERNEL = normal((3, 4), (3, 4), (3, 4), (4, 4), dtype=float)
SEGMENTS = np.array([1, 0, 1])
EXACT = epsilon_plus(stabilizer=0)


def relevance_of(model, x=X, start=START):
    return explained(model, x, output_relevance=start, rules=EXACT).relevance


def softmax(z):
    return np.exp(z) / np.exp(z).sum(1, keepdims=True)


@pytest.mark.parametrize(
    "divisor",
    [
        lambda x, y: x.sum(1, keepdims=True),
        lambda x, y: jnp.abs(y).mean(1)[:, None] + 1e-6,
        lambda x, y: jnp.ptp(y),
        lambda x, y: jnp.median(y, 1, keepdims=True),
        lambda x, y: segment_sum(jnp.abs(y), SEGMENTS, 2)[SEGMENTS],
        lambda x, y: jnp.cumsum(x, 1),
        lambda x, y: x + y,
        lambda x, y: (2 + lax.reduce_window(x**2, 0.0, lax.add, (1, 3), (1, 1), "SAME")) ** 0.75,
        lambda x, y: jnp.sqrt(1 + x**2 @ KERNEL**2),
        lambda x, y: lax.scan(lambda s, row: (s + row.sum(), None), 0.0, y)[0],
    ],
)
def test_a_normalizer_counts_as_a_constant(divisor):
    def model(x):
        return jnp.stack([x[0] / divisor(*x), 2 / divisor(*x) * x[0]])

    assert_close(relevance_of(model, (X, Y), START[None]), (2 * START, 0 * Y), 0)


@pytest.mark.parametrize(
    "ratio",
    [
        lambda x: x / jax.nn.softplus(x @ KERNEL[:, :1]),
        lambda x: x[:, :2].sum(1, keepdims=True) / x[:, 2:].sum(1, keepdims=True),
        lambda x: x / x[:, :1],
    ],
)
def test_any_other_divisor_is_refused(ratio):
    with pytest.raises(ValueError, match="divisor is no normaliser"):
        explain(ratio, X)


def running(scores, x):
    """A softmax's weighted mean, a step at a time, as RWKV and flash attention take it."""

    def step(state, inputs):
        (top, above, below), (score, value) = state, inputs
        new = jnp.maximum(top, score)
        old, weight = jnp.exp(top - new), jnp.exp(score - new)
        return (new, old * above + weight * value, old * below + weight), None

    state = jnp.full(3, -1e30), jnp.zeros(3), jnp.zeros(3)
    _, above, below = lax.scan(step, state, (scores.T, x.T))[0]
    return above / below


@pytest.mark.parametrize(
    "pool",
    [
        lambda s, x: (jnp.exp(s) * x).sum(1) / jnp.exp(s).sum(1),
        lambda s, x: ((e := jnp.exp(s)) * x).sum(1) / (e.sum(1) + 1e-30),
        lambda s, x: ((e := jnp.exp(s - s.max(1)[:, None])) * (1 / e.sum(1))[:, None] * x).sum(1),
        running,
    ],
)
def test_a_softmax_in_pieces_is_a_gate(pool):
    parts = softmax(Y) * X
    expected = parts * (START[:, 0] / parts.sum(1))[:, None]
    assert_close(relevance_of(lambda x: pool(*x), (Y, X), START[:, 0]), (0 * Y, expected), 1e-9)


def test_min_max_scaling_passes_through():
    assert_close(relevance_of(lambda x: (x - x.min()) / (x.max() - x.min()), X + 1000), START, 0)


def test_a_range_on_its_own_is_a_difference():
    result = explained(lambda x: jnp.ptp(x, 1), np.array([[5.0, 3, -2]]), rules=EXACT)
    assert_close(result.relevance, np.array([[5, 0, 2]]), 1e-9)


def by_segment(x):
    flat, rows = x.ravel(), np.arange(12) // 4
    top = segment_max(flat, rows, 3)
    return jnp.log(segment_sum(jnp.exp(flat - top[rows]), rows, 3)) + top


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: jax.nn.logsumexp(x, 1),
        lambda x: jax.nn.logsumexp(x, 1, b=0.25, keepdims=True)[:, 0],
        lambda x: jax.nn.logsumexp(jnp.tile(x, (1, 2)), 1, where=np.arange(8)[None] < 4),
        lambda x: jnp.log(jnp.exp(x).mean(1)),
        lambda x: x.max(1) + jnp.log(jnp.exp(x - x.max(1, keepdims=True)).mean(1)),
        lambda x: jnp.logaddexp(jnp.logaddexp(x[:, 0], x[:, 1]), jnp.logaddexp(x[:, 2], x[:, 3])),
        by_segment,
    ],
)
def test_log_sum_exp_shares_by_the_softmax(pool):
    assert_close(relevance_of(pool, start=START[:, 0]), softmax(X) * START[:, :1], 1e-9)


def test_normalised_probabilities_start_from_their_logits():
    def model(x):
        raised = jnp.exp(x - segment_max(x, SEGMENTS, 2)[SEGMENTS])
        return raised / segment_sum(raised, SEGMENTS, 2)[SEGMENTS]

    assert_close(explained(model, X).relevance, X, 1e-9)


@pytest.mark.parametrize(
    "largest",
    [
        lambda x, ids: segment_max(x, ids, 3),
        lambda x, ids: -segment_min(-x.astype(jnp.bfloat16), ids, 3),
        lambda x, ids: jax.vmap(lambda column: segment_max(column, ids, 3), 1, 1)(x),
    ],
)
def test_the_first_winner_of_a_segment_takes_all(largest):
    """Segment 1 is empty, and the last row belongs to none."""
    x, ids = np.array([[3.0, 0], [1, 2], [3, 1], [0, 2], [9, 9]]), np.array([0, 2, 0, 2, 7])
    result = relevance_of(lambda x: largest(x, ids)[::2], x, np.array([[1.0, 2], [3, 4]]))
    assert result.tolist() == [[1, 0], [3, 4], [0, 2], [0, 0], [0, 0]]


def test_the_array_that_is_scattered_into_may_win():
    x = np.array([2.0, 1, 5]), np.array([2.0, 4])
    result = explained(lambda x: x[0].at[np.arange(2)].max(x[1]), x)
    assert_close(result.relevance, (np.array([2, 0, 5]), np.array([0, 4])), 0)
