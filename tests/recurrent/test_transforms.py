"""The layers under JAX's transformations, against autodiff of `unroll` over a plain step."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

from layerkit.recurrent import ntm, unroll
from layerkit.recurrent.cells import hidden_of
from layerkit.recurrent.definition import Cell
from tests.recurrent import samples
from tests.recurrent.samples import random_machine
from tests.support import assert_close, normal

MASK = np.array([[1, 0, 1, 1], [0, 1, 1, 0]], bool)
RESETS = np.array([[0, 0, 0, 1], [0, 0, 0, 0]], bool)


def loss_of(function):
    def loss(params, x, state, mask=MASK):
        results = function(params, x, state, mask=mask, resets=RESETS, truncate_gradient=2)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results))

    return loss


def by_autodiff(params, x, state, **options):
    def step(state, x_t):
        state, _ = Cell().step(params, state, Cell().project(params, x_t))
        return state, hidden_of(state)

    return unroll(step, x, state, initial_state=jax.tree.map(jnp.zeros_like, state), **options)


def stacked(tree):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf[::-1]]), tree)


def in_scan(loss, params, x, state):
    def total(params):
        return jax.lax.scan(lambda s, x: (s + loss(params, x, state), None), 0.0, stacked(x))[0]

    return jax.grad(total)(params)


def per_sequence(function, params, x):
    return jax.vmap(lambda x, mask: function(params, x, mask=mask, return_states=True))(x, MASK)


def third_order(loss, params, x, state):
    return jax.grad(jax.grad(jax.grad(lambda scale: loss(params, scale * x, state))))(1.0)


def mapped_over_each_argument(loss, *inputs):
    """Three nested maps, which between them cover every argument."""
    function = jax.value_and_grad(loss)
    for axes in ((None, 0, None, 0), (None, None, 0, None), (0, None, None, None)):
        function = jax.vmap(function, axes)
    return function(*stacked((*inputs, MASK)))


TRANSFORMS = {
    "jvp": lambda loss, *inputs: jax.jvp(loss, inputs, inputs),
    "hessian": lambda loss, *inputs: jax.hessian(loss, 1)(*inputs),
    "grad_of_grad": lambda loss, params, *rest: jax.grad(
        lambda params: jnp.sum(jax.grad(loss, 1)(params, *rest) ** 2)
    )(params),
    "checkpoint": lambda loss, *inputs: jax.grad(jax.checkpoint(loss), (0, 1, 2))(*inputs),
    "scan": in_scan,
    "vmap": mapped_over_each_argument,
    "grad_of_vmap": lambda loss, params, x, state: jax.grad(
        lambda params: jax.vmap(loss, (None, 0, None))(params, stacked(x), state).sum()
    )(params),
}


# The cells take turns: to the transformations they differ only in the structure of their state.
@pytest.mark.parametrize(
    ("transform", "cell"),
    [*zip(TRANSFORMS, itertools.cycle(["lstm_peepholes", "gru"])), ("grad_of_grad", "rnn")],
)
def test_transform(transform, cell):
    inputs = samples.random_inputs(cell, (2,), 4, 2, 3)[:3]

    def run(function):
        return jax.jit(lambda *inputs: TRANSFORMS[transform](loss_of(function), *inputs))(*inputs)

    expected = run(by_autodiff)
    for implementation in ("xla", "native"):
        assert_close(run(samples.layer(cell, implementation)), expected)


@pytest.mark.parametrize(
    "transform",
    [name if name == "jvp" else pytest.param(name, marks=pytest.mark.slow) for name in TRANSFORMS],
)
def test_transform_of_a_machine(transform):
    inputs = samples.random_inputs("ntm_lstm", (2,), 4, 2, 3, memory=(3, 2))[:3]

    def run(implementation):
        loss = loss_of(samples.layer("ntm", implementation))
        return jax.jit(lambda *inputs: TRANSFORMS[transform](loss, *inputs))(*inputs)

    assert_close(run("native"), run("xla"))


def test_mapping_over_sequences_is_a_batch(either_implementation):
    params, x, _, _ = samples.random_inputs("lstm", (2,), 4, 2, 3)
    function = samples.layer("lstm", either_implementation)
    mapped = jax.jit(per_sequence, static_argnums=0)(function, params, x)
    assert_close(mapped, function(params, x, mask=MASK, return_states=True))


@pytest.mark.parametrize("cell", ["lstm", "rnn", "ntm_gru"])
def test_training_under_vmap_makes_the_kernel_calls_of_a_batch(cell):
    """One sequence alone would be too short for the kernels."""
    params, x, state, _ = samples.random_inputs(cell, (2, 3), 4, 2, 3)
    shared = jax.tree.map(lambda part: part[0, 0], state)
    lengths = np.array([[4, 0, 2], [1, 4, 3]])

    def batched(params, x, lengths, initial):
        return samples.layer(cell)(params, x, lengths=lengths, initial_state=initial)

    def train(function):
        def loss(params, x, initial):
            results = function(params, x, lengths, initial)
            return sum(jnp.exp(leaf).sum() for leaf in jax.tree.leaves(results))

        lowered = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(params, x, shared)
        calls = re.findall(r"custom_call @layerkit.* : (.*)", lowered.as_text())
        return calls, lowered.compile()(params, x, shared)

    axes = None, 1, 1, None
    calls, actual = train(jax.vmap(jax.vmap(batched, (None, 0, 0, None)), axes, 1))
    expected_calls, expected = train(batched)
    assert len(calls) == 2
    assert calls == expected_calls
    assert_close(actual, expected)


def test_vmap_over_sequences_on_several_devices():
    loss, inputs, expected = sharded_case("gru")
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    specs = jax.P(), jax.P("data"), jax.P("data")
    placed = jax.device_put(inputs, tuple(NamedSharding(mesh, spec) for spec in specs))

    def total(*inputs):
        return jax.vmap(loss, (None, 0, 0))(*inputs).sum()

    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.value_and_grad(total, (0, 1)))(*placed), expected)


def test_third_derivative():
    inputs = samples.random_inputs("gru", (2,), 4, 2, 3)[:3]
    functions = samples.layer("gru", "native"), by_autodiff
    run = jax.jit(third_order, static_argnums=0)
    assert_close(*(run(loss_of(function), *inputs) for function in functions), 1e-4)


@pytest.mark.parametrize("cell", samples.CELLS)
def test_finite_differences(cell, float64):
    inputs = samples.random_inputs(cell, (2,), 4, 2, 3, dtype=np.float64)

    @jax.jit
    def run(params, x, state, initial):
        return samples.layer(cell)(
            params, x, state, mask=MASK, resets=RESETS, initial_state=initial
        )

    check_grads(run, jax.tree.map(jnp.asarray, inputs), order=1, atol=1e-7, rtol=1e-7, eps=1e-5)


def sharded_case(cell):
    if cell == "ntm":
        function, params = ntm, random_machine("dense", 2, reach=0)
    else:
        function, params = samples.layer(cell), samples.random_inputs(cell, (), 1, 2, 3)[0]

    def loss(params, x, lengths):
        resets = x[..., 0] > 1
        # Terms of both signs could cancel, and leave a sum that is mostly rounding.
        return jnp.exp(function(params, x, lengths=lengths, resets=resets)[0]).sum()

    inputs = params, normal((4, 5, 2)), np.array([5, 2, 0, 4])
    return loss, inputs, jax.jit(jax.value_and_grad(loss, (0, 1)))(*inputs)


@pytest.mark.parametrize("cell", ["lstm_peepholes", "gru_reset_before", "ntm"])
def test_several_devices(cell):
    loss, inputs, expected = sharded_case(cell)
    specs = jax.P(), jax.P("data"), jax.P("data")
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("data",), (axis_type,))
        placed = jax.device_put(inputs, tuple(NamedSharding(mesh, spec) for spec in specs))
        with jax.set_mesh(mesh):
            assert_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed), expected)

    summed = jax.shard_map(
        lambda *inputs: jax.lax.psum(loss(*inputs), "data"),
        mesh=mesh,
        in_specs=specs,
        out_specs=jax.P(),
    )
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.value_and_grad(summed, (0, 1)))(*placed), expected)


@pytest.mark.parametrize("cell", samples.CELLS)
def test_only_the_recurrence_is_inside_the_loops(cell):
    params, x, _, _ = samples.random_inputs(cell, (2,), 5, 7, 3)

    def loss(params, x):
        return samples.layer(cell, "xla")(params, x)[0].sum()

    def products(jaxpr, in_loop):
        for equation in jaxpr.eqns:
            if in_loop and equation.primitive.name == "dot_general":
                yield equation.outvars[0].aval.shape
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from products(inner, in_loop or equation.primitive.name == "scan")

    shapes = list(products(jax.make_jaxpr(jax.grad(loss, (0, 1)))(params, x).jaxpr, False))
    assert len(shapes) == (4 if cell == "gru_reset_before" else 2)
    assert {shape[0] for shape in shapes} == {2}
