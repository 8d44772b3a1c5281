"""Values and gradients of the recurrent layers, against independent implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st

from layerkit.recurrent import GRUParams, LSTMParams, LSTMState, gru, lstm, rnn
from tests.recurrent import oracle, samples
from tests.recurrent.samples import random_flags
from tests.support import assert_close, normal, output_and_gradients, reference_cases, torch


def check_against_oracle(cell, implementation, inputs, **options):
    """Runs the layer with its flags traced, and compares every result and gradient."""
    flags = {name: options.pop(name) for name in ("mask", "lengths", "resets") if name in options}

    def run(flags, params, x, state, initial_state):
        function = samples.layer(cell, implementation)
        return function(params, x, state, initial_state=initial_state, **flags, **options)

    @jax.jit
    def both(flags, inputs, cotangents):
        results, pullback = jax.vjp(lambda *inputs: run(flags, *inputs), *inputs)
        return (results, pullback(cotangents)), run(flags, *inputs)

    _, x, state, _ = inputs
    stacked = jax.tree.map(lambda part: np.repeat(part[:, None], x.shape[1], 1), state)
    shapes = jax.tree.leaves(stacked)[-3 if cell.startswith("ntm") else -1], state, stacked
    cotangents = samples.random_like(shapes if options.get("return_states") else shapes[:2])
    trained, inferred = both(flags, inputs, cotangents)
    expected = oracle.results_and_gradients(cell, inputs, cotangents, **flags, **options)
    assert_close(trained, expected)
    assert_close(inferred, expected[: len(jax.tree.leaves(inferred))])


def check_reference(case, function, params, state, names):
    steps = int(case["gradient_steps"])
    options = {
        "mask": case["mask"] != 0 if "mask" in case else None,
        "reverse": case["backwards"].item(),
        "truncate_gradient": None if steps < 0 else steps,
        "hold_outputs": True,
    }
    inputs = jax.tree.map(jnp.asarray, (params, case["x"], state))
    actual = output_and_gradients(
        lambda *inputs: function(*inputs, **options)[0], inputs, jnp.asarray(case["cotangent"])
    )
    expected = [case["y"], *(case[f"grad_{name}"] for name in names if name in case)]
    assert_close(actual, expected, 1e-12 if inputs[1].dtype == np.float64 else 2e-5)


def check_lstm_reference(case, implementation):
    params = LSTMParams(*map(case.get, LSTMParams._fields))
    names = [*params._fields, "x", "c0", "h0"]
    state = LSTMState(case["c0"], case["h0"])
    check_reference(case, samples.layer("lstm", implementation), params, state, names)


def check_gru_reference(case, implementation):
    params = GRUParams(*map(case.get, GRUParams._fields))
    names = [*params._fields, "x", "h0"]
    check_reference(case, samples.layer("gru", implementation), params, case["h0"], names)


@pytest.mark.parametrize("case", reference_cases("lstm"))
def test_lstm_matches_lasagne(case, either_implementation):
    check_lstm_reference(case, either_implementation)


@pytest.mark.parametrize("case", reference_cases("gru"))
def test_gru_matches_lasagne(case, either_implementation):
    check_gru_reference(case, either_implementation)


def test_float64_matches_lasagne_to_rounding(float64):
    cases = {case.id: case.values[0] for case in reference_cases("lstm")}
    check_lstm_reference(cases["backwards_mask_peepholes"], None)
    cases = {case.id: case.values[0] for case in reference_cases("gru")}
    check_gru_reference(cases["backwards_mask"], None)


@pytest.mark.parametrize("cell", samples.CELLS)
def test_plain_sequences(cell, implementation):
    check_against_oracle(cell, implementation, samples.random_inputs(cell, (5,), 4, 7, 19))


@pytest.mark.parametrize(
    ("cell", "reverse", "hold"),
    [
        ("lstm", False, True),
        ("lstm_peepholes", True, False),
        ("gru", True, True),
        ("gru_reset_before", False, False),
        ("rnn", True, True),
        ("rnn_relu", False, False),
        ("ntm_lstm", True, False),
    ],
)
def test_every_option_at_once(cell, reverse, hold, implementation):
    check_against_oracle(
        cell,
        implementation,
        samples.random_inputs(cell, (6,), 9, 3, 5, bias=reverse),
        **random_flags(6, 9),
        reverse=reverse,
        hold_outputs=hold,
        return_states=True,
        truncate_gradient=4,
    )


@pytest.mark.parametrize(
    "cells",
    [samples.CELLS, pytest.param(samples.MACHINES, marks=pytest.mark.slow)],
    ids=["cells", "machines"],
)
@settings(max_examples=12)
@given(data=st.data())
def test_any_shape_and_options(cells, data):
    cell = data.draw(st.sampled_from(cells))
    batch, steps = data.draw(st.integers(1, 11)), data.draw(st.integers(1, 8))
    sizes = data.draw(st.integers(1, 20)), data.draw(st.integers(1, 40))
    flags = random_flags(batch, steps, seed=data.draw(st.integers(0, 99)))
    heads = {}
    if cell.startswith("ntm"):
        heads = {name: data.draw(st.integers(1, 3)) for name in ("reads", "writes")}
        heads["reach"] = data.draw(st.integers(0, 3))
        heads["memory"] = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 20))
    check_against_oracle(
        cell,
        data.draw(st.sampled_from(["native", "xla"])),
        samples.random_inputs(
            cell, (batch,), steps, *sizes, bias=data.draw(st.booleans()), **heads
        ),
        **{name: value for name, value in flags.items() if data.draw(st.booleans())},
        reverse=data.draw(st.booleans()),
        hold_outputs=data.draw(st.booleans()),
        return_states=data.draw(st.booleans()),
        truncate_gradient=data.draw(st.none() | st.integers(1, 8)),
    )


@pytest.mark.parametrize(
    ("cell", "heads"),
    [
        ("ntm_gru", {"memory": (35, 18), "reads": 2, "writes": 3, "reach": 2}),
        ("ntm_dense", {"memory": (3, 1), "reads": 3, "reach": 9}),
    ],
)
def test_machines_with_several_heads(cell, heads, implementation):
    inputs = samples.random_inputs(cell, (3,), 4, 2, 19, **heads)
    inputs[0].write_heads.bias[0, [0, 3, -1]] = 50, -50, 50  # Clipped.
    check_against_oracle(cell, implementation, inputs, **random_flags(3, 4), hold_outputs=True)


def test_relu_has_no_slope_at_zero(implementation):
    params, x, state, initial = samples.random_inputs("rnn", (2,), 3, 2, 4, bias=False)
    x[:, 0] = state[:] = 0
    check_against_oracle("rnn_relu", implementation, (params, x, state, initial))


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn", "rnn_relu"])
def test_matches_pytorch_on_packed_sequences(cell, either_implementation):
    params, x, _, _ = samples.random_inputs(cell, (4,), 6, 3, 5)
    lengths, cotangent = np.array([3, 6, 1, 4]), normal((4, 6, 5))
    variant = {"nonlinearity": "relu"} if cell == "rnn_relu" else {}
    module = getattr(torch.nn, cell.split("_")[0].upper())(3, 5, batch_first=True, **variant)
    hidden_bias = params.hidden_bias if cell == "gru" else np.zeros_like(params.bias)
    values = params.input_kernel.T, params.hidden_kernel.T, params.bias, hidden_bias
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, values), strict=True)))
    their_x = torch.tensor(x, requires_grad=True)
    packed, state = module(
        torch.nn.utils.rnn.pack_padded_sequence(their_x, lengths, True, enforce_sorted=False)
    )
    outputs, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    hidden = (state[0] if cell == "lstm" else state)[0]
    ((outputs * torch.tensor(cotangent)).sum() + hidden.sum()).backward()
    gradients = [weight.grad.numpy().T for weight in module.parameters()]

    def run(params, x):
        outputs, state = samples.layer(cell, either_implementation)(params, x, lengths=lengths)
        return outputs, jax.tree.leaves(state)[-1]

    actual = output_and_gradients(run, (params, x), (cotangent, np.ones((4, 5), np.float32)))
    values = [outputs.detach().numpy(), hidden.detach().numpy()]
    assert_close(actual, [*values, *gradients[: 4 if cell == "gru" else 3], their_x.grad.numpy()])


def test_lstm_takes_and_matches_the_carry_of_flax(either_implementation):
    params, x, state, _ = samples.random_inputs("lstm", (2,), 5, 3, 4)
    theirs = {}
    split = (np.split(field, 4, axis=-1) for field in params[:3])
    for gate, input_kernel, hidden_kernel, bias in zip("ifgo", *split, strict=True):
        theirs[f"i{gate}"] = {"kernel": input_kernel}
        theirs[f"h{gate}"] = {"kernel": hidden_kernel, "bias": bias}
    carry, outputs = linen.RNN(linen.LSTMCell(4), return_carry=True).apply(
        {"params": {"cell": theirs}}, x, initial_carry=tuple(state)
    )
    actual = lstm(params, x, tuple(state), implementation=either_implementation)
    assert_close(actual, (outputs, carry))


def test_rnn_sees_an_activation_change_between_calls():
    params, x, _, _ = samples.random_inputs("rnn", (), 1, 3, 4)
    slope = [1.0]

    def activation(total):
        return slope[0] * total

    first, _ = rnn(params, x, activation=activation)
    slope[0] = 2.0
    assert_close(rnn(params, x, activation=activation)[0], 2 * first)
    assert_close(first, x @ params.input_kernel + params.bias)


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        ("lstm", jnp.bfloat16),
        ("lstm", jnp.float16),
        ("rnn", jnp.bfloat16),
        ("ntm_dense", jnp.float16),
    ],
)
def test_half_types_accumulate_in_float32(cell, dtype, either_implementation):
    params, x, _, _ = samples.random_inputs(cell, (2,), 30, 3, 4)
    params, x = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), (params, x))

    def run(params, x):
        return samples.layer(cell, either_implementation)(params, x)[0]

    cotangent = jnp.ones((2, 30, 4), dtype)
    actual = output_and_gradients(run, (params, x), cotangent)
    widened = jax.tree.map(jnp.float32, ((params, x), cotangent))
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}
    assert_close(actual, output_and_gradients(run, *widened), float(jnp.finfo(dtype).eps))


def test_data_as_stored_gives_the_float32_result(either_implementation):
    params, _, _, _ = samples.random_inputs("gru", (), 1, 3, 4)
    x = np.arange(-12, 12).reshape(2, 4, 3)
    expected = gru(params, np.float32(x), implementation=either_implementation)
    for stored in (x.astype(">i2"), np.asfortranarray(x, np.float64), x.tolist()):
        actual = gru(params, stored, implementation=either_implementation)
        assert actual[0].dtype == np.float32
        assert_close(actual, expected, 0)
