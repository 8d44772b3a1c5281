"""How much memory XLA plans for an explanation, and the means by which that is kept down."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import layerkit
from layerkit.conv3d import resize3d
from layerkit.relevance import Gamma, explain, scheduling
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

X, W = normal((2, 3, 4), (4, 4))


def planned_bytes(function, *args):
    memory = jax.jit(function).lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


@pytest.mark.optimized
def test_each_layer_holds_one_array_and_not_its_denominators_too():
    def stack():
        convs = (layerkit.Conv3D(8, 8, 3, rngs=nnx.Rngs(0)) for _ in range(8))
        return nnx.Sequential(*(each for conv in convs for each in (conv, nnx.relu)))

    def run(model, x):
        return explain(model, x, target=0, rules=Gamma(), account="sums")

    x = jax.ShapeDtypeStruct((1, 64, 64, 64, 8), np.float32)
    # Eight outputs, and eight more for the results and the work on one layer.
    assert planned_bytes(run, nnx.eval_shape(stack), x) <= 16 * 4 * x.size


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["layerkit's layers", "Flax, accelerated", "from_torch"])
def test_a_segresnet_needs_at_most_twice_its_gradients_memory(kind):
    pytest.importorskip("monai")
    from benchmarks import explain_memory

    gradient, relevance, *_ = explain_memory.JOBS.values()
    model, shape = explain_memory.network(kind, 128, 16)
    x = jax.ShapeDtypeStruct(shape, np.float32)
    assert planned_bytes(relevance, model, x) <= 2 * planned_bytes(gradient, model, x)


def on_each_shard(function):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"))


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.vmap, on_each_shard, lambda f: jax.grad(lambda x: (f(x)[1] ** 2).sum())],
)
def test_waiting_for_the_relevance_changes_no_value(transform, monkeypatch):
    def model(x):
        return jnp.tanh(resize3d((x @ W)[..., None, None, :, :], (1, 1, 6))) @ W

    def run():
        relevance = transform(lambda x: explain(model, x, rules=Gamma(), target=0).relevance)
        return jax.jit(relevance)(x)

    # The entry that the rules wait for is NaN, which must not spread to the other sample.
    x = X.copy()
    x[0, 0, 0] = np.nan
    expected = run()
    monkeypatch.setattr(scheduling, "_LEAST_SIZE", 0)
    assert np.isfinite(expected[1]).all()
    assert_close(run(), expected)


def test_an_account_of_sums_says_what_the_arrays_do():
    def model(x):
        h = jax.lax.map(lambda rows: jnp.tanh(rows @ W + 1), x)
        h = jax.lax.cond(h.sum() > 0, lambda h: h @ W, lambda h: h @ W.T + 1, h)
        return (h @ W + h) @ W

    full, brief = (explained(model, X, account=account) for account in ("arrays", "sums"))
    assert_close(brief.relevance, full.relevance)
    for line, whole in zip(brief.layers, full.layers, strict=True):
        sums = np.array([whole.relevance.clip(0).sum(), whole.relevance.clip(None, 0).sum()])
        assert line.name == whole.name
        assert_close(line.relevance, sums)
        assert np.isclose(line.absorbed, whole.absorbed, atol=1e-3)
    with pytest.raises(ValueError, match="unknown account False"):
        explain(model, X, account=False)
