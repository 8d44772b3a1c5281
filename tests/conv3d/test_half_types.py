"""The kernels read and write bfloat16 and float16 as they are, and compute in float32."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit.conv3d import conv3d, conv_transpose3d, max_pool3d, resize3d
from layerkit.norm import group_norm
from tests.support import assert_close, normal, output_and_gradients

HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
VOLUME = 2, 5, 9, 10, 19
OPS = {
    "conv": (conv3d, (3, 3, 3, 19, 35), (35,)),
    "strided": (functools.partial(conv3d, strides=2, precision="highest"), (2, 3, 3, 19, 2)),
    "transposed": (functools.partial(conv_transpose3d, strides=2), (2, 2, 2, 17, 19), (17,)),
    "resize": (lambda x: resize3d(x, (7, 4, 13)),),
    "norm": (functools.partial(group_norm, num_groups=1),),
}


@HALVES
@pytest.mark.parametrize("name", OPS)
def test_results_are_those_of_float32_rounded(name, dtype, instruction_set):
    function, *shapes = OPS[name]
    inputs = [normal(shape).astype(dtype) for shape in (VOLUME, *shapes)]
    dy = normal(jax.eval_shape(function, *inputs).shape, seed=1).astype(dtype)
    results = output_and_gradients(function, inputs, dy)
    assert {each.dtype for each in jax.tree.leaves(results)} == {jnp.dtype(dtype)}
    expected = output_and_gradients(function, *jax.tree.map(np.float32, (inputs, dy)))
    assert_close(results, expected, 0.51 * float(jnp.finfo(dtype).eps))


@HALVES
@pytest.mark.parametrize("name", ["conv", "transposed", "resize"])
def test_there_is_no_float32_copy(name, dtype):
    function, *shapes = OPS[name]
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in (VOLUME, *shapes)]
    dy = jax.eval_shape(function, *inputs)
    step = jax.jit(lambda dy, *inputs: jax.vjp(function, *inputs)[1](dy))
    assert not re.findall(r"<(?:\d+x){5}f32>", step.lower(dy, *inputs).as_text())


@HALVES
def test_every_value_is_read_and_rounded_as_numpy_does(dtype, instruction_set):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(1, 1, 1, -1, 16)
    exact = np.float32(x)
    # The kernels, like XLA, take a subnormal float32 for zero.
    counts = ~(np.abs(exact) < 2 * np.finfo(np.float32).tiny)
    np.testing.assert_array_equal(np.float32(max_pool3d(x, 1))[counts], exact[counts])
    for factor in (1.5, 0.625):
        scaled = conv3d(x, np.full((1, 1, 1, 1, 16), factor, dtype), feature_group_count=16)
        with np.errstate(all="ignore"):
            expected = np.float32((exact * np.float32(factor)).astype(dtype))
        np.testing.assert_array_equal(np.float32(scaled)[counts], expected[counts])
