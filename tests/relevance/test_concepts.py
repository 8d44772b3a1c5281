"""`start_at`, `stop_at` and `through`."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from layerkit.relevance import Epsilon, ZPlus, epsilon_plus, explain, scheduling
from tests.relevance.oracles import epsilon_rule, explained, gamma_rule, sum_rule
from tests.support import assert_close, normal

X, A, B, C = normal((2, 3), (3, 4), (4, 4), (4, 2))
# The values of `residual`, and the relevance at them, by the formulas.
H = np.maximum(X @ A, 0)
Z = H @ B
START = (H + Z) @ C * [0, 1]
AROUND, AT_Z = sum_rule(H, Z, epsilon_rule(H + Z, C, 0, START))


def residual(x):
    h = jax.nn.relu(x @ A)
    return (h + h @ B) @ C


def from_z(relevance):
    return gamma_rule(X, A, 0, gamma_rule(H, B, 0, relevance))


@pytest.mark.parametrize(
    ("channels", "mask"),
    [
        (-1, [0, 0, 0, 1]),
        ([2, 0, 2], [1, 0, 1, 0]),
        ([], [0, 0, 0, 0]),
        (slice(None), [1, 1, 1, 1]),
        (np.array([False, True, True, False]), [0, 1, 1, 0]),
        (np.eye(2, 4, dtype=bool), np.eye(2, 4)),
    ],
)
def test_through_passes_its_channels_and_drops_the_rest(channels, mask):
    result = explained(residual, X, target=1, through={"dense_1": channels})
    assert_close(result.relevance, from_z(AT_Z * mask), 1e-4)
    lines = {layer.name: layer for layer in result.layers}
    assert_close(lines["dense_1"].relevance, AT_Z * mask, 1e-4)
    assert_close(lines["past dense_1"].absorbed, AROUND.sum() + (AT_Z - AT_Z * mask).sum(), 1e-4)


def test_traced_channels_give_maps_that_add_up_and_none_if_out_of_range():
    def one(channel):
        return explain(residual, X, target=1, through={"dense_1": channel}).relevance

    maps = jax.jit(jax.vmap(one))(jnp.arange(5))
    assert_close(maps.sum(0), from_z(AT_Z), 1e-4)
    assert not maps[4].any()


def test_start_at_stands_in_for_the_output_before_the_activation():
    result = explained(residual, X, target=np.array([3, 0]), start_at="dense_0")
    start = X @ A * np.eye(4)[[3, 0]]
    assert_close((result.output, result.start), (X @ A, start))
    assert_close(result.relevance, gamma_rule(X, A, 0, start), 1e-4)
    assert [layer.name for layer in result.layers] == ["dense_0"]


def test_stop_at_gives_the_relevance_at_the_layer_and_accounts_for_what_goes_around():
    result = explained(residual, X, target=1, stop_at="dense_1")
    assert_close(result.relevance, AT_Z, 1e-4)
    assert [layer.name for layer in result.layers] == ["past dense_1", "sum_0", "dense_2"]
    assert "past dense_1  dropped  stop_at" in str(result)


def test_all_three_may_name_one_layer():
    options = {"start_at": "dense_1", "stop_at": "dense_1", "through": {"dense_1": 2}}
    assert_close(explained(residual, X, **options).relevance, Z * [0, 0, 1, 0])


def test_layers_keep_the_rules_that_they_have_in_the_whole_model():
    rules = epsilon_plus(first=ZPlus(), last=ZPlus(), by_name={"dense_2": Epsilon(0.1)})
    result = jax.eval_shape(lambda: explain(residual, X, rules=rules, start_at="dense_1"))
    assert [layer.rule for layer in result.layers] == ["ZPlus", "pass", "Epsilon"]


def test_what_lies_off_the_way_needs_no_rule():
    def model(x):
        h = jnp.cumprod(x, 1) @ A
        return (h @ B + jnp.cumprod(h, 1)) @ C

    def run(**options):
        return explain(model, X, target=1, rules=Epsilon(), **options).relevance

    h = np.cumprod(X, 1) @ A
    passing = run(through={"dense_1": slice(None)}, stop_at="dense_0")
    assert_close(passing, h * (B @ C[:, 1])[None], 1e-3)
    assert_close(run(start_at="dense_1", stop_at="dense_0"), h * B[None, :, 1], 1e-4)
    for options in [{"stop_at": "dense_0"}, {"start_at": "dense_0"}]:
        with pytest.raises(ValueError, match="'cumprod', which has no rule"):
            run(**options)


def test_each_call_of_a_shared_layer_has_a_number():
    layer = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    model, kernel = nnx.Sequential(layer, layer), np.asarray(layer.kernel[...])
    assert_close(explain(model, H, start_at="layers/0#0").output, H @ kernel)
    assert_close(explain(model, H, start_at="layers/0#1").output, H @ kernel @ kernel)
    with pytest.raises(ValueError, match=r"2 layers have that name.*'layers/0#1'"):
        explain(model, H, stop_at="layers/0")


def test_channels_are_followed_to_wherever_they_lie():
    keys = jax.random.split(jax.random.key(0))
    conv, dense = eqx.nn.Conv1d(2, 3, 1, key=keys[0]), eqx.nn.Linear(3, 4, key=keys[1])
    layers = [conv, eqx.nn.Lambda(jnp.tanh), eqx.nn.Lambda(lambda h: h.sum(1)), dense]
    model, x = jax.vmap(eqx.nn.Sequential(layers)), normal((5, 2, 6))
    for name, channels in [("layers/0", 3), ("activation_0", 3), ("layers/3", 4)]:
        options = {"stop_at": name, "through": {name: 1}}
        relevance = explained(model, x, **options).relevance
        axis = relevance.shape.index(channels)
        assert set(np.nonzero(relevance)[axis]) == {1}


def convolutions(jaxpr):
    """Each convolution and each transposed one in a jaxpr, with the entries of its result."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "layerkit_op":
            yield equation.params["op"].__name__, equation.outvars[0].aval.size
            continue
        assert equation.primitive.name != "conv_general_dilated"
        for each in jax.tree.leaves(list(equation.params.values())):
            yield from convolutions(each) if hasattr(each, "eqns") else ()


