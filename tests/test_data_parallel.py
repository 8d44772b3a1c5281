"""Training on several devices gives the weights and statistics that one device gives."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import layerkit
from tests.support import assert_close, normal

X, Y = 1 + normal((4, 4, 4, 4, 2), seed=1), normal((4, 4, 3))


class Network(nnx.Module):
    def __init__(self, axis_name, rngs):
        self.volumes = nnx.Sequential(
            layerkit.Conv3D(2, 4, 3, use_bias=False, rngs=rngs),
            layerkit.BatchNorm(4, axis_name=axis_name, unbiased_running_var=True, rngs=rngs),
            layerkit.MaxPool3D(2),
            layerkit.ConvTranspose3D(4, 4, 2, strides=2, rngs=rngs),
            layerkit.GroupNorm(4, 2, rngs=rngs),
        )
        self.slices = layerkit.GRU(4, 3, learn_initial_state=True, rngs=rngs)

    def __call__(self, x):
        return self.slices(self.volumes(x).mean((2, 3)))[0]


def trained(mesh=None, manual=False):
    model = Network("data" if manual else None, nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)))

    def step(state, x, y):
        def loss(model):
            error = jnp.mean((model(x) - y) ** 2)
            return jax.lax.pmean(error, "data") if manual else error

        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(loss)(model))
        return nnx.state((model, optimizer))

    batch, whole, split = (X, Y), jax.P(), jax.P("data")
    if manual:
        step = jax.shard_map(step, mesh=mesh, in_specs=(whole, split, split), out_specs=whole)
    if mesh:
        state = jax.device_put(state, jax.NamedSharding(mesh, whole))
        batch = jax.device_put(batch, jax.NamedSharding(mesh, split))
    with jax.set_mesh(mesh):
        step = jax.jit(step)
        return step(step(state, *batch), *batch)


@pytest.fixture(scope="module")
def on_one_device():
    return trained()


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_equals_one_device(how, on_one_device):
    mesh = jax.make_mesh((2,), ("data",), (getattr(AxisType, how, AxisType.Auto),))
    assert_close(trained(mesh, manual=how == "shard_map"), on_one_device, 1e-4)
