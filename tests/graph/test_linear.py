"""Every form of `conv_general_dilated`, and the forms that its gradients take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from layerkit import accelerate
from layerkit.acceleration import report
from tests.acceleration.compare import assert_same, count, lowered, replaced, with_gradients
from tests.support import assert_close, normal


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    def shape(spec, sizes):
        return tuple(sizes[spec.index(axis)] for axis in range(rank + 2))

    specs = [tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    features, batches = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2)]))
    inputs, outputs = draw(st.integers(1, 2)), draw(st.integers(1, 2)) * features * batches
    strided, spread = draw(st.sampled_from([(1, 1), (3, 1), (1, 3), (2, 2)]))
    options = {
        "window_strides": each_axis(1, strided),
        "padding": list(zip(each_axis(-1, 3), each_axis(-1, 3), strict=True)),
        "lhs_dilation": each_axis(1, spread),
        "rhs_dilation": each_axis(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "feature_group_count": features,
        "batch_group_count": batches,
    }
    lhs = shape(specs[0], (2 * batches, inputs * features, *each_axis(3, 6)))
    return options, lhs, shape(specs[1], (outputs, inputs, *each_axis(1, 3)))


@settings(max_examples=30)
@given(convolutions())
def test_any_convolution_keeps_its_values_and_gradients(case):
    options, *shapes = case
    function, args = functools.partial(lax.conv_general_dilated, **options), normal(*shapes)
    assume(jax.eval_shape(function, *args).size)
    assert_same(function, *args)
    assert not count("convolution", lowered(accelerate(with_gradients(function)), *args))


def conv(x, kernel, **options):
    return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", **options)


X, KERNEL, BIAS = normal((2, 3, 5, 4), (4, 3, 3, 2), (4,))


def test_gradients_run_as_the_kernels_made_for_them():
    assert sorted(replaced(with_gradients(conv), X, KERNEL)) == [
        "convolution",
        "kernel gradient",
        "transposed convolution",
    ]


def test_gradients_for_each_sample():
    def each(x, kernel):
        return jax.vmap(jax.grad(lambda k, x: jnp.sin(conv(x[None], k)).sum()), (None, 0))(
            kernel, x
        )

    assert_close(jax.jit(accelerate(each))(X, KERNEL), jax.jit(each)(X, KERNEL))


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, b: y + b[None, :, None, None],
        lambda y, b: b[None, None] + y.reshape(2, 4, -1).mT,
        lambda y, b: y + b[0],
        # These vary by position, or are no sum, and so are not the convolution's bias.
        lambda y, b: y + b[None, None, None],
        lambda y, b: y.reshape(2, 12, 4) + b[None, None],
        lambda y, b: y - b[None, :, None, None],
        lambda y, b: (y + b[None, :, None, None], y),
    ],
)
def test_a_bias_and_its_near_misses(tail):
    assert_same(lambda x, kernel, bias: tail(conv(x, kernel), bias), X, KERNEL, BIAS)


def test_two_convolutions_that_are_added():
    def function(x, kernel):
        return sum(lax.conv(x[:1], k, (1, 1), "VALID") for k in (kernel, kernel[::-1]))

    assert_same(function, *normal((1, 3, 3, 2), (4, 3, 3, 2)))


@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [(jnp.bfloat16, None, 1e-2), (jnp.float16, jnp.float32, 1e-5), (jnp.float64, None, 1e-12)],
)
def test_types(dtype, result, tolerance, float64):
    function = functools.partial(conv, preferred_element_type=result)
    args = X.astype(dtype), KERNEL.astype(dtype)
    assert replaced(function, *args) == ["convolution"]
    ours, expected = accelerate(function)(*args), function(*args)
    assert ours.dtype == expected.dtype
    assert_close(ours, expected, tolerance)


def test_the_highest_precision_keeps_exact_zeros():
    x, kernel = normal((1, 16, 8, 16, 16), (16, 16, 3, 3, 3))
    x[..., 5:, :] = 0
    with jax.default_matmul_precision("highest"):
        y = accelerate(lambda x: lax.conv(x, kernel, (1, 1, 1), "SAME"))(x)
    assert not y[..., 6:, :].any()


@pytest.mark.parametrize(
    ("x", "kernel", "reason"),
    [
        (X.astype(np.int32), KERNEL.astype(np.int32), "its type is int32"),
        (X * (1 + 1j), KERNEL * (1 - 2j), "its type is complex64"),
        (X[:0], KERNEL, "it is empty"),
        (X[..., None, None], KERNEL[..., None, None], "it has 4 spatial axes"),
    ],
)
def test_what_has_no_kernel_stays(x, kernel, reason):
    def function(x, kernel):
        return lax.conv(x, kernel, (1,) * (x.ndim - 2), "SAME")

    assert [(row.replaced, row.reason) for row in report(function, x, kernel)] == [(False, reason)]
    np.testing.assert_array_equal(accelerate(function)(x, kernel), function(x, kernel))
