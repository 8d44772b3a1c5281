"""Pooling and unpooling against stored values, PyTorch and Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st

from layerkit.conv3d import avg_pool3d, max_pool3d, max_unpool3d
from tests.conv3d.oracles import channels_first, channels_last, torch_output_and_gradients, triples
from tests.support import F, assert_close, normal, output_and_gradients, reference_cases, torch


def check_reference(function, case, **options):
    options |= {name: case[name] for name in ("window", "strides", "padding")}
    pool = functools.partial(function, ceil_mode=not case["ignore_border"], **options)
    actual = output_and_gradients(pool, [case["x"]], case["cotangent"])
    assert_close(actual, (case["y"], case["grad_x"]), 1e-6)


@pytest.mark.parametrize("case", reference_cases("max_pool3d"))
def test_max_matches_theano(case, implementation):
    check_reference(max_pool3d, case, implementation=implementation)


@pytest.mark.parametrize("case", reference_cases("avg_pool3d"))
def test_average_matches_theano(case):
    check_reference(avg_pool3d, case, count_include_pad=bool(case["count_include_pad"]))


@st.composite
def pools(draw, most_dilation):
    """An input with many ties, and PyTorch's positional options."""
    window, dilation = draw(triples(1, 4)), draw(triples(1, most_dilation))
    padding = tuple(draw(st.integers(0, length // 2)) for length in window)
    size = [(k - 1) * d + draw(st.integers(1, 7)) for k, d in zip(window, dilation, strict=True)]
    x = np.round(2 * normal((2, *size, draw(st.sampled_from([1, 3, 8, 19, 70])))))
    return x, window, draw(triples(1, 3)), padding, dilation, draw(st.booleans())


@given(pool=pools(most_dilation=2))
def test_max_matches_torch(pool, implementation):
    x, window, strides, padding, dilation, ceil_mode = pool
    options = {"strides": strides, "padding": padding, "window_dilation": dilation}
    options |= {"ceil_mode": ceil_mode, "return_indices": True, "implementation": implementation}

    def theirs(x):
        return map(channels_last, F.max_pool3d(channels_first(x), *pool[1:], return_indices=True))

    @jax.jit
    def ours(x, cotangent):
        y, pullback, indices = jax.vjp(lambda x: max_pool3d(x, window, **options), x, has_aux=True)
        return (y, pullback(cotangent)), indices

    _, expected_indices = theirs(torch.tensor(x))
    cotangent = normal(expected_indices.shape)
    actual, indices = ours(x, cotangent)
    assert indices.dtype == jnp.int32
    np.testing.assert_array_equal(indices, expected_indices)
    assert_close(actual, torch_output_and_gradients(lambda x: next(theirs(x)), [x], cotangent))


@given(pool=pools(most_dilation=1), count_include_pad=st.booleans())
def test_average_matches_torch(pool, count_include_pad):
    x, window, strides, padding, _, ceil_mode = pool
    options = {"padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}

    def theirs(x):
        return channels_last(F.avg_pool3d(channels_first(x), window, strides, **options))

    cotangent = normal(theirs(torch.tensor(x)).shape)
    ours = functools.partial(avg_pool3d, window=window, strides=strides, **options)
    expected = torch_output_and_gradients(theirs, [x], cotangent)
    assert_close(output_and_gradients(ours, [x], cotangent), expected)


@pytest.mark.parametrize(("ours", "flax"), [(max_pool3d, nn.max_pool), (avg_pool3d, nn.avg_pool)])
@pytest.mark.parametrize("padding", ["SAME", ((0, 1), (2, 0), (1, 3))])
def test_padding_matches_flax(ours, flax, padding):
    x = normal((2, 5, 6, 7, 3)) - 5
    expected = flax(x, (2, 3, 4), (2, 2, 3), padding)
    assert_close(ours(x, (2, 3, 4), strides=(2, 2, 3), padding=padding), expected)


def line(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def test_first_of_equal_maxima_takes_the_gradient(implementation):
    gradient = jax.grad(lambda x: max_pool3d(x, 2, implementation=implementation).sum())
    np.testing.assert_array_equal(gradient(jnp.zeros((2, 2, 2, 1))).ravel(), [1] + [0] * 7)


@pytest.mark.parametrize("channels", [1, 16])
def test_nan_wins_from_any_tap(channels, implementation):
    x = normal((8, 8, channels))
    x[range(8), range(8)] = x[:, -1] = np.nan
    x = x.reshape(8, 2, 2, 2, channels)
    y, indices = max_pool3d(x, 2, return_indices=True, implementation=implementation)
    assert np.isnan(y).all()
    np.testing.assert_array_equal(indices[..., -1].ravel(), range(8))


@pytest.mark.parametrize(
    ("dtype", "least"),
    [(np.float32, -np.inf), (jnp.bfloat16, -np.inf), (np.int16, -(2**15)), (bool, 0)],
)
def test_padding_never_beats_the_least_value(dtype, least, implementation):
    x = line(least, least, least, dtype=dtype)
    options = {"padding": (0, 0, 1), "return_indices": True, "implementation": implementation}
    y, indices = max_pool3d(x, (1, 1, 2), **options)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, x[:, :, :2])
    np.testing.assert_array_equal(indices.ravel(), [0, 1])


def test_large_integers_stay_exact():
    x = line(2**30, 2**30 + 1, -(2**31), -(2**31), dtype=np.int32)
    np.testing.assert_array_equal(max_pool3d(x, (1, 1, 2)).ravel(), [2**30 + 1, -(2**31)])


@pytest.mark.parametrize("pool", [max_pool3d, avg_pool3d])
def test_no_window_starts_in_the_padding(pool):
    assert pool(np.ones((5, 5, 5, 1)), 2, padding=1, ceil_mode=True).shape == (3, 3, 3, 1)


@pytest.mark.parametrize(("pool", "reduce"), [(max_pool3d, jnp.max), (avg_pool3d, jnp.mean)])
def test_window_far_larger_than_the_input(pool, reduce):
    x, cotangent = normal((3, 4, 5, 2), (1, 1, 1, 2))
    actual = output_and_gradients(lambda x: pool(x, 10_000, ceil_mode=True), [x], cotangent)
    expected = output_and_gradients(lambda x: reduce(x, (0, 1, 2), keepdims=True), [x], cotangent)
    assert_close(actual, expected)


def test_average_of_half_type_does_not_overflow():
    y = avg_pool3d(jnp.full((8, 8, 8, 1), 400, jnp.float16), 8)
    assert y.dtype == jnp.float16
    assert y.item() == 400


def test_unpool_matches_torch():
    x, cotangent = normal((2, 5, 6, 7, 3), (2, 5, 6, 7, 3))
    y, indices = max_pool3d(x, 2, return_indices=True)

    def theirs(y):
        offsets = channels_first(torch.tensor(np.int64(indices)))
        return channels_last(F.max_unpool3d(channels_first(y), offsets, 2, output_size=(5, 6, 7)))

    actual = output_and_gradients(lambda y: max_unpool3d(y, indices, (5, 6, 7)), [y], cotangent)
    assert_close(actual, torch_output_and_gradients(theirs, [y], cotangent), 0)


def test_voxel_that_wins_several_windows_is_unpooled_once(implementation):
    def round_trip(x):
        options = {"strides": 1, "return_indices": True, "implementation": implementation}
        return max_unpool3d(*max_pool3d(x, (1, 1, 2), **options), (1, 1, 3))

    actual = output_and_gradients(round_trip, [line(1, 5, 2)], line(1, 1, 1))
    assert_close(actual, (line(0, 5, 0), line(0, 1, 0)), 0)


def test_the_last_of_a_repeated_index_is_unpooled():
    indices = line(2, 0, 2, dtype=np.uint8)
    unpool = functools.partial(max_unpool3d, indices=indices, output_size=(1, 1, 3))
    actual = output_and_gradients(unpool, [line(np.nan, 4, 5)], line(10, 20, 30))
    assert_close(actual, (line(4, 0, 5), line(0, 10, 30)), 0)


@pytest.mark.parametrize("far", [3, 2**31 - 1, -1, -3, 2**32 + 1])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_unpool_refuses_indices_outside(far, transform, float64):
    unpool = transform(functools.partial(max_unpool3d, output_size=(1, 1, 3)))
    with pytest.raises(Exception, match=r"indices holds .*\(1, 1, 3\) has the offsets 0 to 2"):
        jax.block_until_ready(unpool(line(4, 5), line(0, far, dtype=np.int64)))


def test_an_exported_unpool_gives_nan_for_indices_outside():
    unpool = jax.jit(functools.partial(max_unpool3d, output_size=(1, 1, 3)))
    y, indices = line(4, 5), line(0, 2, dtype=np.int32)
    exported = jax.export.export(unpool)(y, indices)
    assert_close(exported.call(y, indices), line(4, 0, 5), 0)
    assert np.isnan(exported.call(y, indices + 1)).all()


@pytest.mark.parametrize("shape", [(0, 4, 4, 4, 2), (2, 4, 4, 4, 0)])
def test_empty_arrays(shape, either_implementation):
    def layers(x):
        pooled = max_pool3d(x, 2, return_indices=True, implementation=either_implementation)
        return avg_pool3d(max_unpool3d(*pooled, 4), 1)

    x = np.zeros(shape, np.float32)
    y, (dx,) = output_and_gradients(layers, [x], x)
    assert y.shape == dx.shape == shape


def test_huge_volume_pools_without_indices():
    huge = jax.ShapeDtypeStruct((2048, 2048, 1024, 1), jnp.float32)
    assert jax.eval_shape(jax.grad(lambda x: max_pool3d(x, 2).sum()), huge).shape == huge.shape
    with pytest.raises(ValueError, match=r"4294967296 voxels.*2\*\*31.*Split"):
        jax.eval_shape(lambda x: max_pool3d(x, 2, return_indices=True), huge)
