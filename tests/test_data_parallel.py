"""Training on several devices gives the weights and statistics that one device gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import layerkit
from layerkit.conv3d import sliding_window
from layerkit.relevance import explain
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


def volume_model():
    model = Network(None, nnx.Rngs(0)).volumes
    model.eval()
    return model


def explained(model, x, region):
    explanation = explain(model, x, output_relevance=lambda y: y * region)
    return explanation.relevance, explanation.output


def explained_by_class(model, x, region):
    """With a scan, a stock layer that names an axis, and weights behind a closure."""
    layer, kernel = layerkit.GRU(4, 3, rngs=nnx.Rngs(0)), region[0, 0, 0, :3]
    layout = jax.typeof(x).sharding
    layout = None if layout.mesh.empty else layout.update(spec=layout.spec[:1])

    def classify(x):
        return jnp.matmul(layer(model(x).mean((2, 3)))[0][:, -1], kernel, out_sharding=layout)

    return explain(classify, x, target=np.arange(4)).relevance


def in_patches(model, x, _):
    return sliding_window(model, x, 2, batch_size=2)


@pytest.mark.parametrize(
    "use", [explained, pytest.param(explained_by_class, marks=pytest.mark.slow), in_patches]
)
def test_a_model_on_explicit_axes_serves_inside_and_after_the_context(use):
    mesh, model, region = jax.make_mesh((2,), ("data",)), volume_model(), normal((4, 4, 4, 4, 4))
    expected = use(model, jnp.asarray(X), region)
    model, region = jax.device_put((model, region), jax.NamedSharding(mesh, jax.P()))
    assert_close(use(model, jnp.asarray(X), region), expected, 1e-4)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("data"))
        assert_close(use(model, x, region), expected, 1e-4)
        assert_close(jax.jit(use)(model, x, region), expected, 1e-4)
