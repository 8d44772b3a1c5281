import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import layerkit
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


class Powers(nnx.Module):
    """A product of powers, which hands relevance back in proportion to its exponents."""

    def __init__(self, exponents):
        self.exponents = nnx.Param(jnp.asarray(exponents))

    def product(self, row):
        return (row ** self.exponents[...]).prod(keepdims=True)

    def rule(self, row, output, relevance):
        return relevance * self.exponents[...] / self.exponents[...].sum()

    def __call__(self, row):
        return with_rule(self.product, self.rule)(row)


EXPONENTS = np.float32([1, 2, 3, 4])
BY_EXPONENT = np.tile(EXPONENTS / 10, (3, 1))


@pytest.mark.parametrize("over_rows", [*OVER_ROWS, lambda f: layerkit.accelerate(jax.vmap(f))])
def test_a_rule_reads_its_modules_parameters(over_rows):
    def run(module):
        return explain(over_rows(module), abs(X), output_relevance=1.0).relevance

    assert_close(jax.jit(run)(Powers(EXPONENTS)), BY_EXPONENT)


def test_a_rule_reads_parameters_that_change_or_differ_by_sample():
    rows = nnx.jit(nnx.vmap(lambda module, row: module(row)))
    module = Powers(abs(START))
    # This leaves a trace in `jit`'s cache that was not made for `explain`.
    rows(module, abs(X))
    for exponents in (abs(START), BY_EXPONENT):
        module.exponents[...] = jnp.asarray(exponents)
        result = explain(lambda x: rows(module, x), abs(X), output_relevance=1.0)
        assert_close(result.relevance, exponents / exponents.sum(1, keepdims=True))


def test_relevance_has_a_gradient_in_the_parameters_that_a_rule_reads():
    def first(module):
        return explain(module, abs(X[0]), output_relevance=1.0).relevance[0]

    assert_close(jax.jit(jax.grad(first))(Powers(EXPONENTS)), np.float32([9, -1, -1, -1]) / 100)


def test_a_rule_reads_linen_parameters_and_hidden_values_as_constants():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            weights, running = self.param("weights", lambda _: EXPONENTS), jnp.cumprod(x, 1)
            return with_rule(jnp.sort, lambda x, y, r: r * weights[None] * running)(x)

    lrp = layerkit.linen.LRP(Layer())
    variables = lrp.init(jax.random.key(0), X)
    result = jax.jit(lambda v: lrp.apply(v, X, output_relevance=START))(variables)
    assert_close(result.relevance, START * EXPONENTS * X.cumprod(1))


def test_a_rule_runs_only_in_explain_where_it_may_use_numpy():
    seen = []
    marked = with_rule(jnp.sort, lambda x, y, r: seen.append(x) or np.asarray(r)[:, ::-1])
    jax.jit(marked)(X)
    assert not seen
    assert_close(explain(marked, X, output_relevance=START).relevance, START[:, ::-1])


def test_a_faulty_rule_that_reads_parameters_gives_its_own_error():
    class Faulty(Powers):
        def rule(self, row, output, relevance):
            return self.exponents[...][:2]

    with pytest.raises(ValueError, match=r"returned \[\(2,\)\]"):
        explain(Faulty(EXPONENTS), X[0])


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
