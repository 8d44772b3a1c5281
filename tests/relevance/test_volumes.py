"""Convolutions and pools of every geometry on layerkit's kernels, and the types that scans have."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import layerkit
from layerkit.relevance import (
    AlphaBeta,
    Epsilon,
    Flat,
    Gamma,
    WSquare,
    ZBox,
    ZPlus,
    explain,
    perturbation_curve,
    pointing_game,
    relevance_mass,
)
from tests.relevance.oracles import explained
from tests.support import assert_close, normal


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@given(
    window=triples(1, 3),
    steps=triples(1, 2),
    dilation=triples(1, 2),
    low=triples(-1, 3),
    high=triples(0, 3),
    transposed=st.booleans(),
    groups=st.integers(1, 2),
    numbers=st.sampled_from([("NDHWC", "DHWIO", "NDHWC"), ("NCDHW", "OIDHW", "CDNWH")]),
)
def test_any_convolution_with_a_folded_scale_matches_the_primitive(
    window, steps, dilation, low, high, transposed, groups, numbers
):
    sizes = {"N": 2, "C": 2 * groups, "I": 2, "O": 4}
    x, kernel, scale = normal(
        [(sizes | dict.fromkeys("DHW", 6))[axis] for axis in numbers[0]],
        [(sizes | dict(zip("DHW", window, strict=True)))[axis] for axis in numbers[1]],
        4,
    )
    linear = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1, 1) if transposed else steps,
        padding=list(zip(low, high, strict=True)),
        lhs_dilation=steps if transposed else None,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=groups,
    )

    def along(layout, channel):
        return scale.reshape([4 if axis == channel else 1 for axis in layout])

    def model(x):
        return linear(x, kernel) * along(numbers[2], "C")

    @jax.jit
    def both(x):
        rule, output = ZPlus(stabilizer=0.1), model(x)
        ours = explain(model, x, rules=rule, output_relevance=output)
        folded = kernel * along(numbers[1], "O")
        return (ours.output, ours.relevance), (output, rule(linear, x, folded, None, output))

    assert_close(*both(x), 1e-4)


def cnn(dtype=jnp.float32, conv=nnx.Conv):
    options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
    return nnx.Sequential(
        conv(1, 16, (3, 3, 3), **options),
        nnx.relu,
        conv(16, 16, (3, 3, 3), **options),
        nnx.relu,
        lambda x: nnx.max_pool(x, (2, 2, 2), (2, 2, 2)).mean((1, 2, 3)),
        nnx.Linear(16, 2, **options),
    )


SCAN = np.pad(np.abs(normal((1, 3, 5, 5, 1))), [(0, 0), (0, 3), (2, 9), (7, 4), (0, 0)])


def test_stock_layers_run_on_the_native_kernels():
    text = jax.jit(lambda x: explain(cnn(), x).relevance).lower(SCAN).as_text()
    assert "layerkit_" in text
    assert "stablehlo.convolution" not in text
    assert "select_and_scatter" not in text


@pytest.mark.parametrize("window", [(3,), (3, 3)])
def test_signals_and_images_run_on_the_native_kernels(window):
    text = jax.jit(explain).lower(nnx.Conv(1, 2, window, 2, rngs=nnx.Rngs(0)), SCAN).as_text()
    assert "layerkit_" in text
    assert "stablehlo.convolution" not in text


def test_a_users_function_is_not_taken_for_an_op_of_its_name():
    @jax.jit
    def add_rounding_error(a, b):
        return a + b

    result = explained(lambda x: add_rounding_error(*x), (SCAN, 3 * SCAN))
    assert_close(result.relevance, (SCAN, 3 * SCAN), 1e-4)


@pytest.mark.parametrize(
    "rule",
    [Epsilon(), ZPlus(), AlphaBeta(), Gamma(), ZBox(0.0, 9.0), WSquare(), Flat()],
    ids=repr,
)
def test_a_zero_background_in_float32_is_as_in_float64(rule):
    narrow, wide = cnn(), cnn(None)
    result = explained(narrow, SCAN, target=0, rules=rule)
    with jax.enable_x64(True):
        expected = explained(wide, SCAN.astype(float), target=0, rules=rule)
    assert expected.relevance.dtype == np.float64
    assert_close(result.relevance, expected.relevance, 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float16, 0.02), (jnp.bfloat16, 0.1)])
def test_a_half_precision_model_is_close_to_float32(dtype, tolerance):
    result = explained(cnn(dtype), SCAN.astype(dtype), target=0)
    assert (result.output.dtype, result.relevance.dtype) == (dtype, np.float32)
    assert_close(result.relevance, explained(cnn(), SCAN, target=0).relevance, tolerance)


def test_a_scan_as_stored_is_as_in_float32():
    model = nnx.Sequential(layerkit.MaxPool3D(1), cnn(conv=layerkit.Conv3D))
    stored = np.asfortranarray((100 * SCAN).astype(np.int16))
    expected = explained(cnn(), stored.astype(np.float32), target=0)
    assert_close(explained(model, stored, target=0).relevance, expected.relevance)


@pytest.mark.parametrize("conv", [nnx.Conv, layerkit.Conv3D])
def test_a_flat_background_keeps_its_ties_through_max_pools(conv):
    scan = np.where(SCAN > 0, 300 * SCAN, -1024).astype(np.float32)
    precise = cnn(conv=functools.partial(conv, precision="highest"))
    result, expected = (explained(m, scan, target=0) for m in (cnn(conv=conv), precise))
    assert_close(result.relevance, expected.relevance, 1e-3)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x,
        lambda x: jnp.where(x[:, ::-1], 1.0, -1.0),
        lambda x: 2 * layerkit.MaxPool3D(1)(x).astype(jnp.float32) - 0.5,
    ],
)
def test_a_boolean_volume_is_as_in_float32(prepare):
    conv, volume = layerkit.Conv3D(1, 2, 1, rngs=nnx.Rngs(0)), normal((1, 2, 2, 2, 1)) > 0
    seen = np.asarray(prepare(volume), np.float32)
    expected = np.abs(seen * np.asarray(conv.kernel[..., 0])).sum()
    alone = explained(lambda x: conv(prepare(x)), volume, target=0, rules=Epsilon())
    assert_close(np.abs(alone.relevance).sum(), expected, 1e-4)
    both = explained(lambda x: conv(prepare(x[0])) + x[1], (volume, 1.0), target=0, rules=Epsilon())
    assert_close(both.relevance[0], alone.relevance, 1e-4)


def test_a_layer_that_asks_for_plain_jax_gets_it():
    plain = functools.partial(layerkit.Conv3D, implementation="xla")
    model = nnx.Sequential(
        plain(1, 2, 3, rngs=nnx.Rngs(0)), layerkit.MaxPool3D(2, implementation="xla")
    )
    assert "custom_call" not in jax.jit(explain).lower(model, SCAN).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_is_asked_for_float32_products(platform):
    volumes, signals = cnn(), nnx.Conv(1, 2, (3,), rngs=nnx.Rngs(0))

    def model(x):
        y = signals(volumes(x)[..., None])
        return jax.lax.cond(y.sum() > 0, lambda: y @ y.mT, lambda: y)

    traced = jax.jit(lambda x: explain(model, x).relevance).trace(SCAN)
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    products = [line for line in lines if re.search(r"stablehlo.(convolution|dot_general)", line)]
    assert len(products) >= 10
    assert all("HIGHEST" in line and "DEFAULT" not in line for line in products)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.default_matmul_precision("F32_F32_F32"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.debug_infs(True),
    ],
)
def test_jaxs_settings_change_nothing(setting):
    conv, x = nnx.Conv(1, 2, (2, 2, 2), rngs=nnx.Rngs(0)), SCAN[:, :4, :4, 6:10]

    def scores():
        def model(x):
            return nnx.max_pool(nnx.relu(conv(x)), (2, 2, 2), (2, 2, 2))

        relevance = explain(model, x, target=1).relevance
        curve = perturbation_curve(model, x, relevance, steps=1)
        return relevance, curve, relevance_mass(relevance, x > 1), pointing_game(relevance, x > 1)

    expected = scores()
    with setting():
        assert_close(scores(), expected)
