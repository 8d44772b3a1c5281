"""The paths through the native kernels that only large inputs or many threads take."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from layerkit._core import native
from layerkit._core.dispatch import choose_backend
from layerkit.recurrent import GRUParams, LSTMParams, LSTMState, RNNParams, definition, gradient
from layerkit.recurrent.schedule import Schedule
from tests.recurrent import samples
from tests.recurrent.samples import random_flags
from tests.support import assert_close, normal, output_and_gradients

# Batch, steps, features, hidden units.
LARGE = {
    "several_blocks": (27, 75, 9, 43),
    "threads_share_units": (5, 6, 261, 267),
    "a_round_fills_a_block": (1201, 3, 2, 6),
    "one_long_sequence": (1, 2200, 3, 70),
}


def results_and_gradients(cell, shape, implementation, **options):
    batch, steps, features, size = shape

    @jax.jit
    def run(inputs, flags):
        def function(params, x, state, initial):
            layer = samples.layer(cell, implementation)
            return layer(params, x, state, initial_state=initial, **flags, **options)

        results, pullback = jax.vjp(function, *inputs)
        return results, pullback(jax.tree.map(jax.numpy.cos, results))

    inputs = samples.random_inputs(cell, (batch,), steps, features, size)
    return run(inputs, random_flags(batch, steps))


@pytest.mark.parametrize(
    ("case", "cell"),
    [
        ("several_blocks", "lstm_peepholes"),
        ("threads_share_units", "lstm_peepholes"),
        ("threads_share_units", "gru_reset_before"),
        ("several_blocks", "rnn_relu"),
        ("several_blocks", "ntm_dense"),
        ("threads_share_units", "ntm_gru"),
        ("a_round_fills_a_block", "gru_reset_before"),
        ("one_long_sequence", "gru"),
    ],
)
def test_large_inputs_match_plain_jax(cell, case, monkeypatch):
    options = {"reverse": cell == "gru", "hold_outputs": cell != "gru"}
    if case == "one_long_sequence":
        options["truncate_gradient"] = 600
    expected = results_and_gradients(cell, LARGE[case], "xla", **options)
    for instruction_set in native.instruction_sets():
        monkeypatch.setenv("LAYERKIT_INSTRUCTION_SET", instruction_set)
        assert_close(results_and_gradients(cell, LARGE[case], "native", **options), expected)


def test_gates_are_accurate_from_tiny_to_saturated(instruction_set):
    """With the update gate shut, a GRU's output is tanh(x); with it alone, sigmoid(x)."""
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 999), np.linspace(0, 20, 1000)])
    x = np.float32(np.concatenate([sizes, -sizes]))[:, None, None]
    layer, zeros = samples.layer("gru", "native"), np.zeros((1, 3), np.float32)

    def output(gate, bias, start):
        params = GRUParams(np.eye(1, 3, gate, np.float32), zeros, np.float32(bias))
        return layer(params, x, initial_state=np.float32([start]))[0]

    exact = np.tanh(np.float64(x)), np.exp(-np.logaddexp(0, -np.float64(x)))
    np.testing.assert_allclose(output(2, [0, -1e3, 0], 0), exact[0], rtol=4e-7)
    np.testing.assert_allclose(output(1, [0, 0, 0], 1), exact[1], rtol=4e-7, atol=1e-37)


DIGEST = """
import hashlib, jax, numpy as np
from layerkit.recurrent import LSTMParams, lstm, ntm
from tests.recurrent.samples import random_machine

digest, rng = hashlib.sha256(), np.random.default_rng(0)
for batch, size in (3, 300), (70, 60):
    shapes = (9, 4 * size), (size, 4 * size), (batch, 20, 9)
    *kernels, x = (0.1 * rng.standard_normal(shape, np.float32) for shape in shapes)

    def loss(params, x):
        # Two independent calls, which XLA may run at the same time on its own pool.
        first = lstm(params, x, lengths=np.arange(batch) % 15 + 5, implementation="native")
        second = lstm(params, x, reverse=True, implementation="native")
        return (first[0] * second[0]).sum()

    for leaf in jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(LSTMParams(*kernels), x)):
        digest.update(np.asarray(leaf).tobytes())

for batch, size in (3, 300), (70, 20):
    params = random_machine("lstm", 9, size=size, memory=(20, 5), writes=2)
    x = rng.standard_normal((batch, 20, 9), np.float32)
    outputs, pullback = jax.vjp(lambda *args: ntm(*args, implementation="native")[0], params, x)
    for leaf in jax.tree.leaves((outputs, pullback(outputs))):
        digest.update(np.asarray(leaf).tobytes())
print(digest.hexdigest())
"""


def test_any_number_of_threads_gives_the_same_bits():
    def digest(threads):
        environment = os.environ | {"PJRT_NPROC": str(threads)}
        command = [sys.executable, "-c", DIGEST]
        return subprocess.check_output(command, env=environment, text=True, timeout=300)

    assert digest(1) == digest(64)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize(("kind", "gates"), [(RNNParams, 1), (GRUParams, 3), (LSTMParams, 4)])
def test_a_layer_that_is_given_its_gates_sums(kind, gates, batch, implementation):
    """`accelerate` calls it so, without an input kernel, which is as with the identity matrix."""
    size, valid = 11, normal((batch, 70)) > -1
    width, schedule = gates * size, Schedule(valid, None, None, True, False, False)
    kernel, sums, h, dy = normal(
        (size, width), (batch, 70, width), (batch, size), (batch, 70, size)
    )
    state = LSTMState(h, h) if kind is LSTMParams else h

    def results(input_kernel, run):
        def outputs(kernel, sums):
            return run(kind(input_kernel, kernel / 4), sums, state, state, schedule)[0]

        return output_and_gradients(outputs, (kernel, sums), dy)

    spec = choose_backend("test", implementation, np.float32), definition.Cell()
    expected = results(np.eye(width, dtype="float32"), functools.partial(definition.run, spec[1]))
    assert_close(results(None, functools.partial(gradient.recurrence, spec)), expected)
