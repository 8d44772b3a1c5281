"""The Neural Turing Machine, against a NumPy loop over the equations of Graves et al. 2014."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import expit, softmax

from layerkit.recurrent import NTMState, ntm
from tests.recurrent.samples import COLUMNS, HIDDEN, ROWS, layer, random_machine
from tests.support import assert_close, normal


def control(kind, params, cell, hidden, x):
    a = x @ params.input_kernel + params.bias
    if kind == "dense":
        return cell, np.tanh(a)
    if kind == "lstm":
        i, f, g, o = np.split(a + hidden @ params.hidden_kernel, 4)
        cell = expit(f) * cell + expit(i) * np.tanh(g)
        return cell, expit(o) * np.tanh(cell)
    a, u = np.split(a, 3), np.split(hidden @ params.hidden_kernel + params.hidden_bias, 3)
    r, z = expit(a[0] + u[0]), expit(a[1] + u[1])
    return cell, (1 - z) * np.tanh(a[2] + r * u[2]) + z * hidden


def emitted(heads, hidden):
    return [np.clip(hidden @ heads.kernel[:, n] + b, -20, 20) for n, b in enumerate(heads.bias)]


def address(memory, previous, numbers, reach):
    """Equations 5 to 9 of the paper."""
    strength, gate = np.logaddexp(0, numbers[0]), expit(numbers[1])
    sharpness, key = 1 + np.logaddexp(0, numbers[2]), np.tanh(numbers[3 : 3 + COLUMNS])
    shift = softmax(numbers[3 + COLUMNS :][: 2 * reach + 1])
    cosines = [key @ row / np.sqrt((key @ key + 1e-6) * (row @ row + 1e-6)) for row in memory]
    gated = gate * softmax(strength * np.array(cosines)) + (1 - gate) * previous
    shifted = np.zeros(ROWS)
    for row in range(ROWS):
        for distance in range(-reach, reach + 1):
            shifted[(row + distance) % ROWS] += gated[row] * shift[distance + reach]
    return shifted**sharpness / np.sum(shifted**sharpness)


def numpy_machine(kind, params, sequence, reach):
    memory, cell, hidden = np.full((ROWS, COLUMNS), 1e-6), np.zeros(HIDDEN), np.zeros(HIDDEN)
    reading, writing = (softmax(heads.initial_logits, axis=1) for heads in params[1:])
    for x in sequence:
        edits = [numbers[-2 * COLUMNS :] for numbers in emitted(params.write_heads, hidden)]
        for weights, edit in zip(writing, edits, strict=True):
            memory = memory * (1 - np.outer(weights, expit(edit[:COLUMNS])))
        for weights, edit in zip(writing, edits, strict=True):
            memory = memory + np.outer(weights, np.tanh(edit[COLUMNS:]))
        recalled = [weights @ memory for weights in reading]
        cell, hidden = control(
            kind, params.controller, cell, hidden, np.concatenate([x, *recalled])
        )
        reading, writing = (
            [
                address(memory, *pair, reach)
                for pair in zip(old, emitted(heads, hidden), strict=True)
            ]
            for old, heads in ((reading, params.read_heads), (writing, params.write_heads))
        )
        yield hidden, memory, reading, writing


@pytest.mark.parametrize(
    ("kind", "reads", "writes", "reach"),
    [("lstm", 1, 1, 1), ("gru", 2, 3, 2), ("dense", 3, 2, 0), ("dense", 1, 1, 4)],
)
def test_matches_the_paper(kind, reads, writes, reach, float64):
    params = random_machine(kind, 3, reads=reads, writes=writes, reach=reach, dtype=np.float64)
    params.write_heads.bias[0, 0] = 50  # Clipped.
    x = normal((2, 7, 3), dtype=np.float64)
    outputs, last, states = jax.jit(ntm, static_argnames="return_states")(
        params, x, return_states=True
    )
    runs = [zip(*numpy_machine(kind, params, sequence, reach), strict=True) for sequence in x]
    expected = [np.array(part) for part in zip(*runs, strict=True)]
    assert_close(
        (outputs, states.memory, states.read_weights, states.write_weights), expected, 1e-8
    )
    assert_close(last, jax.tree.map(lambda leaf: leaf[:, -1], states), 0)


def test_float32_matches_the_paper(implementation):
    params, x = random_machine("lstm", 3, reads=2, writes=2), normal((7, 3))
    outputs, last = ntm(params, x, implementation=implementation)
    hidden, *states = zip(*numpy_machine("lstm", params, x, 1), strict=True)
    expected = np.array(hidden), *(np.array(part[-1]) for part in states)
    assert_close((outputs, last.memory, last.read_weights, last.write_weights), expected)


def test_the_clip_halves_a_gradient_at_its_bound_as_plain_jax_does():
    params, x = random_machine("dense", 2), normal((3, 2))
    params.read_heads.kernel[..., 0], params.read_heads.bias[:, 0] = 0, 20
    assert_close(*(results_and_gradients(params, x, None, each) for each in ("native", "xla")))


def test_finite_differences(float64):
    params = random_machine("lstm", 2, writes=2, dtype=np.float64)
    inputs = jax.tree.map(jnp.asarray, (params, normal((2, 4, 2), dtype=np.float64)))
    run = jax.jit(lambda *inputs: ntm(*inputs, lengths=np.array([4, 3])))
    check_grads(run, inputs, order=1, modes=["rev"], atol=1e-5, rtol=1e-5, eps=1e-6)


@jax.jit(static_argnums=3)
def results_and_gradients(params, x, state, implementation):
    results, pullback = jax.vjp(layer("ntm", implementation), params, x, state)
    return results, pullback(jax.tree.map(jnp.cos, results))


@pytest.mark.parametrize(
    "hazard", ["zero_memory", "zero_keys", "huge_sharpening", "huge_everything"]
)
def test_stays_finite(hazard, either_implementation):
    params = random_machine("dense", 2)
    one_row = np.eye(1, ROWS, dtype=np.float32)
    state = NTMState(normal((ROWS, COLUMNS)), np.zeros(HIDDEN, np.float32), one_row, one_row)
    if hazard == "zero_memory":
        state.memory[:] = 0
        params.write_heads.kernel[..., -COLUMNS:] = params.write_heads.bias[:, -COLUMNS:] = 0
    for heads in params[1:]:
        if hazard == "zero_keys":
            heads.kernel[..., 3 : 3 + COLUMNS] = heads.bias[:, 3 : 3 + COLUMNS] = 0
        if hazard == "huge_sharpening":
            heads.bias[:, 1:3] = -1e30, 1e30
        if hazard == "huge_everything":
            heads.bias[:] *= 1e30
    results, gradients = results_and_gradients(
        params, normal((12, 2)), state, either_implementation
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((results, gradients)))
    assert_close(results[1].read_weights.sum(), np.float32(1))


def test_truncation_leaves_the_first_weights_of_the_heads_without_gradient(either_implementation):
    params, x = random_machine("dense", 2), normal((1, 5, 2))

    def loss(params, x):
        return ntm(params, x, truncate_gradient=2, implementation=either_implementation)[0].sum()

    d_params, d_x = jax.jit(jax.grad(loss, (0, 1)))(params, x)
    assert np.any(d_x[0], axis=-1).tolist() == [False, False, False, True, True]
    assert not d_params.read_heads.initial_logits.any()
