"""The NNX and Linen modules."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict

import layerkit
from layerkit import linen
from layerkit.recurrent import LSTMParams, LSTMState, lstm
from tests.recurrent import samples
from tests.support import assert_close, normal, torch

X = normal((3, 6, 2))
LENGTHS = np.array([4, 6, 1])
DEEP = {"num_layers": 2, "bidirectional": True}
CONFIGURATIONS = [
    ("LSTM", {**DEEP, "peepholes": True, "learn_initial_state": True}),
    ("GRU", {"num_layers": 2, "reset_after": False, "learn_initial_state": True}),
    ("RNN", {"use_bias": False, "activation": jax.nn.relu}),
    ("NTM", {"memory_shape": [5, 3], "read_heads": 2, "controller": "gru"}),
]


def build(name, **options):
    return getattr(layerkit, name)(2, 4, rngs=nnx.Rngs(0), **options)


def parameters(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def randomised(name, **options):
    model = build(name, **options)
    nnx.update(model, jax.tree.map(jnp.asarray, samples.random_like(parameters(model))))
    return model


def shapes(tree):
    return {"/".join(path): leaf.shape for path, leaf in flatten_dict(tree).items()}


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_a_deep_bidirectional_stack_matches_pytorch(name):
    model = randomised(name, **DEEP)
    theirs = getattr(torch.nn, name)(2, 4, batch_first=True, **DEEP)
    fields = {"weight_ih": "input_kernel", "weight_hh": "hidden_kernel"}
    fields |= {"bias_ih": "bias", "bias_hh": "hidden_bias"}
    values = {}
    for key, weight in theirs.state_dict().items():
        field, layer = key.removesuffix("_reverse").split("_l")
        own = parameters(model)[f"layer_{layer}"]["backward" if "reverse" in key else "forward"]
        values[key] = torch.tensor(np.array(own.get(fields[field], np.zeros(weight.shape))).T)
    theirs.load_state_dict(values)

    start = samples.random_like(model.initial_state(3))

    def as_theirs(state):
        parts = zip(*map(jax.tree.leaves, state), strict=True)
        parts = tuple(torch.tensor(np.stack(part)) for part in parts)
        return parts[::-1] if name == "LSTM" else parts[0]

    with torch.no_grad():
        packed = torch.nn.utils.rnn.pack_padded_sequence(
            torch.tensor(X), LENGTHS, True, enforce_sorted=False
        )
        packed, their_state = theirs(packed, as_theirs(start))
    outputs, state = nnx.jit(lambda model: model(X, start, lengths=LENGTHS))(model)
    assert_close(
        (outputs, as_theirs(state)),
        (torch.nn.utils.rnn.pad_packed_sequence(packed, True)[0], their_state),
    )


def test_parameter_names_are_the_checkpoint_format():
    own = {"hidden_kernel": (4, 16), "bias": (16,), "peephole": (3, 4)}
    own |= {"initial_cell": (4,), "initial_hidden": (4,)}
    assert shapes(parameters(build("LSTM", **CONFIGURATIONS[0][1]))) == {
        f"layer_{index}/{direction}/{name}": shape
        for index, features in enumerate((2, 8))
        for direction in ("forward", "backward")
        for name, shape in {"input_kernel": (features, 16), **own}.items()
    }
    assert shapes(parameters(build("GRU"))["layer_0"]["forward"]) == {
        "input_kernel": (2, 12),
        "hidden_kernel": (4, 12),
        "bias": (12,),
        "hidden_bias": (12,),
    }
    assert shapes(parameters(build("NTM", memory_shape=(7, 5), controller="dense"))) == {
        "controller/input_kernel": (7, 4),
        "controller/bias": (4,),
        "read_heads/kernel": (4, 1, 11),
        "read_heads/bias": (1, 11),
        "read_heads/initial_logits": (1, 7),
        "write_heads/kernel": (4, 1, 21),
        "write_heads/bias": (1, 21),
        "write_heads/initial_logits": (1, 7),
    }


@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
def test_linen_shares_parameters_and_results_with_nnx(name, options):
    model, twin = randomised(name, **options), getattr(linen, name)(4, **options)
    variables = {"params": parameters(model)}
    assert shapes(jax.eval_shape(twin.init, jax.random.key(0), X)) == shapes(variables)
    call = {"lengths": LENGTHS, "return_states": True}
    expected = nnx.jit(lambda model: model(X, **call))(model)
    start = twin.apply(variables, (3,), method="initial_state")
    assert_close(start, model.initial_state(3), 0)
    assert_close(
        jax.jit(lambda variables: twin.apply(variables, X, start, **call))(variables), expected
    )


@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS[1:])
def test_streaming_step_by_step_equals_one_call(name, options):
    model = randomised(name, **options)
    run = nnx.jit(lambda model, x, state: model(x, state))
    outputs, state = [], model.initial_state(3)
    for t in range(6):
        output, state = run(model, X[:, t : t + 1], state)
        outputs.append(output)
    assert_close((np.hstack(outputs), state), run(model, X, None))


def test_a_reset_restores_the_learned_state_and_trains_it():
    model = randomised("LSTM", learn_initial_state=True)
    own = parameters(model)["layer_0"]["forward"]
    carried = (LSTMState(*normal((3, 4), (3, 4))),)
    resets = np.broadcast_to(np.arange(6) == 2, (3, 6))

    def after_reset(model):
        return model(X, carried, resets=resets)[0][:, 2:].sum()

    def afresh(start):
        params = LSTMParams(own["input_kernel"], own["hidden_kernel"], own["bias"])
        return lstm(params, X[:, 2:], initial_state=start)[0].sum()

    loss, gradients = nnx.jit(nnx.value_and_grad(after_reset))(model)
    gradients = nnx.to_pure_dict(gradients)["layer_0"]["forward"]
    expected = jax.jit(jax.value_and_grad(afresh))((own["initial_cell"], own["initial_hidden"]))
    assert_close((loss, gradients["initial_cell"], gradients["initial_hidden"]), expected)


def test_linen_builds_its_state_unbound_or_inside_a_parent():
    assert_close(linen.GRU(4, **DEEP).initial_state(3), [np.zeros((3, 4))] * 4, 0)

    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = linen.LSTM(4, learn_initial_state=True)
            return layer(x, layer(x, layer.initial_state(3))[1])

    variables = jax.eval_shape(Parent().init, jax.random.key(0), X)
    assert shapes(variables)["params/LSTM_0/layer_0/forward/initial_cell"] == (4,)


def identity_stack(size, **options):
    """Linear layers that pass their input on, and add their state to it."""
    return {
        "activation": lambda total: total,
        "kernel_init": lambda key, shape, dtype: jnp.eye(size),
        **options,
    }


def test_dropout_acts_between_layers_only():
    options = identity_stack(50, dropout_rate=0.2, recurrent_kernel_init=nnx.initializers.zeros)
    x = np.ones((4, 10, 50), np.float32)
    assert_close(layerkit.RNN(50, 50, rngs=nnx.Rngs(0), **options)(x)[0], x, 0)
    outputs, state = layerkit.RNN(50, 50, num_layers=2, rngs=nnx.Rngs(0), **options)(x)
    assert np.unique(outputs).tolist() == [0, 1.25]
    assert np.mean(outputs == 0) == pytest.approx(0.2, abs=0.03)
    assert_close(state[0], x[:, 0], 0)


def test_recurrent_dropout_drops_the_same_weights_at_every_step():
    options = identity_stack(200, recurrent_dropout_rate=0.5)
    model = layerkit.RNN(
        200, 200, recurrent_kernel_init=options["kernel_init"], rngs=nnx.Rngs(0), **options
    )
    outputs, _ = model(np.ones((2, 3, 200), np.float32))
    histories = np.asarray(outputs).transpose(2, 0, 1).tolist()
    kept, dropped = histories.count([[1, 3, 7]] * 2), histories.count([[1, 1, 1]] * 2)
    assert kept + dropped == 200
    assert 75 < kept < 125


def test_every_way_to_set_the_mode():
    model = build("GRU", num_layers=2, dropout_rate=0.5, recurrent_dropout_rate=0.5)

    def varies(model, **options):
        return bool((model(X, **options)[0] != model(X, **options)[0]).any())

    assert varies(model)
    assert not varies(model, deterministic=True)
    assert not varies(nnx.view(model, deterministic=True))
    assert_close(model(X, rngs=nnx.Rngs(1)), model(X, rngs=nnx.Rngs(1)), 0)
    model.eval()
    assert not varies(model)
    assert varies(model, deterministic=False)
    model.train()
    assert varies(model)

    twin = linen.GRU(4, num_layers=2, dropout_rate=0.5, recurrent_dropout_rate=0.5)
    variables = {"params": parameters(model)}
    expected, _ = model(X, deterministic=True)
    assert_close(twin.apply(variables, X, deterministic=True)[0], expected)
    rngs = {"dropout": jax.random.key(0)}
    assert (twin.apply(variables, X, deterministic=False, rngs=rngs)[0] != expected).any()
    with pytest.raises(ValueError, match="deterministic"):
        twin.apply(variables, X)


@pytest.mark.parametrize("name", ["LSTM", "NTM"])
def test_dtype_sets_the_outputs_and_the_state(name):
    model = build(name, dtype=jnp.bfloat16)
    results = nnx.eval_shape(lambda model: (model(X), model.initial_state(3)), model)
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {jnp.dtype(jnp.bfloat16)}
    assert {leaf.dtype for leaf in jax.tree.leaves(parameters(model))} == {jnp.dtype("float32")}


def test_default_initialisation():
    kernel = np.asarray(parameters(build("LSTM"))["layer_0"]["forward"]["hidden_kernel"])
    assert_close([gate.T @ gate for gate in np.split(kernel, 4, axis=1)], [np.eye(4)] * 4)
    state = build("NTM").initial_state()
    assert_close(state.memory, np.full((128, 20), 1e-6))
    assert min(state.read_weights[0, 0], state.write_weights[0, 0]) > 0.99
