"""Sequences that are ragged, holed, packed, empty or spoilt, for every layer alike."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit import linen
from layerkit.recurrent import generate, temperature_sampler, unroll
from tests.recurrent import samples
from tests.recurrent.samples import random_machine
from tests.support import assert_close, normal

# On plain JAX, the RNN and the GRU run the loops of the LSTM.
LAYERS = [
    ("lstm_peepholes", "native"),
    ("gru", "native"),
    ("rnn_relu", "native"),
    ("lstm", "xla"),
    ("ntm", "native"),
    ("ntm", "xla"),
]
FEATURES = 3


@pytest.fixture(params=LAYERS, ids=str)
def layer(request):
    """A layer's function and its parameters."""
    cell, implementation = request.param
    if cell == "ntm":
        return samples.layer(cell, implementation), random_machine("dense", FEATURES, reach=0)
    return samples.layer(cell, implementation), samples.random_inputs(cell, (), 1, FEATURES, 4)[0]


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_and_holes_are_as_if_absent_even_when_nan(layer, reverse):
    function, params = layer
    mask = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [1, 1, 1, 0, 0]], bool)
    first_three = np.sort(mask)[:, ::-1]
    compact = normal((3, 5, FEATURES))
    padded = np.full_like(compact, np.nan)
    padded[mask] = compact[first_three]

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def run(params, x, mask):
        results = function(params, x, mask=mask, reverse=reverse)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    def at_valid_steps(x, mask):
        (d_params, d_x), (outputs, state) = jax.device_get(run(params, x, mask))
        assert not outputs[~mask].any()
        assert not d_x[~mask].any()
        return d_params, d_x[mask], outputs[mask], state

    actual = at_valid_steps(padded, mask)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))
    assert_close(actual, at_valid_steps(compact, first_three))


FLOAT_FLAGS = r"{0} must be booleans or integers.*`{0} != 0`.*`{0} >= 0`"


@pytest.mark.parametrize("name", ["mask", "resets"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_functions_refuse_float_flags(name, dtype, layer):
    """All zeros is all padding in one convention, and none in the other."""
    function, params = layer
    x, flags = normal((2, 3, FEATURES)), {name: np.zeros((2, 3), dtype)}
    with pytest.raises(TypeError, match=FLOAT_FLAGS.format(name)):
        jax.eval_shape(lambda flags: function(params, x, **flags), flags)
    with pytest.raises(TypeError, match=FLOAT_FLAGS.format(name)):
        unroll(lambda s, x_t: (s, x_t), x, x[:, 0], **flags)


@pytest.mark.parametrize("name", ["mask", "resets"])
@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU", "NTM"])
def test_the_modules_refuse_float_flags(kind, name):
    x, flags = normal((2, 3, FEATURES)), {name: np.zeros((2, 3))}
    for call in (
        lambda: getattr(layerkit, kind)(FEATURES, 2, rngs=nnx.Rngs(0))(x, **flags),
        lambda: getattr(linen, kind)(2).init(jax.random.key(0), x, **flags),
    ):
        with pytest.raises(TypeError, match=FLOAT_FLAGS.format(name)):
            jax.eval_shape(call)


@pytest.mark.parametrize(
    ("mask", "total"),
    [
        (np.array([0, -np.inf, 0]) >= 0, 101),
        (np.array([-0.0, -0.0, -1e9], jnp.bfloat16) >= 0, 11),
        (np.zeros(3) >= 0, 111),
        (np.array([0.0, 1.0, 0.0]) != 0, 10),
        (np.zeros(3) != 0, 0),
        (np.array([0, -1, 1]), 110),
    ],
)
def test_both_remedies_and_integers_serve_as_masks(mask, total):
    x = np.array([1, 10, 100])
    assert unroll(lambda s, x_t: (s + x_t, s), x, 0, mask=mask, time_axis=0)[1] == total


def test_a_length_that_int32_cannot_hold_does_not_wrap(layer):
    function, params = layer
    with pytest.raises(ValueError, match=r"lengths holds 4294967297, which int32 cannot"):
        function(params, normal((2, 3, FEATURES)), lengths=np.array([2, 2**32 + 1]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"implementation": "native", "peepholes": True, "recurrent_dropout_rate": 0.1}),
        ("GRU", {"implementation": "xla", "learn_initial_state": True}),
        ("RNN", {"num_layers": 2, "dropout_rate": 0.1}),
        ("NTM", {"memory_shape": (4, 2), "controller": "dense", "implementation": "native"}),
    ],
)
def test_jaxs_strict_settings_with_bfloat16(name, options):
    x = normal((2, 3, FEATURES), dtype=jnp.bfloat16)
    flags = {"mask": x[..., 0] > -1, "resets": x[..., 1] > 0, "lengths": np.array([3, 2], np.uint8)}

    def build():
        module = getattr(layerkit, name)
        return module(FEATURES, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options)

    @jax.jit
    def run(values):
        def loss(values):
            model = nnx.merge(structure, values, streams, copy=True)
            return model(x, truncate_gradient=2, **flags)[0].sum()

        return jax.value_and_grad(loss)(values)

    with jax.numpy_dtype_promotion("strict"), jax.debug_infs(True):
        structure, shapes, streams = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
        streams = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), streams)
        values = samples.random_like(shapes)
        with jax.default_matmul_precision("highest"):
            run.lower(values)
        with jax.default_matmul_precision("F32_F32_F32"):
            leaves = jax.device_get(jax.tree.leaves(run(values)))
    assert all(leaf.dtype == jnp.bfloat16 and np.isfinite(leaf).all() for leaf in leaves)
    assert leaves[0] != 0


