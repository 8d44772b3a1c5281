"""The sequence layers, `sliding_window` and `explain` on GPU and TPU, and through `jax.export`.

`core/test_transformations.py` does the same for the volume ops.
"""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import layerkit
from layerkit.conv3d import conv3d, max_pool3d, sliding_window
from layerkit.norm import batch_norm_train
from layerkit.recurrent import generate, ntm, unroll
from layerkit.relevance import explain
from tests.recurrent import samples
from tests.support import assert_close, normal

# Long enough for the native kernels to be the default.
SEQUENCES, FLAGS = normal((3, 6, 2)), samples.random_flags(3, 6)
KERNEL, VOLUMES = normal((3, 3, 3, 1, 2), (2, 4, 4, 6, 1))


def of_sequences(function, params):
    return lambda params, x: function(params, x, **FLAGS)[0], params, SEQUENCES


def stepper(weights):
    return lambda state, x_t: (jnp.tanh(state @ weights + x_t),) * 2


def unrolled(weights, x):
    return unroll(stepper(weights), x, x[:, 0], **FLAGS)[0]


def generated(weights, x):
    return generate(stepper(weights), x[:, 0], x[:, 1], length=3, feedback=lambda y, _: y)[0]


def in_patches(kernel, x):
    return sliding_window(lambda patches: conv3d(patches, kernel), x, 4)


def explained(kernel, x):
    return explain(lambda x: max_pool3d(conv3d(x, kernel), 2).sum((1, 2, 3)), x).relevance


CASES = {
    **{
        cell: of_sequences(samples.layer(cell), samples.random_inputs(cell, (), 1, 2, 3)[0])
        for cell in samples.CELLS
    },
    "ntm": of_sequences(ntm, samples.random_machine("dense", 2, reach=0)),
    "unroll": (unrolled, normal((2, 2)), SEQUENCES),
    "generate": (generated, normal((2, 2)), SEQUENCES),
    "sliding_window": (in_patches, KERNEL, VOLUMES),
    "explain": (explained, KERNEL, VOLUMES),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_need_no_cpu_call(name):
    function, *args = CASES[name]
    f = jax.jit(jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1)))
    traced = f.trace(*args)
    for platform in ("cuda", "tpu"):
        assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()
    exported = jax.export.export(f, platforms=("cpu", "cuda", "tpu"))(*args)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(*args), f(*args), 1e-4)


@pytest.mark.parametrize(
    ("name", "sizes", "shape"),
    [
        ("Conv3D", (1, 2, 3), "n, d, 4, 6, 1"),
        ("ConvTranspose3D", (1, 2, 3, 2), "n, 4, 4, 6, 1"),
        ("InstanceNorm", (1,), "n, 4, 4, 6, 1"),
        ("LSTM", (2, 3), "n, t, 2"),
        ("GRU", (2, 3), "n, t, 2"),
    ],
)
def test_an_exported_layer_serves_any_batch(name, sizes, shape):
    layer = getattr(layerkit, name)(*sizes, rngs=nnx.Rngs(0))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: layer(x)))(symbolic)
    x = VOLUMES if symbolic.ndim == 5 else SEQUENCES
    assert_close(exported.call(x), layer(x))


def test_options_that_read_a_size_take_a_symbolic_one():
    layer = layerkit.GRU(SEQUENCES.shape[-1], 3, rngs=nnx.Rngs(0))

    def run(x):
        y, _ = layer(x, layer.initial_state(x.shape[0]), truncate_gradient=2)
        return batch_norm_train(y)[0], batch_norm_train(y, mask=y[:, :1] > 0)[0]

    shape = jax.export.symbolic_shape(f"n, t, {SEQUENCES.shape[-1]}")
    exported = jax.export.export(jax.jit(run))(jax.ShapeDtypeStruct(shape, jnp.float32))
    assert_close(exported.call(SEQUENCES), run(SEQUENCES), 1e-4)
