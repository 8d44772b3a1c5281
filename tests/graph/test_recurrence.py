"""Hand-written scans run on the kernels and mean what they meant. Near misses stay as they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.nn import sigmoid

from layerkit import accelerate
from layerkit._graph.layers.recurrence import running
from layerkit.acceleration import report
from layerkit.relevance import Epsilon, explain
from tests.acceleration.compare import assert_same, count, lowered, replaced, with_gradients
from tests.graph import cells
from tests.graph.cells import CELLS, MASK, STATE, WEIGHTS, B, H, T, X, block, gate, sums
from tests.support import assert_close, normal


@pytest.fixture(autouse=True)
def _as_people_write():
    with jax.numpy_rank_promotion("allow"):
        yield


def looped(cell, **options):
    def function(w, state, x):
        def step(state, x):
            state = cell(w, state, x)
            return state, state[-1]

        return lax.scan(step, state, x, **options)

    return function


def assert_replaced(function, args, kinds, loops=0):
    assert replaced(function, *args) == kinds
    assert count("while", lowered(accelerate(function), *args)) == loops
    assert_same(function, *args)


@pytest.mark.parametrize("name", CELLS)
def test_cells(name):
    args = WEIGHTS, cells.state_for(name), X
    assert_replaced(looped(CELLS[name]), args, [cells.kind_of(name)])


def where(flags, a, b):
    return jax.tree.map(lambda a, b: jnp.where(flags[:, None], a, b), a, b)


# What a step shows, from its flags and the states before it, without a mask, and after it.
SHOWN = {
    "nothing": lambda valid, old, raw, new: None,
    "the whole state": lambda valid, old, raw, new: new,
    "the old state": lambda valid, old, raw, new: old,
    "a filler if masked": lambda valid, old, raw, new: where(valid, raw[-1], -1.0),
    "a function": lambda valid, old, raw, new: jnp.sin(new[-1].T - old[0].T).sum(0),
}


@given(
    name=st.sampled_from(["lstm", "lstm_of_columns", "gru", "gru_that_resets_first", "rnn"]),
    shown=st.sampled_from(sorted(SHOWN)),
    mask=st.sampled_from([None, True, False]),
    resets=st.booleans(),
    reverse=st.booleans(),
    counts=st.booleans(),
)
def test_masks_resets_and_reversal_keep_their_meaning(name, shown, mask, resets, reverse, counts):
    def function(w, state, x):
        def step(carry, inputs):
            (old, t), (x, flags, restarts) = carry, inputs
            start = where(restarts, jax.tree.map(jnp.cos, state), old) if resets else old
            new = raw = CELLS[name](w, start, x / (1 + t) if counts else x)
            if mask is not None:
                new = where(flags, raw, old) if mask else where(flags, old, raw)
            if mask is False and shown == "a filler if masked":
                return (new, t + counts), where(flags, -1.0, raw[-1])
            return (new, t + counts), SHOWN[shown](flags, old, raw, new)

        return lax.scan(step, (state, 0), (x, MASK, ~MASK[::-1]), reverse=reverse)

    args = WEIGHTS, cells.state_for(name), X
    assert replaced(function, *args) == [cells.kind_of(name)]
    assert_same(function, *args)


@pytest.mark.parametrize(
    ("product", "is_kept"),
    [
        (lambda w, x: x @ w["W"] + w["b"], False),
        (lambda w, x: (w["b"] - x.swapaxes(0, 1) @ w["W"]).swapaxes(0, 1), False),
        (lambda w, x: (x.reshape(T * B, -1) @ w["W"]).reshape(T, B, -1), False),
        (lambda w, x: jnp.einsum("fg,tbf->tbg", w["W"], x), False),
        (lambda w, x: (x[:, :1] @ w["W"]).repeat(B, 1), True),
        (lambda w, x: jnp.tanh(x @ w["W"]), True),
        (lambda w, x: x @ w["W"] + x[..., :1], True),
        (lambda w, x: lax.stop_gradient(x @ w["W"]), True),
        (lambda w, x: (x @ w["W"])[::-1], True),
    ],
)
def test_a_product_that_is_made_before_the_loop(product, is_kept):
    def function(w, state, x):
        def cell(w, state, sums):
            return cells.lstm_from(jnp.split(sums + state[1] @ w["U"], 4, -1), state[0])

        return looped(cell)(w, state, product(w, x))

    args = WEIGHTS, tuple(STATE), X
    assert_replaced(function, args, ["LSTM"])
    assert count("dot_general", lowered(accelerate(function), *args)) == is_kept
    assert [row.layer for row in report(function, *args)] == ["dense"] * is_kept + ["LSTM"]


def test_two_layers_in_one_loop():
    def cell(w, state, x):
        first = cells.lstm(w, state[:2], x)
        return *first, *cells.gru(w, state[2:], first[1][:, 1:])

    assert_replaced(looped(cell), (WEIGHTS, (*STATE, STATE[0]), X), ["LSTM", "GRU"])


def test_the_layers_around_a_cell_are_replaced_too():
    def cell(w, state, x):
        return cells.rnn(w, state, lax.conv(x[:, None], w["U"][:1, None, :3], (1,), "SAME")[:, 0])

    assert_replaced(looped(cell), (WEIGHTS, (STATE[0],), X), ["RNN", "convolution"], loops=1)


def test_a_fori_loop_that_fills_a_buffer():
    def function(w, h, x):
        def step(t, carry):
            (h,) = cells.gru(w, carry[:1], x[t])
            return h, carry[1].at[t].set(h)

        return lax.fori_loop(0, T, step, (h, jnp.zeros((T, B, H))))

    assert_replaced(function, (WEIGHTS, STATE[0], X), ["GRU"], loops=2)


@pytest.mark.parametrize("implementation_of_keys", ["threefry2x32", "rbg"])
def test_dropout_draws_the_same_numbers(implementation_of_keys):
    keys = jax.random.split(jax.random.key(0, impl=implementation_of_keys), T)

    def function(w, state, x):
        def cell(w, state, inputs):
            return cells.gru(
                w, state, inputs[0] * jax.random.bernoulli(inputs[1], 0.5, X.shape[1:])
            )

        return looped(cell)(w, state, (x, keys))

    assert replaced(function, WEIGHTS, (STATE[0],), X) == ["GRU"]
    assert_same(function, WEIGHTS, (STATE[0],), X)


def test_a_large_head_is_still_computed_step_by_step():
    head = normal((H, 4096))

    def function(w, h, x):
        def step(h, x):
            (h,) = cells.rnn(w, (h,), x)
            return h, jax.nn.logsumexp(h @ head, -1)

        return lax.scan(step, h, x)

    assert_replaced(function, (WEIGHTS, STATE[0], X), ["RNN"], loops=1)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_that_holds_little_runs_in_chunks(reverse, monkeypatch):
    def function(w, state, x):
        def step(state, x):
            state = cells.lstm(w, state, jnp.sin(x * X[0]))
            return state, state[1].sum()

        return lax.scan(step, state, x, reverse=reverse)

    def memory(steps):
        program = jax.jit(accelerate(function)).lower(
            WEIGHTS, tuple(STATE), np.float32(range(steps))
        )
        return program.compile().memory_analysis().temp_size_in_bytes

    monkeypatch.setattr(running, "_MOST_ENTRIES", 1000)
    assert memory(10_000) < 10 * 4 * 10_000
    assert_same(function, WEIGHTS, tuple(STATE), normal((53,)))


ODDITIES = {
    "no features": lambda w, h, x: jnp.tanh(h @ block(w["U"], 0) + x[:, :0] @ block(w["W"], 0)[:0]),
    "a scaled concatenation": lambda w, h, x: jnp.tanh(
        gate(w, 0, h, (jnp.concatenate([x, h], 1) * 0.5)[:, : x.shape[1]])
    ),
    "a divided sum": lambda w, h, x: jnp.tanh(gate(w, 0, h, x) / 3),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_oddities(name):
    assert_same(looped(rnn_of(ODDITIES[name])), WEIGHTS, (STATE[0],), X)


def test_an_input_that_is_its_own_weights():
    def function(a, h):
        return lax.scan(lambda h, sums: (jnp.tanh(sums + h @ a),) * 2, h, (a @ a)[:, None])

    assert_replaced(function, [each / 4 for each in normal((16, 16), (1, 16))], ["RNN"])


def test_a_weak_state_stays_weak():
    def function(w, x):
        return lax.scan(lambda h, x: (*cells.rnn(w, (h,), x), h), jnp.full((B, H), 0.0), x)

    assert_same(function, WEIGHTS, X)


def test_a_draw_without_a_key_is_not_taken_out_of_its_loop():
    def step(h, x):
        return *cells.rnn(WEIGHTS, (h,), x), lax.rng_uniform(0.0, 1.0, ())

    assert replaced(lambda x: lax.scan(step, STATE[0], x), X) == []


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda w, s, x: jax.vmap(f, (None, None, 0))(w, s, jnp.stack([x, -x])),
        lambda f: lambda w, s, x: jax.jvp(f, (w, s, x), (w, s, x)),
        lambda f: lambda w, s, x: jax.checkpoint(f)(w, s, x),
        lambda f: lambda *args: with_gradients(with_gradients(f))(*args),
        lambda f: jax.shard_map(
            lambda *args: f(*args)[1],
            mesh=jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,)),
            in_specs=(jax.P(), jax.P("batch"), jax.P(None, "batch")),
            out_specs=jax.P(None, "batch"),
        ),
    ],
    ids=["vmap", "jvp", "checkpoint", "second derivatives", "shard_map"],
)
def test_transformations_inside_and_outside(transform):
    function, args = looped(cells.gru), (WEIGHTS, (normal((6, H)),), normal((T, 6, X.shape[-1])))
    forms = transform(function), transform(accelerate(function)), accelerate(transform(function))
    expected, *results = jax.jit(lambda *args: [form(*args) for form in forms])(*args)
    assert_close(results, [expected] * 2, 5e-5)


@jax.custom_jvp
def straight_through(z):
    return jnp.tanh(z)


straight_through.defjvp(lambda z, dz: (straight_through(*z), *dz))


def rnn_of(function):
    return lambda w, state, x: (function(w, state[0], x),)


def lstm_of(change):
    def cell(w, state, x):
        i, f, g, o = jnp.split(sums(w, state[1], x), 4, -1)
        return change(sigmoid(i), sigmoid(f), jnp.tanh(g), sigmoid(o), *state)

    return cell


def squashed(c, o):
    return c, o * jnp.tanh(c)


NO_CELL, OTHER_WAY = "no LSTM, GRU or RNN cell", "in another way"
NEAR_MISSES = {
    "rnn, a sigmoid": (functools.partial(cells.rnn, activation=sigmoid), NO_CELL),
    "rnn, a leaky ReLU": (functools.partial(cells.rnn, activation=jax.nn.leaky_relu), "chooses"),
    "rnn, a maximum": (
        functools.partial(cells.rnn, activation=lambda z: jnp.maximum(z, 0)),
        "slope",
    ),
    "rnn, its own rule": (functools.partial(cells.rnn, activation=straight_through), "derivative"),
    "rnn, a leak": (rnn_of(lambda w, h, x: 0.5 * h + jnp.tanh(gate(w, 0, h, x))), NO_CELL),
    "rnn, a stopped gradient": (
        rnn_of(lambda w, h, x: jnp.tanh(gate(w, 0, lax.stop_gradient(h), x))),
        "stop_gradient",
    ),
    "rnn, dropout of the state": (
        rnn_of(lambda w, h, x: jnp.tanh(gate(w, 0, h * (STATE[0] > 0), x))),
        OTHER_WAY,
    ),
    "rnn, other sequences": (rnn_of(lambda w, h, x: jnp.tanh(gate(w, 0, h[::-1], x))), "rev"),
    "rnn, rolled units": (
        rnn_of(lambda w, h, x: jnp.roll(jnp.tanh(gate(w, 0, h, x)), 1, 1)),
        "joined",
    ),
    "rnn, one sequence for all": (
        rnn_of(lambda w, h, x: jnp.tanh(gate(w, 0, h[:1], x))),
        OTHER_WAY,
    ),
    "rnn, weights for each step": (
        rnn_of(lambda w, h, x: jnp.tanh(h @ (block(w["U"], 0) * x.mean()))),
        "from step to step",
    ),
    "rnn, a rounded state": (
        rnn_of(lambda w, h, x: jnp.tanh(gate(w, 0, h.astype(jnp.bfloat16), x))),
        "float32",
    ),
    "rnn, a mask for each unit": (
        rnn_of(lambda w, h, x: jnp.where(STATE[0] > 0, jnp.tanh(gate(w, 0, h, x)), h)),
        "each unit",
    ),
    "gru, two update gates": (
        functools.partial(cells.gru, mix=lambda z, h, n: (1 - z) * n + 0.9 * z * h),
        NO_CELL,
    ),
    "lstm, coupled gates": (
        lstm_of(lambda i, f, g, o, c, h: squashed(f * c + (1 - f) * g, o)),
        NO_CELL,
    ),
    "lstm, a clipped cell": (
        lstm_of(lambda i, f, g, o, c, h: squashed(jnp.clip(f * c + i * g, -1, 1), o)),
        "applies min",
    ),
    "lstm, the old cell": (
        lstm_of(lambda i, f, g, o, c, h: (f * c + i * g, o * jnp.tanh(c))),
        NO_CELL,
    ),
    "lstm, a mask for one part": (
        lstm_of(lambda i, f, g, o, c, h: (n := f * c + i * g, where(MASK[0], o * jnp.tanh(n), h))),
        "different masks",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_and_the_report_says_why(name):
    cell, reason = NEAR_MISSES[name]
    function, args = looped(cell), (WEIGHTS, cells.state_for(name.replace(",", "_")), X)
    first, *others = report(function, *args)
    assert (first.layer, first.replaced) == ("scan", False) and reason in first.reason
    assert {row.layer for row in others} == {"dense"}
    assert lowered(accelerate(function), *args) == lowered(function, *args)


@pytest.mark.parametrize(
    "shown",
    [
        lambda flags, total, raw: total,
        lambda flags, total, raw: raw,
        lambda flags, total, raw: where(~flags, raw, 0.0),
        lambda flags, total, raw: where(flags, 0.0, raw),
    ],
)
def test_a_loop_that_shows_what_the_kernels_skip_stays(shown):
    def function(w, h, x):
        def step(h, inputs):
            total = gate(w, 0, h, inputs[0])
            raw = jnp.tanh(total)
            return where(inputs[1], raw, h), shown(inputs[1], total, raw)

        return lax.scan(step, h, (x, MASK))

    assert "more than its state" in report(function, WEIGHTS, STATE[0], X)[0].reason


@pytest.mark.parametrize("shape", [(0, B), (1, B), (T, 1), (T, 0), (40,), (T, 2, 3), (T, 1, 4)])
def test_shapes(shape):
    args = WEIGHTS, tuple(normal((2, *shape[1:], H))), normal((*shape, X.shape[-1]))
    assert replaced(looped(cells.lstm), *args) == ["LSTM"] * all(shape)
    assert_same(looped(cells.lstm), *args)


def test_nan_stays_in_its_sequence_and_its_later_steps():
    x = X.copy()
    x[3, 1, 0] = np.nan
    function, args = looped(cells.lstm), (WEIGHTS, tuple(STATE), x)
    assert_close(accelerate(function)(*args), function(*args))


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: lax.reduce_precision(x, 8, 2)])
def test_explain_runs_a_hand_written_cell_on_the_kernels(prepare):
    def cell(w, state, x):
        return cells.gru(w, state, prepare(x))

    def scanned(x):
        return looped(cell)(WEIGHTS, (x[:, :H, 0],), x.swapaxes(0, 1))[0][0]

    def unrolled(x):
        step = functools.partial(cell, WEIGHTS)
        return functools.reduce(step, x.swapaxes(0, 1), (x[:, :H, 0],))[0]

    def relevance(model):
        return lambda x: explain(model, x, rules=Epsilon(0.01)).relevance

    x = X.swapaxes(0, 1)
    assert "recurrent_forward" in lowered(relevance(scanned), x)
    assert_close(jax.jit(relevance(scanned))(x), jax.jit(relevance(unrolled))(x), 1e-3)
