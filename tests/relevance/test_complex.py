"""Complex numbers, against the real matrices that they amount to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import fft
from jax.test_util import check_grads

from layerkit.relevance import as_activation, epsilon_plus, explain
from tests.relevance import oracles
from tests.relevance.oracles import explained, kinds
from tests.relevance.test_operations import matrix_of
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

X, START, PAIRS = normal((6,), (6,), (6, 6, 2), dtype=float)
MATRIX = PAIRS @ [1, 1j]
TURNS = np.exp(1j * np.arange(1, 7))
DFT = np.fft.fft(np.eye(6))
EXACT = epsilon_plus(stabilizer=0)


def relevance_of(model, x=X):
    return explained(model, x, output_relevance=START, rules=EXACT).relevance


def recurrence(x, decays=0.9 * TURNS):
    def step(state, inputs):
        state = inputs[0] * state + inputs[1]
        return state, (state * TURNS[0]).real

    return lax.scan(step, 0j, (decays, x))[1]


def in_parallel(x):
    def join(a, b):
        return a[0] * b[0], b[0] * a[1] + b[1]

    return lax.associative_scan(join, (0.9 * TURNS, x + 0j))[1].imag


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fft.fft2(x.reshape(2, 3)).real.ravel(),
        lambda x: fft.irfft(fft.rfft(x, 12) * fft.rfft(START, 12))[:6],
        lambda x: (lax.stop_gradient(x @ MATRIX).conj() / TURNS + 1j).imag,
        lambda x: (x.view(complex) * TURNS[:3]).view(float),
        jax.scipy.fft.dct,
        recurrence,
        in_parallel,
    ],
)
def test_a_real_linear_map_is_shared_by_contribution(function):
    matrix, constant = matrix_of(function, X)
    expected = oracles.share(X[:, None] * matrix, constant, START, 1e-12)
    result = explained(function, X, output_relevance=START, rules=epsilon_plus(stabilizer=1e-12))
    assert "complex" in kinds(result)
    assert_close(result.relevance, expected, 1e-8)


@pytest.mark.parametrize(
    "size",
    [
        jnp.abs,
        lambda z: jnp.log(jnp.abs(z) ** 2),
        lambda z: jnp.sqrt(z.real**2 + z.imag**2),
        lambda z: (z * z.conj()).real,
        lambda z: jnp.hypot(z.real, z.imag),
        lambda z: jnp.linalg.norm(z[:, None], axis=1),
    ],
)
def test_a_magnitude_splits_as_the_squares_of_its_parts(size):
    z = X @ DFT
    parts = (
        oracles.share(X[:, None] * part(DFT), 0, START * part(z) ** 2 / abs(z) ** 2, 1e-12)
        for part in (np.real, np.imag)
    )
    assert_close(relevance_of(lambda x: size(fft.fft(x))), sum(parts), 1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: fft.ifft(fft.fft(x) * jax.nn.sigmoid(m)).real,
        lambda x, m: recurrence(x, jax.nn.sigmoid(m) * 0.9),
    ],
)
def test_a_gate_of_complex_numbers_is_a_constant(function):
    expected = relevance_of(lambda x: function(x, START))
    assert_close(relevance_of(lambda x: function(*x), (X, START)), (expected, 0 * X), 1e-9)


def test_a_magnitude_that_divides_is_a_constant():
    expected = relevance_of(lambda x: (x @ MATRIX / abs(X @ MATRIX)).real)
    assert_close(relevance_of(lambda x: ((z := x @ MATRIX) / abs(z)).real), expected, 1e-9)


@pytest.mark.parametrize(
    "activation", [jnp.tanh, jnp.exp, as_activation(lambda z: z * jnp.cumprod(z))]
)
def test_a_complex_activation_passes_through(activation):
    assert_close(relevance_of(lambda x: activation(x * TURNS).real), START, 1e-9)


def test_silence_gives_zeros_and_finite_gradients():
    def relevance(x):
        return explain(lambda x: jnp.log(jnp.abs(fft.rfft(x)) + 1e-6), x, target=1).relevance

    value, gradient = jax.jit(jax.value_and_grad(lambda x: (relevance(x) ** 2).sum()))(0 * X)
    assert value == 0
    assert np.isfinite(gradient).all()


def test_gradients_match_finite_differences():
    def model(x):
        z = fft.fft(x)
        return jnp.abs(jnp.tanh(z / 4) * z[::-1] * jax.nn.sigmoid(x))

    relevance = jax.jit(lambda x: explain(model, x, output_relevance=START).relevance)
    check_grads(relevance, [X], 1, ["rev"], eps=1e-7, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: jnp.angle(fft.fft(x)), "'atan2'"),
        (lambda x: jnp.cumprod(fft.fft(x)).real, "'cumprod' among complex numbers"),
        (lambda x: (fft.fft(x) / fft.fft(x[::-1])).real, "no normaliser"),
    ],
)
def test_what_has_no_rule_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        explain(model, X, output_relevance=START)
