"""Which norms can hand relevance to their deviation, and the test that says whether they do.

Under `Epsilon`, a network of ReLUs is explained by gradient × input. So JAX's gradient is the
reference: as it is where the deviation counts, and with the deviation stopped where it does not.
"""

import dataclasses
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.nn import standardize
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import layerkit
from layerkit.conv3d import sliding_window
from layerkit.interop import from_torch
from layerkit.relevance import Composite, Epsilon, Gamma, explain
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

X, KERNEL, SCALE, SHIFT, DENSE = normal((2, 4, 4, 6, 4), (3, 1, 1, 4, 4), (4,), (4,), (4, 4))
SPACE = (1, 2, 3)
MEASURED = Composite(conv=Epsilon(0), dense=Epsilon(0), stabilizer=0)
RULES = dataclasses.replace(MEASURED, deviation="gradient")


def conv(x, kernel=KERNEL):
    return layerkit.conv3d.conv3d(x, kernel, padding="SAME")


def by_hand(x, axes=SPACE, held=False):
    deviation = x.std(axes, keepdims=True) + 1e-3
    deviation = jax.lax.stop_gradient(deviation) if held else deviation
    scale, shift = (np.expand_dims(each, (0, *SPACE)) for each in (SCALE, SHIFT))
    return (x - x.mean(axes, keepdims=True)) / deviation * scale + shift


def with_weights(norm):
    norm.scale[...], norm.bias[...] = SCALE, SHIFT
    return norm


def in_equinox():
    norm = jax.vmap(eqx.nn.GroupNorm(4, 4))
    return lambda x: jnp.moveaxis(norm(jnp.moveaxis(x, -1, 1)), 1, -1)


def in_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    norm = pytest.importorskip("keras").layers.GroupNormalization(groups=-1)
    norm.build(X.shape)
    norm.set_weights([SCALE, SHIFT])
    return norm


def gradient_times_input(model):
    return X * jax.jit(jax.grad(lambda x: model(x).sum()))(X)


def assert_explained_as(model, reference):
    assert_close(explained(model, X, rules=RULES).relevance, gradient_times_input(reference), 1e-3)


NORMS = {
    "layerkit": lambda: with_weights(layerkit.InstanceNorm(4, rngs=nnx.Rngs(0))),
    "flax": lambda: with_weights(nnx.InstanceNorm(4, rngs=nnx.Rngs(0))),
    "a_group_each": lambda: with_weights(nnx.GroupNorm(4, 4, rngs=nnx.Rngs(0))),
    "groups": lambda: with_weights(layerkit.GroupNorm(4, 2, rngs=nnx.Rngs(0))),
    "flax_groups": lambda: with_weights(nnx.GroupNorm(4, 2, rngs=nnx.Rngs(0))),
    "flattened": lambda: lambda x: jax.nn.standardize(x.reshape(2, -1)).reshape(x.shape),
    "equinox": in_equinox,
    "keras": in_keras,
    "by_hand": lambda: by_hand,
}


@pytest.mark.parametrize("kind", NORMS)
def test_the_deviation_counts_however_the_norm_is_written(kind):
    norm = NORMS[kind]()

    def model(x):
        return nnx.relu(norm(conv(nnx.leaky_relu(norm(conv(x)))))).mean(SPACE) @ DENSE

    assert_explained_as(model, model)


@pytest.mark.parametrize("pool", [torch.nn.AdaptiveAvgPool3d(1), torch.nn.AvgPool3d((2, 2, 3))])
def test_the_deviation_counts_in_a_model_from_pytorch(pool):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.tensor(np.moveaxis(X, -1, 1), requires_grad=True)
    first = nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm3d(4), nn.PReLU(4)
    second = nn.MaxPool3d(2), nn.Conv3d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU()
    source = nn.Sequential(*first, *second, pool, nn.Flatten(), nn.Linear(4, 2)).eval()
    source(x).sum().backward()
    result = explained(from_torch(source, x.detach()), x.detach().numpy(), rules=RULES)
    assert_close(result.relevance, (x * x.grad).detach().numpy(), 1e-3)


