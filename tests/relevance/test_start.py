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
from layerkit.conv3d import sliding_window
from layerkit.relevance import Epsilon, explain, perturbation_curve, rank_rules
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

X, W = np.array([[2.0, 1.0]], np.float32), np.array([[-1.0], [1.0]], np.float32)
ZERO = np.zeros((1, 1), np.float32)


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
        (lambda z, _: sliding_window(sigmoid, z[..., None], (1,))[..., 0], 1),
        (lambda z, _: sliding_window(jnp.copy, sigmoid(z)[..., None], (1,))[..., 0], 1),
        (lambda z, _: lax.fori_loop(0, 2, lambda _, total: total + sigmoid(z), ZERO) / 2, 1),
        (lambda z, _: lax.fori_loop(0, 2, lambda _, total: total * sigmoid(z), ZERO + 1), 2),
        (lambda z, _: lax.fori_loop(0, 2, lambda _, top: jnp.maximum(top, sigmoid(z)), ZERO), 1),
        (lambda z, _: lax.fori_loop(0, 2, lambda _, p: p / 2, sigmoid(z)), 0.25),
        (lambda z, twin: lax.cond(twin[0, 0] < 0, lambda p: 2 * p, lambda p: p, sigmoid(z)), 2),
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
        lambda z: lax.fori_loop(0, 2, lambda _, total: total + z * sigmoid(z), ZERO),
        lambda z: jnp.maximum(lax.fori_loop(0, 1, lambda i, y: y.at[i].set(z[0]), ZERO), 0.5),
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
    result = explained(make(), SCANS, target=1, centered=False)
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


@pytest.mark.parametrize("convention", ["layerkit", "monai"])
@pytest.mark.parametrize("squash", [sigmoid, softmax])
def test_sliding_windows_of_probabilities_are_explained_by_their_logits(squash, convention):
    x, kernel = normal((2, 7, 3), (3, 2))

    def windows(model):
        return lambda x: sliding_window(model, x, (4,), batch_size=3, convention=convention)

    result = explained(windows(lambda patches: squash(patches @ kernel)), x, target=1)
    assert_close(result.output, squash(x @ kernel))
    weights = kernel[:, 1] - kernel.mean(1) * (squash is softmax)
    assert_close(result.relevance, x * weights[None, None], 1e-3)


TABLE, HEAD = normal((70, 4), (4, 4096))
IDS, WORDS = np.array([[1, 3, 2], [0, 4, 4]]), normal((2, 3, 4))


def attend(h):
    return softmax(h @ h.mT) @ h


COMPETING = {
    "softmax": (lambda x: softmax(x @ HEAD[:, :3]), WORDS),
    "log-softmax": (lambda x: jax.nn.log_softmax(x @ HEAD[:, :3]), WORDS),
    "ensemble": (lambda x: softmax(x @ HEAD[:, :3]).mean(1), WORDS),
    "tied": (lambda ids: attend(jnp.asarray(TABLE)[ids]) @ TABLE.T, IDS),
    "few words": (lambda ids: jnp.asarray(TABLE[:5])[ids][:, -1] @ HEAD[:, :5], IDS),
    "one-hot": (lambda ids: jax.nn.one_hot(ids, 5) @ TABLE[:5] @ HEAD[:, :5], IDS),
    "padded": (lambda ids: (jnp.asarray(TABLE)[ids] @ HEAD[:, :80])[..., :70], IDS),
    "capped": (lambda ids: 9 * jnp.tanh(jnp.asarray(TABLE)[ids] @ TABLE.T / 9), IDS),
    "translation": (lambda ids: jnp.asarray(TABLE)[ids] @ HEAD, IDS),
    "embeddings": (lambda x: (attend(x) @ TABLE.T)[:, -1], WORDS),
    "speech": (lambda x: attend(x[..., :2] @ TABLE[:2]) @ HEAD, WORDS),
}
INDEPENDENT = {
    "regression": (lambda x: x @ HEAD[:, :9], WORDS),
    "labels": (lambda x: sigmoid(x @ HEAD), WORDS),
    "labels of a text": (lambda ids: attend(jnp.asarray(TABLE)[ids])[:, 0] @ HEAD[:, :3], IDS),
    "softmax over positions": (lambda x: softmax(x @ HEAD[:, :3], 1), WORDS),
    "some classes": (lambda x: softmax(x @ HEAD[:, :3])[..., :2], WORDS),
    "attention": (attend, WORDS),
    "gate": (lambda x: softmax(x) * x, WORDS),
    "decoder": (lambda x: x @ HEAD, WORDS[:, 0]),
}


@pytest.mark.parametrize("name", [*COMPETING, *INDEPENDENT])
def test_outputs_are_centred_where_they_are_known_to_compete(name):
    model, x = (COMPETING | INDEPENDENT)[name]

    @jax.jit
    def starts(x):
        return [explain(model, x, target=1, centered=each).start for each in (None, True, False)]

    default, centred, raw = starts(x)
    assert not np.delete(raw, 1, -1).any()
    assert np.delete(centred, 1, -1).any()
    np.testing.assert_array_equal(default, centred if name in COMPETING else raw)


def test_the_metrics_centre_as_explain_does():
    model, x = COMPETING["embeddings"]
    logits = np.asarray(model(x))
    curve = perturbation_curve(model, x, x, target=1, steps=1)
    assert_close(curve[:, 0], logits[:, 1] - logits.mean(1))
    options = {"candidates": {"ours": None}, "references": False}
    default, centred = (rank_rules(model, x, centered=each, **options) for each in (None, True))
    np.testing.assert_array_equal(default.scores["ours"], centred.scores["ours"])


def test_the_evidence_for_a_negative_logit_is_red_through_convolutions():
    def model(x):
        hidden = jax.nn.relu(lax.conv(x, np.ones((1, 1, 1), np.float32), (1,), "SAME"))
        logits = lax.conv(hidden, np.float32([1, -1]).reshape(2, 1, 1), (1,), "SAME")
        return (logits - 9).mean(2)

    result = explained(model, np.float32([[[0, 4, 0, 0]]]), target=None)
    assert result.output.tolist() == [[-8, -10]]
    assert_close(result.relevance, np.float32([[[0, 1, 0, 0]]]), 1e-4)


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
