"""Where relevance starts: the logits behind an output, the class axis, and centring."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.nn import sigmoid, softmax, softplus

import layerkit
from layerkit.relevance import Epsilon, explain, perturbation_curve
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

X, W = np.array([[2.0, 1.0]], np.float32), np.array([[-1.0], [1.0]], np.float32)


def in_base(exponential, z):
    """The first entry of a softmax over `z` and zero."""
    logits = jnp.hstack([z, 0 * z])
    raised = exponential(logits - logits.max(1, keepdims=True))
    return (raised / raised.sum(1, keepdims=True))[:, :1]


@pytest.mark.parametrize(
    ("final", "factor"),
    [
        (lambda z, twin: (sigmoid(z) + sigmoid(twin)) / 2, 1),
        (lambda z, twin: jnp.stack([sigmoid(z), sigmoid(twin)]).mean(0), 1),
        (lambda z, twin: jnp.maximum(sigmoid(z), sigmoid(twin)), 1),
        (lambda z, twin: lax.map(sigmoid, jnp.stack([z, twin])).mean(0), 1),
        (lambda z, twin: lax.cond(twin[0, 0] < 0, sigmoid, jnp.exp, z), 1),
        (lambda z, twin: jnp.log(jnp.clip((sigmoid(z) + sigmoid(twin)) / 2, 1e-7, 1)), 1),
        (lambda z, twin: sigmoid(z) * sigmoid(twin), 2),
        (lambda z, twin: (softmax(jnp.hstack([twin, 0 * twin])) * sigmoid(z)).sum(1)[None], 1),
        (lambda z, twin: (softmax(jnp.hstack([z, 0 * z])) + softmax(twin * W.T))[:, :1] / 4, 0),
        (lambda z, twin: jnp.hstack([sigmoid(z), twin])[:, :1], 1),
        (lambda z, twin: (jnp.exp(twin) * sigmoid(z)).sum(1)[None] / jnp.exp(twin).sum(), 1),
        (lambda z, _: 1 - sigmoid(z), -1),
        (lambda z, _: 1 / (1 + jnp.exp(-z)), 1),
        (lambda z, _: 1 / (1 + jnp.exp(z)), -1),
        (lambda z, _: jax.nn.hard_sigmoid(z), 1),
        (lambda z, _: jax.nn.log_sigmoid(z), 1),
        (lambda z, _: softplus(z) + 1e-3, 1),
        (lambda z, _: jnp.log1p(jnp.exp(z.astype(jnp.float16))), 1),
        (lambda z, _: jnp.exp(z), 1),
        (lambda z, _: jnp.exp2(z), np.log(2)),
        (lambda z, _: 10**z, np.log(10)),
        (lambda z, _: 0.5**z, np.log(0.5)),
        (lambda z, _: np.float32([[3]]) ** z, np.log(3)),
        (lambda z, _: 1 / (1 + jnp.exp2(-z)), 1),
        (lambda z, _: in_base(jnp.exp2, z), np.log(2)),
        (lambda z, _: in_base(lambda z: 10**z, z), np.log(10)),
        (lambda z, _: jnp.exp2(z - jnp.log2(jnp.exp2(z).sum(1, keepdims=True))), np.log(2)),
        (lambda z, _: jnp.sqrt(in_base(jnp.exp, z)), 0.5),
        (lambda z, _: in_base(jnp.exp, z) ** 2, 2),
        (lambda z, _: jnp.exp(z) ** 1.5, 1.5),
        (lambda z, _: sigmoid(z) ** np.float32([[3]]), 3),
        (lambda z, _: (1 - sigmoid(z)) ** 3, -3),
        (lambda z, twin: jnp.sqrt(sigmoid(z) * sigmoid(twin)), 1),
    ],
)
def test_a_probability_or_a_rate_has_the_logits_signs(final, factor):
    result = explain(lambda x: final(x @ W, x @ W), X)
    assert_close(result.output, final(X @ W, X @ W))
    np.testing.assert_allclose(result.relevance, factor * np.array([[-2, 1]]), atol=1e-4)


@pytest.mark.parametrize(
    "final",
    [
        jax.nn.silu,
        lambda z: (jnp.exp(z * W.T) * W.T).sum(1, keepdims=True) / jnp.exp(z * W.T).sum(),
        lambda z: ((p := sigmoid(z * W.T)) / p.sum(1, keepdims=True) * W.T).sum(1, keepdims=True),
        lambda z: (sigmoid(z) - 0.4) ** 2,
        lambda z: z + sigmoid(z[::-1]),
        lambda z: jnp.where(z > 0, z, jnp.exp(z) - 1),
        lambda z: jax.nn.relu(z + 5),
        lambda z: sigmoid(z) @ np.ones((1, 1), np.float32),
        lambda z: (softmax(z * W.T) * np.float32([[1, 2]])).sum(1, keepdims=True),
    ],
)
def test_any_other_output_is_its_own_start(final):
    result = explain(lambda x: final(x @ W), X)
    assert_close(result.start, result.output)


def equinox_segmenter():
    conv = eqx.nn.Conv3d(1, 3, 1, key=jax.random.key(0))
    return jax.vmap(lambda x: conv(jnp.moveaxis(x, -1, 0)))


def behind(tail):
    model = equinox_segmenter()
    return lambda: lambda x: tail(model(x))


def moved_first():
    conv = layerkit.Conv3D(1, 3, 1, rngs=nnx.Rngs(0))
    return lambda x: jnp.moveaxis(conv(x), -1, 1)


def mapped():
    model = equinox_segmenter()
    return lambda x: lax.map(model, x[:, None])


SCANS = normal((2, 2, 4, 4, 1))


@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (equinox_segmenter, 1),
        (moved_first, 1),
        (behind(lambda y: softmax(y, 1)), 1),
        (behind(lambda y: jax.image.resize(y, (2, 3, 4, 8, 8), "linear")), 1),
        (behind(lambda y: jax.image.resize(y, (2, 3, 4, 8, 8), "nearest")), 1),
        (behind(lambda y: y.mean(2).reshape(2, 3, 16)), 1),
        (behind(lambda y: y.sum(0)[None, None]), 2),
        (behind(lambda y: y.reshape(2, -1)), 1),
        (behind(lambda y: y.sum(1)), 3),
        (behind(lambda y: y @ np.ones((4, 5), np.float32)), 4),
        (mapped, 2),
    ],
)
def test_the_target_indexes_a_convolutions_channels(make, axis):
    result = explained(make(), SCANS, target=1)
    planes = np.moveaxis(result.start, axis, 0)
    assert planes[1].all()
    assert not np.delete(planes, 1, 0).any()


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("shape", [(-1,), (2, 16)])
def test_one_channel_is_not_taken_for_a_batch_of_one(batch, shape):
    model = jax.vmap(eqx.nn.Conv3d(1, 1, 1, key=jax.random.key(0)))
    x = np.moveaxis(SCANS[:batch], -1, 1)
    result = explained(lambda x: model(x).reshape(batch, *shape), x, target=3)
    assert_close(result.start, result.output * (np.arange(result.output.shape[-1]) == 3))


def test_the_class_axis_may_be_given():
    model = equinox_segmenter()
    result = explained(model, SCANS, target=np.array([3, 0]), class_axis=-1)
    assert_close(result.start, result.output * np.eye(4)[[3, 0], None, None, None])
    largest = layerkit.LRP(model)(SCANS, class_axis=3)
    assert_close(largest.start.sum(3), largest.output.max(3))
    curve = perturbation_curve(model, SCANS, SCANS, target=1, steps=1)
    assert_close(curve[:, 0], model(SCANS)[:, 1].sum((1, 2, 3)))


def test_centring_removes_the_offset_that_logits_share():
    x, kernel = normal((2, 3), (3, 5))
    banned = np.float32([[0, 0, 0, 0, -np.inf]])

    def run(x, offset, centered):
        def model(x):
            return jnp.where(banned < 0, banned, x @ (kernel + offset))

        return explain(model, x, target=1, centered=centered, rules=Epsilon(0)).relevance

    expected = x * (kernel[:, 1] - kernel[:, :4].mean(1))
    assert_close(run(x, 30.0, True), expected, 1e-4)
    assert_close(jax.jit(run)(x, 30.0, True), expected, 1e-4)
    assert_close(jax.jit(run)(x, 0.0, False), x * kernel[:, 1], 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"class_axis": 2}, ValueError, r"class_axis is 2.*shape \(1, 1\)"),
        ({"class_axis": 0.5}, TypeError, "class_axis must be an integer"),
        ({"centered": True}, ValueError, "with one class"),
        ({"centered": "yes"}, TypeError, "True or False"),
        ({"centered": True, "output_relevance": 1.0}, ValueError, "both centered=True"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        explain(lambda x: x @ W, X, **options)