@pytest.mark.parametrize("axes", [(4,), SPACE, (1, 2, 3, 4), (1, 4)])
@pytest.mark.parametrize("deviation", ["constant", "gradient"])
def test_only_a_deviation_over_positions_can_count(axes, deviation):
    def model(x, held=False):
        return conv(nnx.relu(by_hand(conv(x), axes, held)))

    result = explained(model, X, rules=dataclasses.replace(RULES, deviation=deviation))
    held = deviation == "constant" or axes == (4,)
    assert_close(result.relevance, gradient_times_input(lambda x: model(x, held)), 1e-3)
    assert result.through_deviation is None


def test_gamma_is_weaker_where_the_deviation_counts():
    def run(model, **options):
        rules = Composite(conv=Gamma(1.0), dense=Epsilon(0), stabilizer=0, **options)
        return explained(model, X, rules=rules)

    result = run(lambda x: conv(by_hand(x)), deviation="gradient")
    expected = Gamma(0.2)(conv, by_hand(X), KERNEL, None, result.start)
    assert_close(result.layers[-2].relevance, expected, 1e-3)
    expected = Gamma(1.0)(conv, X, KERNEL, None, conv(X))
    assert_close(run(conv, deviation="gradient").relevance, expected, 1e-3)


def channels_first(x):
    return jax.lax.conv(x.reshape(2, 4, -1), KERNEL[:, 0, 0].T, (1,), "SAME")


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        (lambda x: standardize(x @ DENSE), "signal"),
        (lambda x: standardize(x) @ DENSE, "signal"),
        (lambda x: standardize(channels_first(x), 1), "signal"),
        (lambda x: standardize((x @ DENSE).reshape(2, -1, 2, 2).swapaxes(1, 2)), "signal"),
        (lambda x: jax.lax.map(lambda h: standardize(h.T), channels_first(x)), "signal"),
        (lambda x: standardize(channels_first(x)), "measured"),
        (lambda x: standardize(x, SPACE) @ DENSE, "measured"),
        (lambda x: jax.lax.map(standardize, channels_first(x)), "measured"),
    ],
)
def test_the_channels_of_one_position_keep_their_constant_wherever_they_lie(model, rule):
    layers = jax.eval_shape(lambda x: explain(model, x), X).layers
    assert [layer.rule for layer in layers if layer.kind == "norm"] == [rule]


# Two signals with one spike each. The spike raises the first output. It raises the second too, but
# only by shrinking the other entries, and with the deviation held it seems to lower that.
SPIKES = np.float32([[(-1) ** step + 9 * (step == at) for step in range(20)] for at in (4, 12)])
SPIKES, TARGETS = SPIKES[..., None], np.array([0, 1])


def detector(x):
    h = x / jnp.sqrt(jnp.square(x).mean(-2, keepdims=True))
    return jnp.concatenate([nnx.relu(h - 2), -jnp.abs(h)], -1).sum(-2)


def spike_map(x, target, **options):
    return explain(detector, x, target=target, rules=MEASURED, **options).relevance


@pytest.mark.parametrize("account", ["arrays", "sums"])
def test_each_sample_gets_the_treatment_that_finds_its_evidence(account):
    result = explained(detector, SPIKES, target=TARGETS, rules=MEASURED, account=account)
    assert result.relevance[..., 0].argmax(1).tolist() == [4, 12]
    assert result.through_deviation.tolist() == [False, True]
    assert "as measured: gradient for sample 1; constant for sample 0." in str(result)
    fixed = [
        explained(
            detector, SPIKES[i : i + 1], target=i, rules=dataclasses.replace(RULES, deviation=name)
        )
        for i, name in enumerate(["constant", "gradient"])
    ]
    assert_close(result.relevance, np.concatenate([each.relevance for each in fixed]))
    for line, *parts in zip(result.layers[-3:], *(each.layers[-3:] for each in fixed), strict=True):
        assert np.isclose(line.passed, sum(part.passed for part in parts))


