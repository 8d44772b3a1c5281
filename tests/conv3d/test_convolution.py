"""The three convolutions against stored values, PyTorch and JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layerkit.conv3d import conv3d, conv3d_kernel_grad, conv_transpose3d, max_pool3d
from layerkit.conv3d.convolution import definition
from layerkit.conv3d.convolution.checks import Options
from tests.conv3d.oracles import Conv, channels_first, convolutions, torch_output_and_gradients
from tests.support import F, assert_close, normal, output_and_gradients, reference_cases, torch


def check_reference(function, case, names, **options):
    function = functools.partial(function, strides=case["strides"], padding="VALID", **options)
    actual = output_and_gradients(function, [case[name] for name in names], case["cotangent"])
    assert_close(actual, (case["y"], [case[f"grad_{name}"] for name in names]))


@pytest.mark.parametrize("case", reference_cases("conv3d"))
def test_conv_matches_theano(case, implementation):
    check_reference(conv3d, case, ["x", "kernel", "bias"], implementation=implementation)


@pytest.mark.parametrize("case", reference_cases("conv_transpose3d"))
def test_transpose_matches_theano(case, implementation):
    options = {"output_size": case.get("output_size"), "implementation": implementation}
    check_reference(conv_transpose3d, case, ["x", "kernel", "bias"], **options)


@pytest.mark.parametrize("case", reference_cases("conv3d_kernel_grad"))
def test_kernel_grad_matches_theano(case, implementation):
    options = {"kernel_size": case["kernel_size"], "implementation": implementation}
    check_reference(conv3d_kernel_grad, case, ["x", "dy"], **options)


@functools.cache
def torch_results(conv):
    return torch_output_and_gradients(conv.torch, *conv.arrays())


def check_against_torch(conv, **options):
    """The gradients run the other two convolutions, so this covers all three."""
    inputs, cotangent = conv.arrays()
    ours = functools.partial(conv3d, **conv.options, **options)
    assert_close(output_and_gradients(ours, inputs, cotangent), torch_results(conv))


@settings(max_examples=30)
@given(conv=convolutions())
def test_random_geometries_match_torch(conv, implementation):
    check_against_torch(conv, implementation=implementation)


@settings(max_examples=40)
@given(conv=convolutions(channels=(15, 32, 41), most_extra=14, strides=2))
def test_random_geometries_that_repay_winograd(conv, instruction_set):
    check_against_torch(conv, implementation="native")


NO_PADS = ((0, 0),) * 3
OWN_LOOPS = {
    "depthwise": Conv(2, (3, 5, 19), 1, 1, groups=19),
    "depthwise, wide": Conv(
        1, (1, 7, 7), 1, 1, (1, 7, 7), pads=((0, 0), (3, 3), (3, 3)), groups=530
    ),
    "depthwise, strided": Conv(2, (4, 9, 21), 1, 1, (2, 5, 5), (1, 2, 2), groups=32),
    "two outputs for each input": Conv(2, (1, 9, 33), 1, 2, (1, 9, 1), pads=NO_PADS, groups=9),
    "narrow groups": Conv(2, (3, 5, 6), 4, 4, groups=11),
    "narrow groups of one output": Conv(2, (3, 5, 6), 7, 1, groups=23),
    "a single window": Conv(3, (4, 5, 9), 6, 20, (3, 5, 4), (1, 1, 7), dilation=(2, 1, 3)),
    "pointwise, read in place": Conv(2, (1, 1, 333), 900, 150, (1, 1, 1), pads=NO_PADS),
    "pointwise, strided": Conv(2, (5, 6, 7), 24, 300, (1, 1, 1), (2, 2, 3), NO_PADS),
}


@pytest.mark.parametrize("name", OWN_LOOPS)
def test_forms_with_a_loop_of_their_own_match_torch(name, instruction_set):
    check_against_torch(OWN_LOOPS[name], implementation="native")


@settings(max_examples=25)
@given(groups=st.integers(2, 40), inputs=st.integers(1, 8), outputs=st.integers(1, 7))
@example(groups=24, inputs=2, outputs=2)
@example(groups=17, inputs=1, outputs=3)
def test_any_narrow_groups_match_torch(groups, inputs, outputs, instruction_set):
    conv = Conv(1, (1, 4, 5), inputs, outputs, groups=groups)
    check_against_torch(conv, implementation="native")


def test_highest_precision_keeps_exact_zeros(instruction_set):
    x, kernel = normal((1, 8, 16, 16, 32), (3, 3, 3, 32, 32))
    x[:, :, :, :7] = 0
    fast, exact = (
        conv3d(x, kernel, precision=p, implementation="native") for p in (None, "highest")
    )
    np.testing.assert_array_equal(exact[:, :, :, :6], 0)
    assert not np.array_equal(fast, exact), "this shape should take Winograd's method"
    assert_close(fast, exact)


def test_a_max_pool_keeps_its_ties(instruction_set):
    x, kernel = normal((1, 8, 16, 16, 32), (3, 3, 3, 32, 32))
    x[:, :, :, 4:] = -1

    def gradient(**options):
        return jax.jit(jax.grad(lambda x: max_pool3d(conv3d(x, kernel, **options), 2).sum()))(x)

    def theirs(x):
        weight = torch.tensor(kernel).double().permute(4, 3, 0, 1, 2)
        y = F.conv3d(channels_first(x), weight, padding=1)
        return F.max_pool3d(y, 2).sum()

    _, (expected,) = torch_output_and_gradients(theirs, [x], np.float32(1))
    assert_close(gradient(precision="highest"), expected)
    # The tiles that hold neither data nor padding keep them at the default precision too.
    flat = np.s_[:, 2:6, 5:11, 9:11]
    assert_close(gradient()[flat], expected[flat])


NO_PADS = ((0, 0),) * 3
LAYERS = {
    "dense": Conv(2, (9, 13, 18), 32, 48),
    "16 channels": Conv(2, (9, 14, 17), 16, 16),
    "few even channels": Conv(1, (10, 16, 19), 14, 12),
    "odd channels": Conv(1, (11, 12, 13), 27, 108),
    "one input": Conv(2, (17, 18, 19), 1, 16),
    "one output": Conv(1, (12, 13, 14), 40, 1),
    "wide": Conv(1, (4, 4, 4), 256, 130),
    "deep": Conv(1, (2, 5, 6), 300, 200),
    "deep stride 2": Conv(1, (5, 7, 6), 130, 200, strides=(2, 2, 2)),
    "many tiny samples": Conv(70, (2, 2, 2), 16, 24),
    "depthwise": Conv(2, (5, 13, 14), 1, 1, groups=150),
    "depth multiplier": Conv(1, (6, 6, 6), 1, 2, groups=9),
    "grouped": Conv(1, (8, 12, 12), 20, 24, groups=3),
    "pointwise": Conv(2, (7, 9, 11), 420, 50, (1, 1, 1), pads=NO_PADS),
    "shortcut": Conv(1, (9, 10, 11), 24, 40, (1, 1, 1), (2, 2, 2), NO_PADS),
    "stride 2": Conv(2, (15, 16, 17), 32, 64, strides=(2, 2, 2)),
    "4 at stride 2": Conv(1, (14, 17, 24), 32, 48, (4, 4, 4), (2, 2, 2)),
    "patches": Conv(1, (16, 16, 24), 3, 20, (8, 8, 8), (8, 8, 8), NO_PADS),
    "5": Conv(1, (9, 11, 12), 16, 24, (5, 5, 5), pads=((2, 2),) * 3),
    "4": Conv(1, (9, 12, 12), 16, 24, (4, 4, 4), pads=((1, 2),) * 3),
    "stem": Conv(1, (6, 30, 30), 3, 45, (3, 7, 7), (1, 2, 2), ((1, 1), (3, 3), (3, 3))),
    "spatial": Conv(2, (5, 14, 15), 48, 72, (1, 3, 3), pads=((0, 0), (1, 1), (1, 1))),
    "temporal": Conv(2, (8, 9, 9), 72, 64, (3, 1, 1), pads=((1, 1), (0, 0), (0, 0))),
    "dilated": Conv(1, (12, 16, 25), 24, 32, pads=((2, 2), (2, 2), (3, 3)), dilation=(2, 2, 3)),
    "far dilated": Conv(1, (20, 20, 20), 8, 8, pads=((9, 9),) * 3, dilation=(9, 9, 9)),
    "more padding than window": Conv(1, (6, 9, 8), 32, 32, pads=((4, 0), (0, 7), (6, 5))),
}


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("name", LAYERS)
def test_real_layers_match_torch(name, precision, instruction_set):
    """Large enough for the kernels to cut them into several blocks, boxes and slices."""
    check_against_torch(LAYERS[name], precision=precision, implementation="native")


@given(conv=convolutions())
def test_the_three_are_adjoint(conv):
    (x, kernel, _), y = conv.arrays()
    options = {**conv.options, "flip": True}
    terms = [
        conv3d(x, kernel, **options) * y,
        conv_transpose3d(y, kernel, output_size=conv.size, **options) * x,
        conv3d_kernel_grad(x, y, conv.window, **options) * kernel,
    ]
    sums = [np.sum(np.asarray(term), dtype=np.float64) for term in terms]
    np.testing.assert_allclose(sums, sums[0], atol=2e-5 * np.linalg.norm(terms[0]), rtol=0)


@given(conv=convolutions())
def test_definitions_match_torch(conv):
    """A GPU or TPU runs these, and a CPU seldom does."""
    (x, kernel, bias), dy = conv.arrays()
    options = Options.check("test", *conv.options.values(), None, "xla")
    spec = options.spec(conv.size, conv.window, np.float32)

    @jax.jit
    def results(x, kernel, bias, dy):
        dx, dkernel = (
            definition.transpose(spec, dy, kernel, None),
            definition.kernel_grad(spec, x, dy),
        )
        return definition.conv(spec, x, kernel, bias), dx, dkernel, definition.bias_grad(spec, dy)

    assert_close(results(x, kernel, bias, dy), torch_results(conv))


@pytest.mark.parametrize("strides", [(1, 1, 1), (1, 2, 2)])
def test_depthwise_matches_torch(strides, implementation):
    check_against_torch(
        Conv(2, (4, 5, 6), 1, 1, strides=strides, groups=11), implementation=implementation
    )


@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_transpose_keeps_nan_to_its_window(precision, implementation):
    y, kernel = normal((2, 5, 8, 8, 32), (3, 3, 3, 32, 32))
    y[1, 2, 3, 3] = np.nan
    options = {"strides": 2, "precision": precision, "implementation": implementation}
    x = jax.vmap(lambda y: conv_transpose3d(y, kernel, **options))(y)
    assert np.isnan(x).sum() == 27 * 32


def lax_conv(x, kernel, strides, padding):
    numbers = ("NDHWC", "DHWIO", "NDHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=numbers)


@pytest.mark.parametrize(
    ("padding", "meaning"),
    [
        ("same", "SAME"),
        ("Valid", "VALID"),
        ("FULL", [(1, 1), (2, 2), (3, 3)]),
        (np.int64(1), [(1, 1)] * 3),
        ([0, 1, 2], [(0, 0), (1, 1), (2, 2)]),
        (np.array([[0, 1], [2, 0], [1, 1]]), [(0, 1), (2, 0), (1, 1)]),
    ],
)
def test_ways_to_write_padding(padding, meaning):
    x, kernel = normal((1, 5, 6, 7, 2), (2, 3, 4, 2, 3))
    actual = conv3d(x, kernel, strides=[1, 2, 3], padding=padding)
    assert_close(actual, lax_conv(x, kernel, (1, 2, 3), meaning))


def test_flip_is_true_convolution():
    signal, taps = normal(7, 3)
    y = conv3d(signal.reshape(1, 1, 7, 1), taps.reshape(1, 1, 3, 1, 1), padding="FULL", flip=True)
    assert_close(y.ravel(), np.convolve(signal, taps))


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
def test_any_number_of_batch_axes(batch):
    x, kernel = normal((*batch, 4, 4, 4, 2), (3, 3, 3, 2, 2))
    flat = x.reshape(-1, 4, 4, 4, 2)
    for function in (conv3d, conv_transpose3d):
        assert_close(function(x, kernel), function(flat, kernel).reshape(x.shape))
    assert_close(conv3d_kernel_grad(x, x, 3), conv3d_kernel_grad(flat, flat, 3))


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">i2"),
        lambda x: x.astype(np.float64),
        np.asfortranarray,
    ],
    ids=["int16", "big-endian", "float64", "Fortran order"],
)
def test_scans_as_stored(stored, either_implementation):
    x, kernel = normal((4, 5, 6, 1), (3, 3, 3, 1, 4))
    x = np.round(1000 * x)
    conv = functools.partial(conv3d, kernel=kernel, implementation=either_implementation)
    assert conv(stored(x)).dtype == jnp.float32
    np.testing.assert_array_equal(conv(stored(x)), conv(x))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_accumulate_in_float32(dtype, either_implementation):
    # Each sum has thousands of equal terms, and would stall in a half type.
    shapes = (3, 12, 12, 12, 128), (3, 3, 3, 128, 1), (1,)
    inputs, ones = [np.ones(shape, np.float32) for shape in shapes], np.ones((3, 12, 12, 12, 1))
    conv = functools.partial(conv3d, implementation=either_implementation)
    halves = [jnp.asarray(array, dtype) for array in (*inputs, ones)]
    actual = output_and_gradients(conv, halves[:3], halves[3])
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}
    assert_close(actual, output_and_gradients(conv, inputs, ones), float(jnp.finfo(dtype).eps))


def test_float64(float64):
    conv = Conv(1, (4, 5, 6), 2, 3)
    inputs, cotangent = jax.tree.map(np.float64, conv.arrays())
    expected = torch_output_and_gradients(conv.torch, inputs, cotangent)
    assert_close(output_and_gradients(conv3d, inputs, cotangent), expected, 1e-13)


@pytest.mark.parametrize("padding", ["SAME", "VALID", 1])
def test_output_size_restores_odd_sizes(padding):
    x, kernel = normal((1, 7, 8, 9, 2), (3, 3, 3, 2, 3))
    options = {"strides": 2, "padding": padding}
    y, pullback = jax.vjp(lambda x: conv3d(x, kernel, **options, implementation="xla"), x)
    assert_close(conv_transpose3d(y, kernel, output_size=(7, 8, 9), **options), pullback(y))


@pytest.mark.parametrize(("padding", "size"), [("SAME", 8), ("VALID", 9), ("FULL", 5), (1, 7)])
def test_default_output_size(padding, size):
    x, kernel = normal((4, 4, 4, 1), (3, 3, 3, 1, 1))
    assert conv_transpose3d(x, kernel, strides=2, padding=padding).shape == (size,) * 3 + (1,)


@pytest.mark.parametrize("function", [conv3d, conv_transpose3d])
def test_batch_of_zero(function, either_implementation):
    inputs = normal((0, 4, 4, 4, 2), (3, 3, 3, 2, 2), (2,))
    function = functools.partial(function, implementation=either_implementation)
    y, (dx, dkernel, dbias) = output_and_gradients(function, inputs, inputs[0])
    assert y.shape == dx.shape == (0, 4, 4, 4, 2)
    np.testing.assert_array_equal(dkernel, np.zeros((3, 3, 3, 2, 2)))
    np.testing.assert_array_equal(dbias, np.zeros(2))


@pytest.mark.parametrize("function", [conv3d, conv_transpose3d])
def test_nan_stays_in_its_sample(function, implementation):
    x, kernel = normal((3, 8, 8, 8, 32), (3, 3, 3, 32, 32))
    clean = function(x, kernel, implementation=implementation)
    x[1, 0, 0, 0, 0] = x[1, -1, -1, -1, -1] = np.nan
    y = function(x, kernel, implementation=implementation)
    assert np.isnan(y[1, 0, 0, 0]).all()
    np.testing.assert_array_equal(y[::2], clean[::2])


@pytest.mark.parametrize("function", [conv3d, conv_transpose3d])
def test_subnormal_weights_count_as_zero(function, instruction_set):
    # Flushing them is what keeps them as fast as other numbers.
    x = np.full((4, 16, 16, 16, 8), 1e30, np.float32)
    kernel = np.full((3, 3, 3, 8, 8), 1e-40, np.float32)
    np.testing.assert_array_equal(function(x, kernel, implementation="native"), 0)
