"""A constant scale and shift that no layer before it takes in: batch norm after a ReLU or a sum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import layerkit
from layerkit.relevance import Epsilon, Flat, Gamma, WSquare, ZBox, ZPlus, epsilon_plus
from tests.relevance import oracles
from tests.relevance.oracles import explained, kinds
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

X, W1, W2, SCALE, SHIFT = normal((3, 4), (4, 4), (4, 2), (1, 4), (1, 4), dtype=float)
HIDDEN = np.maximum(X @ W1, 0)


def batch_norm(kind, shift):
    norm = kind(len(shift), use_running_average=True, epsilon=0, rngs=nnx.Rngs(0))
    norm.bias[...] = jnp.array(shift, jnp.float32)
    return norm


@pytest.mark.parametrize("kind", [nnx.BatchNorm, layerkit.BatchNorm])
@pytest.mark.parametrize(
    "total", [lambda x: x.sum(1, keepdims=True), lambda x: x @ np.ones((2, 1))]
)
def test_a_shift_after_a_relu_absorbs_its_share(kind, total):
    model, x = nnx.Sequential(total, nnx.relu, batch_norm(kind, [1])), np.array([[1, -0.999]])
    assert_close(explained(model, x).relevance, x, 2e-3)


@pytest.mark.parametrize("kind", [nnx.BatchNorm, layerkit.BatchNorm])
@pytest.mark.parametrize("library", [np, jnp])
def test_a_shift_before_a_convolution_folds_into_it(kind, library):
    conv = layerkit.Conv3D(2, 1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model = nnx.Sequential(lambda x: x @ library.eye(2), nnx.relu, batch_norm(kind, [-3, 5]), conv)
    result = explained(model, np.array([2.0, 0.0]).reshape(1, 1, 1, 1, 2), rules=epsilon_plus())
    assert kinds(result) == ["dense", "activation", "conv"]
    assert_close(result.relevance.ravel(), np.array([2, 0]), 1e-5)


def triangles(library):
    """Two bands of unit sum, as in a mel filter bank. The second is the wider."""
    bins, bands = library.arange(8.0)[:, None], library.arange(1.0, 3.0)[None]
    weights = library.maximum(1 - abs(bins - bands / 2) / bands, 0)
    return weights / weights.sum(0, keepdims=True)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, library: x @ library.cos(library.outer(library.arange(8.0), library.arange(3.0))),
        lambda x, library: x @ library.tri(8),
        lambda x, library: x @ triangles(library),
        lambda x, library: lax.conv(x[:, None], library.arange(3.0)[None, None] - 1, (1,), "SAME"),
    ],
)
def test_a_kernel_made_from_arange_is_as_one_written_out(layer):
    x = normal((3, 8), dtype=float)
    result, expected = (
        explained(lambda x, each=each: nnx.relu(layer(x, each)) - 3, x, rules=ZPlus())
        for each in (jnp, np)
    )
    assert kinds(result) == kinds(expected)
    assert_close(result.relevance, expected.relevance, 1e-9)


@pytest.mark.parametrize("rule", [ZPlus(), Gamma(), WSquare(), Epsilon(bias="spread")], ids=repr)
@pytest.mark.parametrize(
    "layer",
    [
        lambda h: (h * SCALE + SHIFT) @ W2,
        lambda h: (W2.T @ (SHIFT - h / (-1 / SCALE)).T).T,
        lambda h: (
            (h.reshape(3, 2, 2) * SCALE.reshape(1, 2, 2) + SHIFT.reshape(1, 2, 2)).reshape(3, 4)
            @ W2
        ),
    ],
)
def test_a_folded_dense_layer_is_as_the_merged_one(layer, rule):
    def merged(h):
        return h @ (SCALE.T * W2) + SHIFT @ W2

    result, expected = (
        explained(lambda x, f=f: f(nnx.relu(x @ W1)), X, rules=rule) for f in (layer, merged)
    )
    assert_close(result.relevance, expected.relevance, 1e-9)


def test_a_padded_grouped_convolution_gains_less_bias_at_its_border():
    x, kernel = normal((2, 4, 5), (6, 2, 3), dtype=float)
    scale, shift = SCALE[..., None], SHIFT[..., None]

    def conv(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=2)

    def merged(h):
        folded = kernel * np.repeat(SCALE.reshape(2, 2), 3, 0)[..., None]
        return conv(h, folded) + conv(np.broadcast_to(shift, x.shape), kernel)

    result, expected = (
        explained(lambda x, f=f: f(x[0] + x[1]), (x, x[::-1]), rules=WSquare())
        for f in (lambda h: conv(h * scale + shift, kernel), merged)
    )
    assert_close(result.relevance, expected.relevance, 1e-9)


def channels_last(h, kernel, padding):
    numbers = ("NWC", "OIW", "NWC")
    return lax.conv_general_dilated(h, kernel, (1,), padding, dimension_numbers=numbers)


def one_sample_at_a_time(h, kernel):
    def conv(h):
        h = jnp.pad(h.T, ((0, 0), (2, 1)))
        return lax.conv_general_dilated(h[None], kernel, (1,), "VALID")[0].T

    return jax.vmap(conv)(h)


@pytest.mark.parametrize("rule", [ZPlus(), Flat(), ZBox(-9.0, 9.0)], ids=repr)
@pytest.mark.parametrize(
    "padded",
    [
        lambda h, kernel: channels_last(jnp.pad(h, ((0, 0), (2, 1), (0, 0))), kernel, "VALID"),
        lambda h, kernel: channels_last(jnp.pad(h, ((0, 0), (1, 0), (0, 0))), kernel, [(1, 1)]),
        one_sample_at_a_time,
    ],
)
def test_a_shift_folds_across_a_pad_of_zeros(padded, rule):
    x, kernel = normal((2, 5, 4), (3, 4, 3), dtype=float)
    result, expected = (
        explained(
            lambda x, f=f: f(nnx.relu(x @ W1) * SCALE[None] + SHIFT[None], kernel), x, rules=rule
        )
        for f in (padded, lambda h, kernel: channels_last(h, kernel, [(2, 1)]))
    )
    assert kinds(result) == ["dense", "activation", "conv"]
    assert_close(result.relevance, expected.relevance, 1e-9)


@pytest.mark.parametrize(("axis", "value"), [(1, 1.0), (2, 0.0)])
def test_a_shift_folds_across_no_other_pad(axis, value):
    def model(x):
        widths = [(0, int(each == axis)) for each in range(3)]
        h = jnp.pad(nnx.relu(x @ W1) * SCALE[None] + SHIFT[None], widths, constant_values=value)
        return channels_last(h, np.ones((1, h.shape[2], 2)), "VALID")

    assert kinds(explained(model, X[None])) == ["dense", "activation", "shift", "pad", "conv"]


def test_zbox_keeps_the_bounds_of_the_layers_own_input():
    def model(x):
        return (nnx.relu(x @ W1) * SCALE + SHIFT) @ W2

    rule = ZBox(-20.0, 20.0)
    result = explained(model, X, rules=epsilon_plus(last=rule))
    expected = rule(jnp.matmul, HIDDEN * SCALE + SHIFT, W2, None, result.start)
    assert_close(result.layers[1].relevance, expected, 1e-9)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu, jax.nn.hard_swish])
@pytest.mark.parametrize("below", [lambda z: z, nnx.relu])
def test_a_shift_is_no_part_of_the_activation_after_it(activation, below):
    result = explained(lambda x: activation(below(x[0] + x[1] @ W1) * SCALE + SHIFT), (X, X))
    shift = next(layer for layer in reversed(result.layers) if layer.kind == "shift")
    assert kinds(result)[-2:] == ["shift", "activation"]
    total = np.asarray(below(X + X @ W1)) * SCALE + SHIFT
    expected = np.asarray(activation(total)) * SHIFT / total
    assert_close(shift.absorbed, expected.sum(), 1e-4)


def test_a_scale_for_each_position_is_not_folded():
    def model(x):
        return (nnx.relu(x @ W1) * X[None] + SHIFT[None]) @ W2

    result = explained(model, X[None], rules=Epsilon(0))
    assert kinds(result) == ["dense", "activation", "shift", "dense"]
    assert_close(result.layers[1].relevance[0], HIDDEN * X * W2.sum(1), 1e-4)


FILTERS = normal((4, 4, 3), dtype=float)


@pytest.mark.parametrize("rule", [None, ZPlus(), Epsilon(0.1), WSquare()], ids=repr)
@pytest.mark.parametrize(
    "layer",
    [
        lambda h: h @ W1,
        jax.vmap(lambda h: (W1 @ h.T).T),
        lambda h: channels_last(h, FILTERS, "SAME"),
    ],
)
def test_film_gives_a_sample_the_same_map_in_any_batch(layer, rule):
    def model(x, scale, shift):
        h = nnx.relu(layer(x) * scale + shift)
        return nnx.relu(layer(h * shift + scale)).mean(1) @ W2

    arrays = normal((2, 5, 4), (2, 1, 4), (2, 1, 4), dtype=float)
    together = explained(model, *arrays, rules=rule)
    alone = explained(model, *(array[1:] for array in arrays), rules=rule)
    assert kinds(together) == kinds(alone)
    assert_close(together.relevance[1:], alone.relevance, 1e-9)


@pytest.mark.parametrize("bias", ["ignore", "spread"])
def test_a_shift_absorbs_nothing_where_biases_do_not(bias):
    def model(x):
        return nnx.relu(nnx.relu(x @ W1) * SCALE + SHIFT) @ W2

    result = explained(model, X, rules=Epsilon(0, bias=bias))
    assert_close(result.relevance.sum(1), result.start.sum(1), 1e-9)


@pytest.mark.parametrize(
    "prepare",
    [lambda x: jnp.clip(x, -1, 1)[::-1], lambda x: jax.image.resize(x, (5, 4), "linear")],
)
def test_the_inputs_own_normalisation_passes_through(prepare):
    result = explained(lambda x: (prepare(x) * SCALE + SHIFT) @ W2, X, rules=Epsilon())
    seen = np.asarray(prepare(X)) * SCALE + SHIFT
    affine = next(layer for layer in result.layers if layer.kind == "affine")
    assert affine.absorbed == 0
    assert_close(affine.relevance, oracles.epsilon_rule(seen, W2, 0, seen @ W2), 1e-9)


def test_last_serves_each_layer_that_feeds_no_other():
    def model(x):
        hidden = lax.scan(lambda h, _: (jnp.tanh(h @ W1), None), x @ W1, length=2)[0]
        return hidden @ W2 + x @ W2 + lax.cond(x.sum() > 0, lambda: x @ W2, lambda: x[:, :2])

    rules = epsilon_plus(first=WSquare(), last=Flat(), by_name={"dense_2": ZPlus()})
    result = explained(model, X, rules=rules)
    dense = [layer.rule for layer in result.layers if layer.kind == "dense"]
    assert dense == ["WSquare", "Epsilon", "ZPlus", "Flat", "Flat"]