def test_sampling_from_bfloat16_under_strict_promotion():
    logits = 50 * jnp.eye(3, dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        tokens, _ = generate(
            lambda state, token: (state, logits[(token + 1) % 3]),
            jnp.zeros(1, int),
            (),
            length=3,
            feedback=temperature_sampler(jnp.bfloat16(0.5)),
            key=jax.random.key(0),
        )
    assert tokens.tolist() == [[1, 2, 0]]


def test_no_valid_step_gives_the_starting_state(layer):
    function, params = layer
    x = normal((2, 3, FEATURES))
    start = samples.random_like(jax.eval_shape(function, params, x)[1])
    resets = np.ones((2, 3), bool)

    @jax.jit
    def run(start):
        no_length = function(params, x, start, lengths=np.zeros(2, int), resets=resets)
        no_steps = function(params, x[:, :0], initial_state=start, resets=resets[:, :0])
        return no_length, no_steps

    (outputs, state), (no_outputs, same_state) = run(start)
    assert not outputs.any()
    assert no_outputs.shape == (2, 0, outputs.shape[-1])
    assert_close((state, same_state), (start, start), 0)


@pytest.mark.parametrize("shape", [(0, 3, FEATURES), (2, 0, FEATURES)])
def test_empty_input_has_zero_gradients(layer, shape):
    function, params = layer

    def loss(params, x):
        return function(params, x, lengths=np.ones(shape[0], int), truncate_gradient=1)[0].sum()

    d_params, d_x = jax.jit(jax.grad(loss, (0, 1)))(params, np.zeros(shape, np.float32))
    assert d_x.shape == shape
    assert_close(d_params, jax.tree.map(np.zeros_like, params), 0)


def test_traced_flags_compile_once_and_act_as_constants(layer):
    function, params = layer
    x, rng = normal((3, 5, FEATURES)), np.random.default_rng(0)
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(lambda flags: function(params, x, **flags), n=1))
    for _ in range(2):
        mask, resets = rng.random((2, 3, 5)) < 0.6
        flags = {"mask": mask, "resets": resets, "lengths": rng.integers(0, 6, 3)}
        actual = traced(flags)
    assert_close(actual, jax.jit(lambda: function(params, x, **flags))())


@pytest.mark.parametrize("reverse", [False, True])
def test_no_state_crosses_a_boundary(layer, reverse):
    function, params = layer
    separate = normal((3, 2, FEATURES))
    # The second boundary lies inside a masked gap.
    mask = np.array([1, 1, 1, 1, 0, 0, 1, 1], bool)
    resets = np.array([0, 0, 1, 0, 0, 1, 0, 0], bool)
    packed = np.zeros((8, FEATURES), np.float32)
    packed[mask] = separate.reshape(-1, FEATURES)

    @jax.jit
    def run(params):
        together, _ = function(params, packed, mask=mask, resets=resets, reverse=reverse)
        return together[mask].reshape(3, 2, -1), function(params, separate, reverse=reverse)[0]

    assert_close(*run(params))


def test_a_stream_of_chunks_equals_one_call(layer):
    function, params = layer
    x = normal((2, 2, 6, FEATURES))
    rng = np.random.default_rng(0)
    mask = rng.random((2, 2, 6)) < 0.6
    resets = mask & (rng.random((2, 2, 6)) < 0.3)

    @jax.jit
    def run(state, x, mask, resets):
        return function(params, x, state, mask=mask, resets=resets, hold_outputs=True)

    state = start = jax.tree.map(
        abs, samples.random_like(jax.eval_shape(run, None, x, mask, resets)[1])
    )
    outputs = []
    for chunk in zip(*(np.split(array, 6, axis=2) for array in (x, mask, resets)), strict=True):
        output, state = run(state, *chunk)
        outputs.append(output)
    assert_close((np.concatenate(outputs, axis=2), state), run(start, x, mask, resets))


def test_nan_in_a_valid_step_shows_in_its_own_sequence_only(layer):
    function, params = layer
    x = normal((2, 4, FEATURES))
    x[0, 2, 0] = np.nan
    outputs = np.asarray(jax.jit(function)(params, x)[0])
    assert np.isnan(outputs).any(axis=-1).tolist() == [[False, False, True, True], [False] * 4]


def test_the_program_does_not_grow_with_the_steps(layer):
    function, params = layer

    def size(steps):
        def loss(params, x, mask):
            return function(params, x, mask=mask, resets=mask, truncate_gradient=5)[0].sum()

        inputs = np.zeros((2, steps, FEATURES), np.float32), np.ones((2, steps), bool)
        return jax.jit(jax.grad(loss)).lower(params, *inputs).as_text().count("\n")

    assert size(10_000) == size(10)
