"""Every op under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from tests.core.hlo import collectives, kernel_calls
from tests.core.ops import OPS, X, Y
from tests.support import assert_close, normal

pytestmark = pytest.mark.parametrize("name", OPS)


def arguments(name, *leading, seed=0, dtype=np.float32):
    shapes = [(*leading, *shape) for shape in OPS[name][1]]
    return tuple(jax.tree.leaves(normal(*shapes, seed=seed, dtype=dtype)))


def loss(name, implementation=None):
    return lambda args: jnp.sin(OPS[name][0](*args, implementation=implementation)).sum()


def test_finite_differences_to_second_order(name, float64):
    check_grads(jax.jit(OPS[name][0]), arguments(name, dtype=np.float64), order=2, eps=1e-6)


def test_native_derivatives_match_float64(name):
    """The float64 derivatives are those that finite differences confirm."""

    def derivatives(implementation, dtype):
        f = loss(name, implementation)

        def along(function):
            return lambda args: jax.jvp(function, (args,), (arguments(name, seed=1, dtype=dtype),))[
                1
            ]

        def norm_of_gradient(function):
            return lambda args: sum(jnp.sum(g**2) for g in jax.grad(function)(args))

        second = norm_of_gradient(f)
        orders = along(jax.grad(f)), jax.grad(along(f)), jax.grad(second), jax.grad(along(second))
        return jax.jit(lambda args: [order(args) for order in orders])(arguments(name, dtype=dtype))

    with jax.enable_x64(True):
        expected = derivatives("xla", np.float64)
    assert_close(derivatives("native", np.float32), expected, 1e-4)


def test_hessian(name):
    first, *rest = arguments(name)
    direction = normal(first.shape, seed=1)

    def f(first):
        return loss(name)((first, *rest))

    expected = jax.jit(jax.grad(lambda x: jnp.vdot(jax.grad(f)(x), direction)))(first)
    assert_close(jnp.tensordot(jax.jit(jax.hessian(f))(first), direction, first.ndim), expected)


def test_vmap_over_each_argument(name, either_implementation):
    f = jax.jit(jax.value_and_grad(loss(name, either_implementation)))
    shared, stacks = arguments(name), arguments(name, 3, seed=1)
    for index, stack in enumerate(stacks):

        def of_one(arg, function=f, index=index):
            return function((*shared[:index], arg, *shared[index + 1 :]))

        expected = jax.tree.map(lambda *each: np.stack(each), *map(of_one, stack))
        assert_close(jax.vmap(of_one, -1)(np.moveaxis(stack, 0, -1)), expected)


def test_grad_of_nested_vmap(name):
    """The outer axis maps the first argument, and the inner one all others."""
    f = loss(name)
    firsts, rests = arguments(name, 2)[0], arguments(name, 3, seed=1)[1:]

    def mapped(firsts, rests):
        inner = jax.vmap(lambda first, rest: f((first, *rest)), (None, 0), axis_size=3)
        return jax.vmap(inner, (0, None))(firsts, rests).sum()

    def looped(firsts, rests):
        return sum(f((first, *(r[j] for r in rests))) for first in firsts for j in range(3))

    actual, expected = (jax.jit(jax.grad(g, (0, 1)))(firsts, rests) for g in (mapped, looped))
    assert_close(actual, expected)


def test_derivatives_of_vmap_over_the_last_argument(name):
    """Batch norm's statistics do not depend on that one, and stay unmapped."""
    *rest, last = arguments(name)
    lasts, direction = normal((2, *last.shape), (2, *last.shape), seed=1)

    def derivatives(mapper):
        def total(rest, lasts):
            return mapper(lambda last: loss(name)((*rest, last)))(lasts).sum()

        args = rest, lasts
        return jax.jit(
            lambda: (jax.grad(total, (0, 1))(*args), jax.jvp(total, args, (rest, direction)))
        )()

    assert_close(
        derivatives(jax.vmap), derivatives(lambda f: functools.partial(jax.lax.map, f)), 1e-4
    )


def test_checkpoint_inside_scan(name):
    f, stacks = loss(name), arguments(name, 2)

    def total(stacks):
        return jax.lax.scan(jax.checkpoint(lambda s, args: (s + f(args), None)), 0.0, stacks)[0]

    assert_close(jax.jit(jax.grad(total))(stacks), jax.jit(jax.vmap(jax.grad(f)))(stacks))


def test_shard_map_with_shared_weights(name):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    firsts, rest = arguments(name, 2)[0], arguments(name)[1:]

    def of_shard(firsts, rest):
        return loss(name, "native")((firsts[0], *rest))[None]

    def sharded(firsts, rest):
        specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
        return jax.shard_map(of_shard, mesh=mesh, **specs)(firsts, rest).sum()

    def whole(firsts, rest):
        return sum(loss(name)((first, *rest)) for first in firsts)

    actual, expected = (jax.jit(jax.grad(g, (0, 1)))(firsts, rest) for g in (sharded, whole))
    assert_close(actual, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_batch_split_over_a_mesh(name, axis_type):
    f, (first, *rest) = jax.jit(jax.value_and_grad(loss(name))), arguments(name)
    expected = f((first, *rest))
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    with jax.set_mesh(mesh):
        split = [
            jax.device_put(arg, NamedSharding(mesh, P("data") if arg.shape in (X, Y) else P()))
            for arg in (first, *rest)
        ]
        program = f.lower(tuple(split)).compile()
        assert_close(program(tuple(split)), expected)
    hlo = program.as_text()
    assert collectives(hlo) == {"all-reduce"}
    assert kernel_calls(hlo) == kernel_calls(f.lower((first, *rest)).compile().as_text())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_without_cpu_calls_elsewhere(name, platform):
    traced = jax.jit(jax.value_and_grad(loss(name))).trace(arguments(name))
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_export_needs_no_kernels(name):
    f, args = jax.jit(jax.value_and_grad(loss(name))), arguments(name)
    exported = jax.export.export(f, platforms=("cpu", "cuda", "tpu"))(args)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(args), f(args))
