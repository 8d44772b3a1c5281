"""Calls, loops, custom derivatives, effects and meshes mean what they meant."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import layerkit
from layerkit import accelerate
from tests.acceleration.compare import assert_same, count, lowered, with_gradients
from tests.support import assert_close, normal

X, KERNEL = normal((2, 2, 6), (2, 2, 3))


def conv(x, kernel):
    return lax.conv(x, kernel, (1,), "SAME")


def layer(x, kernel):
    return jnp.tanh(conv(x, kernel))


@jax.custom_jvp
def odd_tangent(x, kernel):
    return conv(x, kernel)


odd_tangent.defjvp(lambda p, t: (odd_tangent(*p), 3 * conv(t[0], p[1]) + conv(jnp.sin(p[0]), t[1])))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def odd_gradient(factor, x, kernel):
    return jnp.round(x), x.argmax()


odd_gradient.defvjp(
    lambda factor, x, kernel: (odd_gradient(factor, x, kernel), (x, kernel)),
    lambda factor, saved, d: (factor * conv(d[0] * saved[0], saved[1]), None),
)


def partly_frozen(x, kernel):
    return lax.stop_gradient(layer(x, kernel)) * layer(x, lax.stop_gradient(kernel))


CASES = {
    "scan": lambda x, k: lax.scan(lambda x, k: (layer(x, k),) * 2, x, jnp.stack([k, -k])),
    "cond": lambda x, k: lax.cond(x.sum() > 0, layer, lambda x, k: -conv(x, k), x, k),
    "jit": jax.jit(layer, compiler_options=None),
    "checkpoint": jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable),
    "custom_jvp": lambda x, k: odd_tangent(conv(x, k), k),
    "custom_vjp": lambda x, k: odd_gradient(2.0, conv(x, k), k),
    "stop_gradient": partly_frozen,
    "relu at zero": lambda x, k: jax.nn.relu(conv(x, k) - lax.stop_gradient(conv(x, k))),
    "vmap": lambda x, k: jax.vmap(layer, (None, 0))(x, jnp.stack([k, -k])),
    "twice": lambda x, k: accelerate(layer)(accelerate(layer)(x, k), k),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    function = CASES[name]
    assert_same(function, X, KERNEL)
    for step in (with_gradients(accelerate(function)), accelerate(with_gradients(function))):
        assert not count("convolution", lowered(step, X, KERNEL))


def test_a_while_loop():
    def function(x, kernel):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, layer(s[1], kernel)), (0, x))

    assert_close(accelerate(function)(X, KERNEL), function(X, KERNEL))
    assert not count("convolution", lowered(accelerate(function), X, KERNEL))


def normed(x, kernel):
    y = jax.nn.standardize(conv(jnp.tile(x, 3), kernel), (0, 2)) * kernel[:1, :, :1]
    return jnp.sin(lax.reduce_window(jax.nn.relu(y), -jnp.inf, lax.max, (1, 1, 2), (1, 1, 2))).sum()


@pytest.mark.parametrize(
    ("function", "transform"),
    [
        (normed, lambda f: jax.hessian(f, 1)),
        (normed, lambda f: jax.grad(lambda *a: (jax.grad(f)(*a) ** 2).sum(), 1)),
        (CASES["custom_jvp"], lambda f: jax.jacfwd(jax.jacrev(f, 1), 1)),
        (lambda *a: CASES["custom_vjp"](*a)[0], lambda f: jax.jacrev(jax.jacrev(f, 1), 1)),
        (conv, lambda f: lambda x, k: jax.linear_transpose(lambda x: f(x, k), x)(x)),
        (normed, lambda f: lambda x, k: jax.vmap(f, (0, None))(jnp.stack([x, -x]), k)),
    ],
)
def test_transformations_outside(function, transform):
    both = jax.jit(lambda *args: [transform(f)(*args) for f in (accelerate(function), function)])
    assert_close(*both(X, KERNEL), 2e-4)


@pytest.mark.parametrize("outside", [True, False])
def test_checkpoint_still_computes_again(outside):
    function = jax.checkpoint(layer)
    step = accelerate(with_gradients(function)) if outside else with_gradients(accelerate(function))
    assert count("optimization_barrier", lowered(step, X, KERNEL)) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad])
def test_effects_happen_once_and_in_order(wrap):
    seen = []

    @accelerate
    def function(x):
        for name in "ab":
            x = layer(x, KERNEL)
            jax.debug.callback(lambda y, name=name: seen.append((name, y)), x, ordered=True)
        return x.sum()

    wrap(function)(X)
    jax.effects_barrier()
    assert [name for name, _ in seen] == ["a", "b"]
    assert_close(seen[0][1], layer(X, KERNEL))


def test_a_mutable_array_is_written():
    total = jax.new_ref(jnp.zeros(X.shape))

    @accelerate
    def function(x):
        total[...] += conv(x, KERNEL)

    function(X)
    jax.jit(function)(X)
    assert_close(total[...], 2 * conv(X, KERNEL))


def test_layerkits_own_layers_keep_their_kernels():
    def function(x):
        y = layerkit.norm.group_norm(x, num_groups=2)
        return layerkit.recurrent.lstm(layerkit.recurrent.LSTMParams(*normal((6, 8), (2, 8))), y)

    x = np.tile(X, (1, 4, 1))
    text = lowered(with_gradients(accelerate(function)), x)
    assert all(kernel in text for kernel in ("moments", "recurrent_forward", "recurrent_backward"))


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map inside", "shard_map outside"])
def test_two_devices(how):
    mesh = jax.make_mesh((2,), ("n",), (getattr(AxisType, how, AxisType.Auto),))

    def network(x, kernel):
        y = jax.nn.standardize(conv(jnp.tile(x, 3), kernel) + kernel[:1, :, :1], 2)
        return lax.reduce_window(jax.nn.relu(y), -jnp.inf, lax.max, (1, 1, 2), (1, 1, 2))

    def split(function):
        return jax.shard_map(
            function, mesh=mesh, in_specs=(jax.P("n"), jax.P()), out_specs=jax.P("n")
        )

    function = accelerate(split(network) if how == "shard_map inside" else network)
    function = split(function) if how == "shard_map outside" else function

    def step(function, x):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(x, KERNEL)).sum()))(x)

    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("n"))
        result = step(function, x)
        assert not count("convolution", lowered(function, x, KERNEL))
    assert_close(result, step(network, X))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_the_function_as_it_was(platform):
    def operations(function):
        traced = jax.jit(jax.grad(function, 1)).trace(X, KERNEL)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        names = "convolution", "reduce_window", "select_and_scatter", "transpose", "custom_call"
        return [count(name, text) for name in names]

    assert operations(accelerate(normed)) == operations(normed)


def test_an_exported_function_serves_any_batch():
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 6"), X.dtype)
    exported = jax.export.export(jax.jit(accelerate(layer)))(symbolic, KERNEL)
    assert_close(exported.call(X, KERNEL), layer(X, KERNEL))
