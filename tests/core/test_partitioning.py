"""The native kernels under `jit` over several devices.

`test_transformations.py` splits the batch of every op. These are the other ways to meet a mesh.
"""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from layerkit.conv3d import conv3d, conv3d_kernel_grad, max_pool3d
from layerkit.norm import batch_norm_train, group_norm
from tests.core.hlo import collectives, kernel_calls
from tests.recurrent import samples
from tests.support import assert_close, normal

X, KERNEL = normal((6, 4, 4, 4, 2), (3, 3, 3, 2, 4))
AXIS_TYPES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def block(x, kernel):
    y = group_norm(conv3d(x, kernel), num_groups=2)
    return jnp.sin(max_pool3d(batch_norm_train(y)[0], 2)).sum()


def on_mesh(function, args, specs, axis_type=AxisType.Auto):
    """Checks the results against those of one device, and returns the compiled program."""
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    split = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    expected = jax.jit(function)(*args)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        program = jax.jit(function).lower(*split).compile()
        assert_close(program(*split), expected, 1e-4)
    return program.as_text()


@AXIS_TYPES
def test_each_device_convolves_its_own_samples_and_one_sum_follows(axis_type):
    hlo = on_mesh(lambda x: conv3d_kernel_grad(x, x, 3), (X,), [P("data")], axis_type)
    assert kernel_calls(hlo) == ["conv_kernel_grad"]
    assert re.search(r"custom-call.*f32\[1,3,4,4,4,2\]", hlo)
    assert collectives(hlo) == {"all-reduce"}
    assert hlo.count(" all-reduce(") == 1


def mapped(x, kernel):
    return jax.vmap(lambda sample: block(sample[None], kernel))(x).sum()


def ensemble(x, kernel):
    return jax.vmap(lambda gain: block(x, kernel + gain))(jnp.arange(3.0) / 9).sum()


def scanned(x, kernel):
    step = jax.checkpoint(lambda total, gain: (total + block(x, kernel + gain), None))
    return jax.lax.scan(step, 0.0, jnp.arange(2.0) / 9)[0]


@AXIS_TYPES
def test_vmap_over_the_split_axis(axis_type):
    hlo = on_mesh(jax.grad(mapped, 1), (X, KERNEL), [P("data"), P()], axis_type)
    assert {"conv", "moments", "max_pool"} <= set(kernel_calls(hlo))
    assert collectives(hlo) == {"all-reduce"}


@AXIS_TYPES
@pytest.mark.parametrize("loss", [ensemble, scanned])
def test_under_transformations(loss, axis_type):
    hlo = on_mesh(jax.grad(loss, (0, 1)), (X, KERNEL), [P("data"), P()], axis_type)
    assert {"conv", "conv_kernel_grad", "moments", "max_pool"} <= set(kernel_calls(hlo))
    assert collectives(hlo) == {"all-reduce"}


@pytest.mark.parametrize(
    "specs",
    [(P(None, "data"), P()), (P(), P(None, None, None, None, "data")), (P(), P())],
    ids=["depth", "channels", "nothing"],
)
def test_other_splits_give_the_same_results(specs):
    on_mesh(jax.grad(block, (0, 1)), (X, KERNEL), specs)


def test_one_volume_split_in_space_is_not_gathered():
    hlo = on_mesh(conv3d, (X[:1], KERNEL), [P(None, "data"), P()])
    assert not kernel_calls(hlo)


@pytest.mark.parametrize("valid", [None, (3, 1), (0, 2), (0, 0)])
def test_batch_norm_merges_the_statistics_of_unequal_shards(valid):
    x = 3000 + X + 2 * np.arange(6, dtype=np.float32).reshape(6, 1, 1, 1, 1)
    mask = np.arange(3) < np.array(valid or (3, 3))[:, None]

    def statistics(x, mask):
        return batch_norm_train(x, mask=mask.reshape(6, 1, 1, 1, 1) if valid else None)[1:]

    assert kernel_calls(on_mesh(statistics, (x, mask), [P("data")] * 2)) == ["moments"]


@AXIS_TYPES
@pytest.mark.parametrize("is_manual", [False, True])
def test_a_split_batch_lowers_for_a_gpu(axis_type, is_manual):
    mesh, gradient = jax.make_mesh((2,), ("data",), (axis_type,)), jax.grad(block)
    if is_manual:
        gradient = jax.shard_map(gradient, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        traced = jax.jit(gradient).trace(jax.device_put(X, P("data")), KERNEL)
        assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@AXIS_TYPES
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_recurrent_layers(cell, axis_type):
    params, x = samples.random_inputs(cell, (), 1, 2, 3)[0], normal((4, 6, 2))

    def loss(params, x, flags):
        return jnp.sin(samples.layer(cell)(params, x, **flags)[0]).sum()

    args, specs = (params, x, samples.random_flags(4, 6)), [P(), P("data"), P("data")]
    hlo = on_mesh(jax.grad(loss, (0, 1)), args, specs, axis_type)
    assert kernel_calls(hlo) == ["recurrent_backward", "recurrent_forward"]
    assert collectives(hlo) == {"all-reduce"}


def test_an_empty_batch():
    on_mesh(jax.grad(block, (0, 1)), (X[:0], KERNEL), [P("data"), P()])


FOUR_DEVICES = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from tests.core.test_partitioning import *

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
mesh = jax.make_mesh((2, 2), ("outer", "inner"), (AxisType.Auto,) * 2)
x, gradient = X[:4], jax.grad(lambda x, kernel: jnp.sin(conv3d(x, kernel)).sum())
expected = gradient(x, KERNEL)
partly_manual = jax.shard_map(
    gradient, mesh=mesh, in_specs=(P("outer"), P()), out_specs=P("outer"), axis_names={"outer"}
)
for function, spec in [(gradient, P("inner")), (partly_manual, P(("outer", "inner")))]:
    for _ in range(2):
        jax.clear_caches()
        split = jax.device_put(x, jax.NamedSharding(mesh, spec))
        events.clear()
        program = jax.jit(function).lower(split, KERNEL).compile()
    assert "/jax/compilation_cache/cache_hits" in events
    assert kernel_calls(program.as_text()) and not collectives(program.as_text())
    assert_close(program(split, KERNEL), expected)
"""


def test_two_mesh_axes_and_the_persistent_cache(tmp_path):
    subprocess.run([sys.executable, "-c", FOUR_DEVICES, tmp_path], check=True, timeout=300)