@pytest.mark.parametrize(
    "run",
    [
        spike_map,
        jax.jit(lambda x, t: jnp.concatenate([spike_map(x[i, None], t[i]) for i in (0, 1)])),
        jax.jit(jax.vmap(lambda x, t: spike_map(x[None], t)[0])),
        jax.jit(lambda x, t: spike_map(jnp.stack([x, x[::-1]]), jnp.stack([t, t[::-1]]))[1, ::-1]),
    ],
    ids=["eager", "alone", "vmap", "two batch axes"],
)
def test_a_samples_map_does_not_depend_on_its_batch(run):
    assert_close(run(SPIKES, TARGETS), jax.jit(spike_map)(SPIKES, TARGETS))


def test_each_of_several_inputs_is_tested():
    def model(x):
        return detector(jnp.concatenate(x[:2], 1) + x[2])

    result = explained(model, (SPIKES[:, :8], SPIKES[:, 8:], 0.0), target=TARGETS, rules=MEASURED)
    assert_close(np.hstack(result.relevance[:2]), jax.jit(spike_map)(SPIKES, TARGETS))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_each_device_measures_its_own_samples(kind):
    is_manual = kind is AxisType.Manual
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if is_manual else kind,))
    arrays = jax.device_put((SPIKES, TARGETS), NamedSharding(mesh, P("data")))
    manual = jax.shard_map(spike_map, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    result = jax.jit(manual if is_manual else spike_map)(*arrays)
    assert_close(result, jax.jit(spike_map)(SPIKES, TARGETS))


def test_a_volume_without_a_batch_axis_is_one_sample():
    def model(x):
        return sliding_window(lambda patches: by_hand(conv(patches)), x, 4)

    for x, batch in ((X, (2,)), (X[0], ())):
        assert jax.eval_shape(lambda x: explain(model, x), x).through_deviation.shape == batch


def test_the_maps_of_all_channels_add_up_to_the_measured_one():
    def model(x):
        return detector(x @ np.ones((1, 2), np.float32))

    def run(x, **options):
        return explain(model, x, target=2 * TARGETS, rules=MEASURED, **options).relevance

    @jax.jit
    def maps(x):
        parts = jax.vmap(lambda channel: run(x, through={"dense_0": channel}))(jnp.arange(2))
        return parts.sum(0), run(x, stop_at="dense_0").sum(-1, keepdims=True)

    assert_close(maps(SPIKES), [jax.jit(spike_map)(SPIKES, TARGETS)] * 2, 1e-4)


def test_a_measured_map_has_the_gradient_of_finite_differences(float64):
    run = jax.jit(lambda x: spike_map(x, TARGETS))
    check_grads(run, (np.float64(SPIKES),), order=1, modes=["rev"])


def test_a_constant_channel_gives_no_nan():
    x = X * np.float32([0, 1, 1, 1])
    result = explained(lambda x: nnx.relu(by_hand(x)).mean(SPACE), x, rules=RULES)
    assert not result.relevance[..., 0].any()
    expected = gradient_times_input(lambda x: nnx.relu(by_hand(x)).mean(SPACE))
    assert_close(result.relevance[..., 1:], expected[..., 1:], 1e-3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_max_pool_in_a_half_type_is_a_layer_like_any_other(dtype):
    def model(x):
        return layerkit.MaxPool3D(2)(by_hand(x.astype(jnp.float32)).astype(dtype)).mean(SPACE)

    result = explained(model, X.astype(dtype), rules=RULES)
    assert {"gradient", "winner"} <= {layer.rule for layer in result.layers}
    rounded = X.astype(dtype).astype(np.float32)
    assert_close(result.relevance, rounded * jax.grad(lambda x: model(x).sum())(rounded), 0.02)
