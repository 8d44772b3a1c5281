import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from layerkit.conv3d import adaptive_avg_pool3d, resize3d
from layerkit.conv3d.resizing import taps
from layerkit.relevance import Composite, Epsilon, explain
from tests.support import F, assert_close, normal, output_and_gradients, torch

# Each of ours, and the options of PyTorch's `interpolate`, whose "area" is its adaptive pool.
METHODS = {
    "linear": (resize3d, {"mode": "trilinear"}),
    "corners": (
        functools.partial(resize3d, align_corners=True),
        {"mode": "trilinear", "align_corners": True},
    ),
    "nearest": (functools.partial(resize3d, method="nearest"), {"mode": "nearest"}),
    "exact": (functools.partial(resize3d, method="nearest-exact"), {"mode": "nearest-exact"}),
    "average": (adaptive_avg_pool3d, {"mode": "area"}),
}
X, SIZE = normal((2, 3, 4, 5, 2)), (5, 2, 3)
sizes = st.tuples(*[st.integers(1, 12)] * 3)


def in_pytorch(name, x, size, dy):
    x = torch.tensor(x, requires_grad=True)
    y = F.interpolate(x.movedim(-1, 1), size, **METHODS[name][1]).movedim(1, -1)
    return y.detach().numpy(), torch.autograd.grad(y, x, torch.tensor(dy))[0].numpy()


@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=4)
@given(size=sizes, output_size=sizes)
@example(size=(3, 4, 5), output_size=(6, 8, 10))
@example(size=(40, 2, 6), output_size=(3, 37, 2))
def test_values_and_gradients_are_pytorchs(name, size, output_size, implementation, monkeypatch):
    monkeypatch.setenv("LAYERKIT_IMPLEMENTATION", "xla" if implementation == "xla" else "")
    x, dy = normal((2, *size, 3), (2, *output_size, 3))
    ours = output_and_gradients(lambda x: METHODS[name][0](x, output_size), (x,), dy)
    assert_close(ours, in_pytorch(name, x, output_size, dy))


@pytest.mark.parametrize(("mode", "offset"), [("nearest", 0.0), ("nearest-exact", 0.5)])
def test_nearest_rounds_as_pytorch_for_every_pair_of_sizes(mode, offset):
    """On channels-last data: PyTorch's other layout breaks a few ties the other way."""
    for size in range(1, 100):
        x = torch.arange(float(size)).repeat_interleave(4).reshape(1, 1, 1, size, 4).movedim(-1, 1)
        for to in range(1, 100):
            expected = F.interpolate(x, (1, 1, to), mode=mode)[0, 0].ravel().tolist()
            assert taps.nearest(size, to, offset).indices.ravel().tolist() == expected


@pytest.mark.parametrize("name", ["linear", "nearest", "average"])
def test_explain_shares_by_contribution(name):
    function, (x, relevance) = METHODS[name][0], normal(X.shape, (2, *SIZE, 2))
    x = np.abs(x) + 0.5
    y, _ = in_pytorch(name, x, SIZE, relevance)
    expected = x * in_pytorch(name, x, SIZE, relevance / y)[1]
    result = explain(lambda x: function(x, SIZE), x, output_relevance=relevance)
    assert_close(result.relevance, expected, 1e-4)
    assert not any(layer.kind in ("dense", "conv") for layer in result.layers)


def test_explain_gives_the_first_rule_to_the_first_weighted_layer():
    weights = normal((2, 3))
    rules = Composite(conv=Epsilon(), dense=Epsilon(), first=Epsilon(1e9))
    result = explain(lambda x: (resize3d(x, SIZE) @ weights).sum((1, 2, 3)), X, rules=rules)
    assert np.abs(result.relevance).max() < 1e-6


@pytest.mark.parametrize("name", ["linear", "average"])
def test_finite_differences_to_second_order(name, float64):
    function = jax.jit(lambda x: jnp.sin(METHODS[name][0](x, (5, 2, 5))))
    check_grads(function, (X.astype(np.float64),), order=2, eps=1e-6)


@pytest.mark.parametrize("name", ["linear", "average"])
def test_transformations(name):
    def loss(x):
        return jnp.sin(METHODS[name][0](x, SIZE)).sum()

    gradient = jax.jit(jax.grad(loss))
    expected = gradient(X)
    assert_close(jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss))))(X), expected)
    assert_close(gradient(X[None]), expected[None])
    assert gradient(X[:0]).shape == X[:0].shape
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        split = jax.device_put(X, NamedSharding(mesh, P("data")))
        assert_close(gradient(split), expected)
        assert_close(jax.jit(jax.shard_map(gradient, out_specs=P("data")))(split), expected)
    anywhere = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 4, 5, 2"), X.dtype)
    exported = jax.export.export(gradient, platforms=("cpu", "cuda"))(anywhere)
    assert_close(exported.call(X), expected)
    assert "scatter" not in exported.mlir_module()


def test_types():
    labels = np.arange(2**30, 2**30 + 8, dtype=np.int32).reshape(2, 2, 2, 1)
    np.testing.assert_array_equal(resize3d(labels, 4, method="nearest")[::2, ::2, ::2], labels)
    assert resize3d(labels > 0, 3, method="nearest").dtype == bool
    large = np.full((5, 4, 1, 1), 60_000, np.float16)
    for function in resize3d, adaptive_avg_pool3d:
        assert jax.eval_shape(lambda x, f=function: f(x, 3), labels).dtype == np.float32
        with jax.numpy_dtype_promotion("strict"):
            y = function(large, (2, 2, 1))
        np.testing.assert_array_equal(y, large[:2, :2], strict=True)


def test_what_is_not_finite_stays_local():
    x = np.zeros((1, 1, 7, 1), np.float32)
    x[..., 0, :] = np.inf
    assert adaptive_avg_pool3d(x, (1, 1, 5)).ravel().tolist() == [np.inf, 0, 0, 0, 0]
    assert np.isfinite(resize3d(x, (1, 1, 14)).ravel()).tolist() == [False] * 3 + [True] * 11


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: resize3d(X[0, 0], 2), r"x must be \(\*batch, D, H, W, C\)"),
        (lambda: resize3d(X, X.shape), "size has 5 entries"),
        (lambda: resize3d(X, 0), "size must be at least 1"),
        (lambda: resize3d(X, 1.5), "size must be an integer"),
        (lambda: resize3d(X[:, :0], 2), "Only batch axes may be empty"),
        (lambda: resize3d(X, 2, method="trilinear"), "'trilinear' is 'linear'"),
        (lambda: resize3d(X, 2, method="nearest", align_corners=True), "has no meaning"),
        (lambda: jax.jit(adaptive_avg_pool3d)(X, 2), "output_size must be static"),
        (lambda: adaptive_avg_pool3d(X, (2, None)), "output_size has 2 entries"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
