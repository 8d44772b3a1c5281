import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from layerkit.recurrent import generate, gru, temperature_sampler
from tests.recurrent import samples
from tests.support import assert_close

LOGITS = np.array([1.0, -np.inf, 0.0, 2.0], np.float32)


def constant_logits(state, token):
    return state, jnp.broadcast_to(LOGITS, (*token.shape, 4))


def test_greedy_decoding_matches_a_loop_and_can_be_resumed():
    params, _, start, _ = samples.random_inputs("gru", (2,), 1, 6, 6)

    @jax.jit
    def step(state, token):
        outputs, state = gru(params, 5 * jax.nn.one_hot(token, 6)[:, None], state)
        return state, outputs[:, 0]

    expected, state = [jnp.array([0, 3])], start
    for _ in range(6):
        state, logits = step(state, expected[-1])
        expected.append(logits.argmax(axis=-1))

    run = jax.jit(lambda *start: generate(step, *start, length=3, feedback=temperature_sampler(0)))
    head, middle = run(expected[0], start)
    tail, end = run(head[:, -1], middle)
    assert np.hstack([head, tail]).tolist() == np.stack(expected[1:], axis=1).tolist()
    assert_close(end, state)


def test_samples_follow_the_tempered_distribution_of_each_sequence():
    temperatures = np.array([0.0, 1e-30, 0.5, 2.0], np.float32)

    @jax.jit
    def run(temperatures, key):
        feedback = temperature_sampler(temperatures)
        first = jnp.zeros(4, int)
        return generate(constant_logits, first, None, length=20_000, feedback=feedback, key=key)[0]

    tokens = np.asarray(run(temperatures, jax.random.key(0)))
    shares = np.array([np.bincount(row, minlength=4) / len(row) for row in tokens])
    assert shares[:2].tolist() == [[0, 0, 0, 1]] * 2
    assert not shares[:, 1].any()
    np.testing.assert_allclose(shares[2:], softmax(LOGITS / temperatures[2:, None], 1), atol=0.01)


def test_a_narrow_first_input_does_not_wrap_what_follows():
    def step(state, token):
        return state, jax.nn.one_hot(jnp.int32(token) + 100, 1000)

    first = np.array([200], np.uint8)
    tokens, _ = generate(step, first, None, length=2, feedback=temperature_sampler(0))
    assert tokens.tolist() == [[300, 400]]


@pytest.mark.parametrize("time_axis", [0, 1, 2])
@pytest.mark.parametrize("length", [0, 5])
def test_time_goes_where_asked(time_axis, length):
    def step(count, x):
        return count + 1, 2 * x

    inputs, count = generate(
        step, jnp.ones((2, 3)), 0, length=length, feedback=lambda y, _: y, time_axis=time_axis
    )
    assert count == length
    assert np.moveaxis(inputs, time_axis, -1).tolist() == [[[2, 4, 8, 16, 32][:length]] * 3] * 2