def test_a_vmap_over_32_channels_shares_one_forward_pass(monkeypatch):
    def network():
        pairs = itertools.pairwise([3, 5, 32, 7])
        convs = [nnx.Conv(*pair, 3, rngs=nnx.Rngs(0)) for pair in pairs]
        return nnx.Sequential(convs[0], nnx.relu, convs[1], nnx.relu, convs[2])

    def one(model, channel):
        return explain(model, x, through={"layers/2": channel}).relevance

    monkeypatch.setattr(scheduling, "_LEAST_SIZE", 0)
    model, x = nnx.eval_shape(network), normal((1, 11, 3))
    single = convolutions(jax.make_jaxpr(one)(model, 0))
    mapped = convolutions(jax.make_jaxpr(jax.vmap(one, (None, 0)))(model, jnp.arange(32)))
    # A convolution's pullback also traces its kernel's gradient, which nothing reads.
    pairs = (pair for pair in zip(single, mapped, strict=True) if pair[0][0] != "kernel_grad")
    repeats = {(op, size // 11, many // size) for (op, size), (_, many) in pairs}
    # The operation, its output channels, and how often it runs. The rules' denominators and the
    # way back to the layer are shared too.
    assert repeats == {
        *[("conv", 5, 1), ("conv", 32, 1), ("conv", 7, 1)],
        *[("transpose", 32, 1), ("transpose", 5, 32), ("transpose", 3, 32)],
    }


def test_a_concepts_relevance_has_a_gradient(float64):
    def total(x):
        options = {"through": {"dense_1": 2}, "stop_at": "dense_0", "rules": Epsilon(0)}
        return explain(residual, x, target=1, **options).relevance.sum()

    assert_close(jax.jit(jax.grad(total))(X.astype(float)), (H > 0) * B[:, 2] * C[2, 1] @ A.T)


def test_hidden_relevance_is_split_over_a_mesh_as_the_layer_is():
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, P("batch")))
    options = {"target": 2, "start_at": "dense_1", "stop_at": "dense_0"}
    with jax.set_mesh(mesh):
        run = jax.jit(lambda x, c: explain(residual, x, through={"activation_0": c}, **options))
        result = run(x, jnp.array([0, 3]))
    assert result.relevance.sharding.spec[0] == result.output.sharding.spec[0] == "batch"
    assert_close(result.relevance, H * B[:, 2] * [1, 0, 0, 1], 1e-4)


def side_by_side(x):
    return x @ A + jnp.tanh(x @ A)


def scanned(x):
    return jax.lax.map(lambda row: row @ A, x) @ C


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (residual, {"start_at": "dense1"}, ValueError, r"'dense1'.*nearest are \['dense_1'"),
        (residual, {"through": {"sum": 0}}, ValueError, r"nearest are \['sum_0'"),
        (residual, {"stop_at": 1}, TypeError, "stop_at takes a layer's name, got 1"),
        (residual, {"through": "dense_1"}, TypeError, "Pass a dict"),
        (residual, {"through": {"dense_1": [0, 4]}}, ValueError, "holds 4.*from 0 to 3"),
        (residual, {"through": {"dense_1": 0.5}}, TypeError, "integers or booleans"),
        (residual, {"through": {"dense_1": None}}, TypeError, r"through\['dense_1'\] must be"),
        (residual, {"through": {"dense_1": [[0], [1]]}}, ValueError, "pass a boolean mask"),
        (residual, {"through": {"dense_1": [True] * 3}}, ValueError, r"mask of shape \(4,\)"),
        (residual, {"start_at": "dense_1", "target": 4}, ValueError, "from 0 to 3"),
        (residual, {"start_at": "dense_0", "stop_at": "dense_1"}, ValueError, "does not feed"),
        (side_by_side, {"through": {"dense_0": 0, "dense_1": 0}}, ValueError, "side by side"),
        (scanned, {"stop_at": "dense_0"}, ValueError, "inside a scan"),
    ],
)
def test_bad_options(model, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: explain(model, X, **options))
