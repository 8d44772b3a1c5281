"""How the native kernels are chosen, loaded and threaded."""

import mmap
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit._core import dispatch, native
from layerkit.conv3d import conv3d, conv3d_kernel_grad, conv_transpose3d, max_pool3d
from layerkit.norm import batch_norm_train
from tests.support import ROOT, assert_close, normal

X, KERNEL = normal((1, 4, 4, 4, 2), (3, 3, 3, 2, 2))


def lowered(function, platform="cpu", **options):
    traced = jax.jit(lambda x, kernel: function(x, kernel, **options)).trace(X, KERNEL)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *args], env=os.environ | environment, check=True, timeout=300,
        stdout=subprocess.PIPE, text=True,
    ).stdout  # fmt: skip


def test_the_best_kernels_are_the_default():
    assert f"layerkit_{native.instruction_sets()[0]}" in lowered(conv3d)


def test_each_instruction_set_can_be_chosen(instruction_set):
    assert f"layerkit_{instruction_set}" in lowered(conv3d)


def test_a_library_needs_every_feature_that_it_is_compiled_for(monkeypatch):
    libraries = re.findall(r"add_kernels\((\w+) (-m.*)\)", (ROOT / "CMakeLists.txt").read_text())
    compiled = {name: re.findall(r"-m(\w+)", flags) for name, flags in libraries}
    assert "f16c" in compiled["avx2"]
    for missing in {"none"}.union(*compiled.values()):
        monkeypatch.setattr(native, "_cpu_has", missing.__ne__)
        able = {name for name, features in compiled.items() if missing not in features}
        assert set(native.instruction_sets()) == able | {"baseline"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_cpu_has_the_features_that_linux_reports():
    with open("/proc/cpuinfo") as file:
        reported = file.read().split()
    for feature in native._FEATURES["avx512"]:
        assert native._cpu_has(feature) == (feature in reported), feature


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        ("moments", {}, "group_size is missing"),
        ("activate", {"activation": "mish"}, r"activation is 'mish', and not one of .*gelu_tanh"),
        ("activate", {"activation": 1}, "activation is not a string"),
        ("activate", {"activaton": "silu"}, r"activaton is not one of \(activation, "),
        ("conv", {"input_activation": "mish"}, "input_activation is 'mish'"),
        ("conv", {"has_residuals": True}, "has_residuals is not one of .*has_residual"),
        (
            "recurrent_forward",
            {"cell": "mgu", "both_directions": 0},
            "cell is 'mgu', and not one of .*lstm",
        ),
        ("conv_plan", {"of": "pool"}, "of is 'pool', and not one of .*conv_kernel_grad"),
    ],
)
def test_a_kernel_refuses_options_that_it_does_not_know(kernel, options, message):
    x = np.ones((1,) * (5 if kernel == "conv" else 3), np.float32)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2
    with pytest.raises(Exception, match=f"{kernel} failed: the option {message}"):
        jax.block_until_ready(native.load().call(kernel, results, *[x] * 4, options=options))


def test_derivatives_of_every_order_are_native():
    def curvature(x, kernel):
        gradient = jax.grad(
            lambda k: jnp.sum(jax.grad(lambda x: jnp.sum(conv3d(x, k) ** 3))(x) ** 2)
        )
        return jax.jvp(gradient, (kernel,), (kernel,))

    assert "stablehlo.convolution" not in lowered(curvature)


def test_environment_changes_the_default_only(monkeypatch):
    monkeypatch.setenv("LAYERKIT_IMPLEMENTATION", "xla")
    assert "custom_call" not in lowered(conv3d)
    assert "custom_call" in lowered(conv3d, implementation="native")


@pytest.mark.parametrize("name", ["LAYERKIT_IMPLEMENTATION", "LAYERKIT_INSTRUCTION_SET"])
def test_bad_environment_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(ValueError, match=f"{name} is 'fast'"):
        conv3d(X, KERNEL)


def test_native_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match=r"CPU only.*implementation=None"):
        lowered(conv3d, "cuda", implementation="native")
    with jax.enable_x64(True), pytest.raises(ValueError, match="cannot hold float64"):
        conv3d(np.float64(X), KERNEL, implementation="native")


def test_without_kernels_plain_jax_serves_and_warns_once(monkeypatch):
    def missing(_):
        raise native.UnavailableError("no compiler")

    monkeypatch.setattr(native, "load", missing)
    dispatch._warn_once.cache_clear()
    x = normal((1, 3, 5, 7, 2))
    with pytest.warns(RuntimeWarning, match="plain JAX.*no compiler") as caught:
        y = jax.jit(lambda x: max_pool3d(conv3d(x, KERNEL), 1))(x)
    assert len(caught) == 1
    assert_close(y, conv3d(x, KERNEL, implementation="xla"))
    with pytest.raises(ValueError, match="cannot serve: no compiler"):
        conv3d(x, KERNEL, implementation="native")


def test_runs_with_jit_disabled():
    with jax.disable_jit():
        gradient = jax.grad(lambda x: conv3d(x, KERNEL).sum())(X)
    assert_close(gradient, conv_transpose3d(np.ones_like(X), KERNEL))


def test_same_bits_on_any_number_of_threads():
    """Also shows that branches which start on pool threads do not deadlock."""
    digests = {python("-m", "tests.core.branches", PJRT_NPROC=n) for n in ("1", "2", "64")}
    assert len(digests) == 1
    assert len(digests.pop().split()) == 1


def test_main_reports_the_kernels():
    assert f"native, {native.instruction_sets()[0]}" in python("-m", "layerkit")


def test_torch_is_never_imported():
    code = "import sys, layerkit, layerkit.linen; print('torch' in sys.modules)"
    assert python("-c", code).strip() == "False"


@pytest.mark.slow
def test_array_of_more_than_4_gib():
    size, channels = 410, 16
    # Pages that are only read take no memory, and no time to fill.
    pages = mmap.mmap(-1, 4 * size**3 * channels, mmap.MAP_PRIVATE)
    volume = np.frombuffer(pages, np.float32).reshape(1, size, size, size, channels)
    volume[0, -1, -1, -1] = 1
    x = jnp.from_dlpack(volume)
    assert x.nbytes > 2**32
    kernel, corner = normal((2, 2, 2, channels, 1)), (0, -1, -1, -1)
    options = {"strides": 2, "implementation": "native"}

    y = conv3d(x, kernel, **options)
    assert_close((y[corner][0], jnp.count_nonzero(y)), (kernel[1, 1, 1].sum(), np.array(1)))
    assert_close(conv3d_kernel_grad(x, y, 2, **options)[1, 1, 1], np.full((channels, 1), y[corner]))
    mean = jax.jit(lambda x: batch_norm_train(x, implementation="native")[1])(x)
    assert_close(mean, np.full(channels, size**-3.0))
    pooled, pullback = jax.vjp(lambda x: max_pool3d(x, 2, **options), x)
    np.testing.assert_array_equal(pullback(pooled)[0][corner], 1)
    assert_close(conv_transpose3d(y, kernel, **options)[corner], kernel[1, 1, 1] @ y[corner])
