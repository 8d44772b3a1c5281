"""`unroll` on steps simple enough to follow by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerkit.recurrent import unroll

DIGITS = np.array([[1, 2, 3, 4, 5]])


def append_digit(number, digit):
    """The state spells out every input that it has seen, in order."""
    return 10 * number + digit, 10 * number + digit


@pytest.mark.parametrize(
    ("options", "outputs", "state"),
    [
        ({}, [91, 912, 9123, 91234, 912345], 912345),
        ({"reverse": True}, [954321, 95432, 9543, 954, 95], 954321),
        ({"lengths": [2]}, [91, 912, 0, 0, 0], 912),
        ({"lengths": [7]}, [91, 912, 9123, 91234, 912345], 912345),
        ({"lengths": [-1]}, [0, 0, 0, 0, 0], 9),
        ({"lengths": [2], "reverse": True}, [921, 92, 0, 0, 0], 921),
        ({"mask": [[0, 1, 0, 1, 1]], "lengths": [4]}, [0, 92, 0, 924, 0], 924),
        ({"mask": [[0, 1, 0, 1, 0]], "lengths": np.uint32([2**32 - 1])}, [0, 92, 0, 924, 0], 924),
        ({"mask": [[0, 1, 0, 1, 0]], "hold_outputs": True}, [0, 92, 92, 924, 924], 924),
        ({"resets": [[0, 0, 1, 0, 0]]}, [91, 912, 93, 934, 9345], 9345),
        ({"resets": [[1, 0, 1, 0, 0]], "initial_state": 7}, [71, 712, 73, 734, 7345], 7345),
        (
            {"resets": [[1, 0, 1, 0, 0]], "initial_state": 7, "reverse": True},
            [721, 72, 9543, 954, 95],
            721,
        ),
        ({"resets": [[0, 1, 0, 0, 1]], "mask": [[1, 0, 1, 1, 0]]}, [91, 0, 93, 934, 0], 934),
    ],
)
def test_options(options, outputs, state):
    actual = unroll(append_digit, DIGITS, np.array([9]), **options)
    assert [result.tolist() for result in actual] == [[outputs], [state]]


@jax.jit(static_argnames="reverse")
def spell(mask, resets, reverse):
    options = {"mask": mask, "resets": resets, "reverse": reverse, "return_states": True}
    return unroll(append_digit, DIGITS[0], 9, initial_state=7, time_axis=0, **options)[2]


flags = st.lists(st.booleans(), min_size=5, max_size=5)


@settings(max_examples=200)
@given(mask=flags, resets=flags, reverse=st.booleans())
def test_state_holds_the_valid_steps_since_the_last_boundary(mask, resets, reverse):
    states = spell(np.array(mask), np.array(resets), reverse)
    for t in np.flatnonzero(mask):
        if reverse:
            stop = next((s for s in range(t + 1, 5) if resets[s]), None)
            steps, restarted = range((stop or 5) - 1, t - 1, -1), stop is not None
        else:
            start = next((s for s in range(t, -1, -1) if resets[s]), None)
            steps, restarted = range(start or 0, t + 1), start is not None
        digits = "".join(str(s + 1) for s in steps if mask[s])
        assert states[t] == int(("7" if restarted else "9") + digits)


@pytest.mark.parametrize(
    ("reverse", "expected"),
    [(False, [[0, 0, 3, 0, 1], [5, 0, 0, 0, 0]]), (True, [[1, 2, 0, 0, 0], [1, 0, 0, 0, 0]])],
)
def test_truncation_counts_each_sequences_valid_steps(reverse, expected):
    mask = np.array([[1, 1, 1, 0, 1], [1, 0, 0, 0, 0]])

    def loss(x, state):
        options = {"mask": mask, "reverse": reverse, "hold_outputs": True, "truncate_gradient": 2}
        return unroll(lambda total, x_t: (total + x_t,) * 2, x, state, **options)[0].sum()

    d_x, d_state = jax.jit(jax.grad(loss, (0, 1)))(jnp.ones((2, 5)), jnp.zeros(2))
    assert d_x.tolist() == expected
    assert d_state.tolist() == [0, expected[1][0]]


def test_trees_keys_and_several_batch_axes():
    def step(state, x_t):
        assert x_t["vector"].shape == (2, 3, 4)
        keys = jax.vmap(jax.vmap(jax.random.fold_in))(state["key"], x_t["count"])
        total = state["total"] + x_t["vector"]
        return {"key": keys, "total": total}, (total.sum(-1), None)

    x = {"vector": jnp.ones((2, 3, 5, 4)), "count": jnp.ones((2, 3, 5), int)}
    start = {"key": jax.random.split(jax.random.key(0), (2, 3)), "total": jnp.zeros((2, 3, 4))}
    lengths = np.arange(6).reshape(2, 3)
    run = functools.partial(unroll, step, time_axis=2, hold_outputs=True, return_states=True)
    (sums, nothing), state, states = jax.jit(run)(x, start, lengths=lengths)
    assert nothing is None
    assert sums[..., -1].tolist() == (4 * lengths).tolist()
    assert (state["key"] == start["key"]).tolist() == (lengths == 0).tolist()
    assert states["total"].shape == (2, 3, 5, 4)


def test_no_state_starts_from_the_initial_state():
    _, state = unroll(append_digit, DIGITS, None, initial_state=np.array([7]))
    assert state.tolist() == [712345]


def test_nan_in_masked_inputs_reaches_no_gradient():
    def loss(weight):
        x = jnp.array([[2.0, jnp.nan, 3.0]])
        step = lambda total, x_t: (total + weight * x_t,) * 2  # noqa: E731
        return unroll(step, x, jnp.zeros(1), mask=~jnp.isnan(x))[1].sum()

    assert jax.grad(loss)(1.0) == 5


def test_a_replicated_state_serves_under_shard_map():
    def run(x):
        return unroll(append_digit, x, jnp.zeros(1, int))[1]

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(run, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert jax.jit(sharded)(np.array([[1, 2], [3, 4]])).tolist() == [12, 34]
