"""The volume ops and norms under JAX's global settings, and on data as it is stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.lax import DotAlgorithm, DotAlgorithmPreset

import layerkit
from layerkit import linen
from layerkit.conv3d import avg_pool3d, conv3d, conv3d_kernel_grad, conv_transpose3d
from layerkit.norm import batch_norm_train
from tests.core.ops import OPS
from tests.support import assert_close, normal

# Large enough for Winograd's method, which rounds some zeros beside the one voxel to tiny values.
VOLUME, KERNEL = np.zeros((1, 8, 16, 16, 32), np.float32), normal((3, 3, 3, 32, 32))
VOLUME[0, 4, 7, 7] = normal((32,))


def reached_voxels(y):
    return np.any(y, -1).sum()


@pytest.mark.parametrize("setting", ["highest", "float32", "F32_F32_F32"])
def test_default_matmul_precision_acts_as_the_argument(setting):
    module, variables = linen.Conv3D(32, 3, use_bias=False), {"params": {"kernel": KERNEL}}
    layers = [
        functools.partial(conv3d, kernel=KERNEL),
        functools.partial(conv_transpose3d, kernel=KERNEL),
        layerkit.Conv3D(32, 32, 3, use_bias=False, rngs=nnx.Rngs(0)),
        functools.partial(module.apply, variables),
    ]
    for layer in layers:
        assert reached_voxels(layer(VOLUME)) > 27
        with jax.default_matmul_precision(setting):
            assert reached_voxels(layer(VOLUME)) == 27
        assert reached_voxels(layer(VOLUME)) > 27


def test_default_matmul_precision_passes_jits_cache_and_reaches_gradients():
    conv, x = jax.jit(conv3d), normal(VOLUME.shape)
    assert reached_voxels(conv(VOLUME, KERNEL)) > 27
    with jax.default_matmul_precision("highest"):
        _, pullback = jax.vjp(conv, x, KERNEL)
        dkernel = conv3d_kernel_grad(x, x, 3)
    assert reached_voxels(pullback(VOLUME)[0]) == 27
    np.testing.assert_array_equal(dkernel, conv3d_kernel_grad(x, x, 3, precision="highest"))


@pytest.mark.parametrize(
    ("precision", "is_exact"),
    [
        ("F32_F32_F32", True),
        (DotAlgorithmPreset.F32_F32_F32, True),
        (DotAlgorithmPreset.BF16_BF16_F32_X6, True),
        (DotAlgorithm(np.float32, np.float32, np.float32), True),
        ("TF32_TF32_F32", False),
        (DotAlgorithm(jnp.bfloat16, jnp.bfloat16, np.float32), False),
        ("default", False),
    ],
)
def test_the_argument_takes_dot_algorithms_and_beats_the_setting(precision, is_exact):
    with jax.default_matmul_precision("default" if is_exact else "highest"):
        assert (reached_voxels(conv3d(VOLUME, KERNEL, precision=precision)) == 27) == is_exact


@pytest.mark.parametrize("name", OPS)
def test_every_op_takes_a_scan_as_stored(name):
    function, shapes = OPS[name]
    x, *rest = (np.round(100 * normal(shape)) for shape in shapes)
    expected = function(x, *rest)
    for stored in (np.int16(x), x.astype(">f8"), np.asfortranarray(x)):
        np.testing.assert_array_equal(function(stored, *rest), expected)


def masked_norm(x, scale, **options):
    def norm(x):
        return batch_norm_train(x, scale, mask=x > -1, axis_name="shards", **options)[0]

    return jax.vmap(norm, axis_name="shards")(x)


CASES = {**OPS, "masked": (masked_norm, [(2, 5, 3), (3,)])}


def derivatives(name, implementation, dtype):
    function, shapes = CASES[name]
    args = [jnp.asarray(normal(shape), dtype) for shape in shapes]
    gradient = jax.value_and_grad(
        lambda args: jnp.sin(function(*args, implementation=implementation)).sum()
    )
    return gradient, args


@pytest.mark.parametrize("name", CASES)
def test_strict_promotion_changes_no_program(name, either_implementation):
    gradient, args = derivatives(name, either_implementation, jnp.bfloat16)

    def program(promotion):
        with jax.numpy_dtype_promotion(promotion):
            traced = jax.jit(lambda args: jax.jvp(gradient, (args,), (args,))).trace(args)
            platforms = ("cpu", "cuda") if either_implementation == "xla" else ("cpu",)
            return traced.lower(lowering_platforms=platforms).as_text()

    assert program("strict") == program("standard")


def test_modules_under_strict_promotion():
    x, options = jnp.asarray(normal((2, 4, 4, 4, 2)), jnp.bfloat16), {"param_dtype": jnp.bfloat16}
    sizes = {
        "Conv3D": (2, 3),
        "ConvTranspose3D": (2, 3),
        "BatchNorm": (),
        "GroupNorm": (1,),
        "InstanceNorm": (),
    }

    def outputs(x):
        for name, size in sizes.items():
            for more in (options, {"dtype": jnp.bfloat16}):
                yield getattr(layerkit, name)(2, *size, **more, rngs=nnx.Rngs(0))(x)
                module = getattr(linen, name)(*(size or [False] * (name == "BatchNorm")), **more)
                variables = module.init(jax.random.key(0), x)
                yield module.apply(variables, x, mutable="batch_stats")[0]
        norm = layerkit.BatchNorm(2, unbiased_running_var=True, **options, rngs=nnx.Rngs(0))
        norm = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), norm)
        yield from (norm(x, mask=x > 0), norm(x, use_running_average=True))

    with jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(lambda x: list(outputs(x)), x)
        assert jax.eval_shape(lambda x: avg_pool3d(x.astype(jnp.int16), 2), x).dtype == jnp.float32
    assert {y.dtype for y in results} == {jnp.dtype(jnp.bfloat16)}


@pytest.mark.parametrize("name", CASES)
def test_debug_infs_and_nans_raise_no_false_alarm(name):
    """Outside `jit`, where JAX checks what each call returns."""
    gradient, args = derivatives(name, None, jnp.float32)
    with jax.debug_infs(True), jax.debug_nans(True):
        checked = gradient(args)
    assert_close(checked, gradient(args), 0)


def test_debug_infs_accepts_a_max_pool_that_runs_op_by_op():
    gradient, args = derivatives("max_pool3d", "xla", jnp.float32)
    with jax.debug_infs(True), jax.disable_jit():
        checked = gradient(args)
    assert_close(checked, jax.jit(gradient)(args))
