import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit.relevance import as_activation, as_constant, as_gate, explain, with_rule
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

X, START = normal((3, 4), (3, 4))


def by_size(x, weights, output, relevance):
    return jnp.abs(x) / jnp.abs(x).sum() * relevance.sum(), None


def running(x, weights=1.0):
    return jnp.cumprod(x * weights)


BY_SIZE = np.abs(X) / np.abs(X).sum(1, keepdims=True) * START.sum(1, keepdims=True)
CASES = [
    (as_activation, lambda f, row: f(row), START),
    (as_gate, lambda f, row: f(row[::-1]) * row, START),
    (as_constant, lambda f, row: row[::-1] / f(row), START[:, ::-1]),
    (lambda f: with_rule(f, by_size), lambda f, row: f(row, jnp.arange(1.0, 5.0)), BY_SIZE),
]
OVER_ROWS = [
    lambda f: jax.vmap(f),
    lambda f: lambda x: jax.vmap(jax.jit(f), 1)(x.T),
    lambda f: lambda x: jax.lax.map(f, x),
]


@pytest.mark.parametrize("over_rows", OVER_ROWS)
@pytest.mark.parametrize(("mark", "use", "expected"), CASES)
def test_a_mark_sets_the_treatment(mark, use, expected, over_rows):
    model = over_rows(lambda row: use(mark(running), row))
    assert_close(explained(model, X, output_relevance=START).relevance, expected)


@pytest.mark.parametrize(("mark", "use", "_"), CASES)
def test_a_mark_changes_no_value_or_derivative(mark, use, _):
    def derivatives(function):
        def total(x):
            return use(function, x).sum()

        return jax.jit(lambda x: (jax.value_and_grad(total)(x), jax.hessian(total)(x)))(X[0])

    assert_close(derivatives(mark(running)), derivatives(running))


def test_a_constant_may_be_random_or_a_batch_statistic():
    noise = as_constant(lambda x: (x.std(0, keepdims=True), jax.random.uniform(jax.random.key(0))))
    result = explained(lambda x: x / noise(x)[0] * noise(x)[1], X, output_relevance=START)
    assert_close(result.relevance, START)


def test_a_marked_activation_after_a_layer_is_not_folded():
    kernel = np.eye(4, dtype=np.float32)
    shifted = as_activation(lambda z: z + 5)
    assert_close(
        explained(lambda x: shifted(x @ kernel), X, output_relevance=START).relevance, START, 1e-3
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: as_gate(X), TypeError, "Mark the function, not its result"),
        (lambda: as_activation(jnp.sum)(X), ValueError, "use with_rule"),
        (lambda: with_rule(jnp.linalg.qr, by_size)(X), TypeError, "must return one array"),
        (
            lambda: explain(with_rule(jnp.prod, lambda x, y, r: r), X),
            ValueError,
            r"returned \[\(\)\]",
        ),
        (
            lambda: explain(lambda x: with_rule(lambda: x, by_size)(), X),
            ValueError,
            "as an argument",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
