"""`sliding_window` against a loop in NumPy, and against MONAI."""

import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import layerkit
from layerkit._patches import blending
from layerkit.acceleration import accelerate
from layerkit.conv3d import sliding_window
from layerkit.interop import from_torch
from tests.conv3d.oracles import triples
from tests.support import assert_close, normal, torch

X = normal((2, 9, 6, 7, 2))


def sees_its_patch(patches):
    """Every output depends on where the patch lies, so any misplaced one shows."""
    return patches[..., :1] * patches.mean((1, 2, 3), keepdims=True) + patches.cumsum(2)


def looped(x, window, overlap, blending):
    size = x.shape[1:4]
    lacking = np.maximum(np.subtract(window, size), 0)
    x = np.pad(x, [(0, 0), *zip(lacking // 2, lacking - lacking // 2, strict=True), (0, 0)])
    starts = []
    for room, length in zip(np.subtract(x.shape[1:4], window), window, strict=True):
        count = int(np.ceil(room / max(int(length * (1 - overlap)), 1)))
        starts.append([round(i * (room / max(count, 1))) for i in range(count + 1)])
    offsets = np.moveaxis(np.indices(window), 0, -1) - (np.array(window) - 1) / 2
    weight = np.exp(-32 * np.sum((offsets / window) ** 2, -1, keepdims=True))
    weight = weight if blending == "gaussian" else np.ones_like(weight)
    total, norm = np.zeros(x.shape), np.zeros(x.shape)
    for corner in itertools.product(*starts):
        box = slice(None), *(slice(at, at + n) for at, n in zip(corner, window, strict=True))
        total[box] += weight * sees_its_patch(x[box])
        norm[box] += weight
    kept = (slice(at, at + n) for at, n in zip(lacking // 2, size, strict=True))
    return (total / norm)[:, *kept]


@settings(max_examples=10)
@given(
    size=triples(1, 11),
    window=triples(1, 6),
    overlap=st.sampled_from([0, 0.25, 0.5, 0.75]),
    batch_size=st.integers(1, 7),
    blending=st.sampled_from(["gaussian", "constant"]),
)
def test_matches_a_loop(size, window, overlap, batch_size, blending):
    x, options = normal((2, *size, 2)), {"overlap": overlap, "blending": blending}
    actual = sliding_window(sees_its_patch, x, window, batch_size=batch_size, **options)
    assert_close(actual, looped(x, window, **options))


@settings(max_examples=5)
@given(
    axes=st.lists(
        st.tuples(st.integers(1, 14), st.integers(1, 10), st.sampled_from([0, 0.25, 0.5, 0.8])),
        min_size=1,
        max_size=3,
    ),
    blending=st.sampled_from(["gaussian", "constant"]),
    channels_first=st.booleans(),
)
@example([(19, 8, 0.25), (5, 8, 0.5), (14, 10, 0.8)], "gaussian", True)
@example([(21, 8, 0.5), (13, 6, 0.25)], "gaussian", False)
def test_matches_monai(axes, blending, channels_first):
    inferers = pytest.importorskip("monai.inferers")
    size, window, overlap = zip(*axes, strict=True)
    x = normal((2, 2, *size))

    def model(patches):
        return patches[:, :1].cumsum(2) * patches[:, 1:].cumsum(-1)

    expected = inferers.sliding_window_inference(
        torch.tensor(x), window, 3, model, overlap, blending
    ).numpy()
    options = {"overlap": overlap, "blending": blending, "batch_size": 3, "convention": "monai"}
    if channels_first:
        actual = sliding_window(model, x, window, channels_first=True, **options)
    else:
        actual = sliding_window(
            lambda p: jnp.moveaxis(model(jnp.moveaxis(p, -1, 1)), 1, -1),
            np.moveaxis(x, 1, -1),
            window,
            **options,
        )
        expected = np.moveaxis(expected, 1, -1)
    assert_close(actual, expected, 1e-5)


def test_a_model_from_pytorch_with_and_without_dropout():
    inferers = pytest.importorskip("monai.inferers")
    torch.manual_seed(0)
    source = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3, padding=1), torch.nn.Dropout()).eval()
    x = normal((1, 2, 9, 7))
    model = from_torch(source, torch.zeros(2, 2, 4, 4))
    expected = inferers.sliding_window_inference(torch.tensor(x), 4, 2, source, 0.5, "gaussian")

    def run():
        return sliding_window(
            model, x, (4, 4), batch_size=2, convention="monai", channels_first=True
        )

    assert_close(run(), expected.detach().numpy(), 1e-5)
    model.train()
    assert not np.allclose(run(), run())


def test_an_image_is_a_volume_of_depth_one():
    def model(patches):
        return jnp.moveaxis(sees_its_patch(jnp.moveaxis(patches, 1, -1)[:, None])[:, 0], -1, 1)

    actual = sliding_window(model, np.moveaxis(X[0, 0], -1, 0), (4, 3), channels_first=True)
    assert_close(np.moveaxis(actual, 0, -1), looped(X[:1, :1], (1, 4, 3), 0.5, "gaussian")[0, 0])


def test_monais_weights_sum_to_one_under_grad_and_strict_promotion():
    def total(x):
        return sliding_window(lambda p: 2 * p, x, 4, convention="monai").sum()

    with jax.numpy_dtype_promotion("strict"):
        gradient = jax.jit(jax.grad(total))(X.astype(jnp.bfloat16))
    assert_close(gradient, np.full_like(X, 2), 2e-2)


def test_transformations():
    def loss(x):
        return jnp.sum(sliding_window(sees_its_patch, x, 4, batch_size=5) ** 2)

    def exact(x):
        return np.sum(looped(x, (4, 4, 4), 0.5, "gaussian") ** 2)

    step = 1e-4 * normal(X.shape, seed=1, dtype=np.float64)
    values, gradient = jax.jit(jax.vmap(jax.value_and_grad(loss)))(X)
    assert_close(values.sum(), exact(X))
    assert_close(np.vdot(gradient, step), (exact(X + step) - exact(X - step)) / 2, 1e-4)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    assert_close(jax.jit(jax.shard_map(lambda x: loss(x)[None], mesh=mesh, **specs))(X), values)


def test_a_module_compiles_once_for_all_volumes_and_weights():
    traces = []

    class Counted(layerkit.Conv3D):
        def __call__(self, x):
            traces.append(x.shape)
            return super().__call__(x)

    model = Counted(2, 3, 1, use_bias=False, rngs=nnx.Rngs(0))
    for x in (X, X[0, :5, :3]):
        model.kernel[...] += 1
        assert_close(sliding_window(model, x, 4, batch_size=3), x @ model.kernel[0, 0, 0])
    assert traces == [(3, 4, 4, 4, 2)]


def test_a_function_is_traced_once_and_sees_new_weights():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    chex.clear_trace_counter()
    predict = chex.assert_max_traces(lambda patches: model(patches), n=2)
    for _ in range(2):
        model.bias[...] += 1
        assert_close(sliding_window(predict, X, 4), model(X))


def test_equinox_model():
    model = eqx.nn.Sequential([eqx.nn.Lambda(jnp.tanh), eqx.nn.Lambda(eqx.nn.PReLU(0.5))])
    with jax.numpy_rank_promotion("allow"):
        assert_close(sliding_window(model, X, 4), model(X))


def test_memory_is_that_of_one_batch():
    def scratch(size):
        def run(x):
            return sliding_window(lambda p: jnp.sort(p * jnp.ones((1, 1, 1, 1, 64)))[..., :1], x, 8)

        lowered = jax.jit(run).lower(jax.ShapeDtypeStruct((size, size, size, 1), np.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(64) < 4 * 64**3 + 4 * (4 * 8**3 * 64)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_types_and_empty_batches(transform):
    run = transform(lambda x: sliding_window(lambda p: p.astype(jnp.bfloat16), x, 4))
    y = run(np.int16(X * 20))
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(y), np.int16(X * 20))
    assert run(X[:0]).shape == X[:0].shape


def in_training():
    return layerkit.BatchNorm(2, rngs=nnx.Rngs(0))


ERRORS = {
    r"training mode.*eval\(\)": lambda: sliding_window(in_training(), X, 4),
    r"overlap is 1": lambda: sliding_window(jnp.tanh, X, 4, overlap=1),
    r"overlap must be from 0.0 to 1.0, got 50": lambda: sliding_window(jnp.tanh, X, 4, overlap=50),
    r"need 83,453,453 patches.*limit is 1,000,000": lambda: jax.eval_shape(
        lambda x: sliding_window(jnp.tanh, x, 64, overlap=0.99),
        jax.ShapeDtypeStruct((500, 500, 500, 1), np.float32),
    ),
    r"overlap has 2 entries": lambda: sliding_window(jnp.tanh, X, 4, overlap=(0.5, 0.5)),
    r"window has 4 entries": lambda: sliding_window(jnp.tanh, X, (4, 4, 4, 2)),
    r"unknown convention": lambda: sliding_window(jnp.tanh, X, 4, convention="torch"),
    r"\(\*batch, C, T\)": lambda: sliding_window(jnp.tanh, X.ravel(), [4], channels_first=True),
    r"unknown blending 'hann'": lambda: sliding_window(jnp.tanh, X, 4, blending="hann"),
    r"callable.*\(model, x, window\)": lambda: sliding_window(X, X, 4),
    r"argmax after blending": lambda: sliding_window(lambda p: p.argmax(-1), X, 4),
    r"one array.*lambda": lambda: sliding_window(lambda p: (p, p), X, 4),
    r"\(1, 4, 4, 4, 2\) to \(1, 2, 4, 4, 2\)": lambda: sliding_window(lambda p: p[:, :2], X, 4),
    r"x\[\.\.\., None\]": lambda: sliding_window(jnp.tanh, X[0, ..., 0], 4),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


def test_training_mode_behind_a_function_is_named():
    model = in_training()
    with pytest.raises(ValueError, match=r"training mode.*eval\(\)"):
        sliding_window(lambda patches: model(patches), X, 4)


class Transformed(nnx.Module):
    """Calls its layers through an NNX transformation, which writes all their arrays back."""

    def __init__(self, transform):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(
            nnx.Linear(2, 2, rngs=rngs), in_training(), nnx.Dropout(0.5, rngs=rngs)
        )
        self.transform = transform

    def __call__(self, x):
        return self.transform(lambda layers, x: layers(x))(self.layers, x)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda p: model(p)])
def test_an_accelerated_model(wrap):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(2, 2, (1, 1, 1), rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    fast, twin = accelerate(wrap(model)), nnx.clone(model)
    for mode in (nnx.Module.train, nnx.Module.eval):
        mode(model)
        mode(twin)
        assert_close(sliding_window(fast, X, 6), sliding_window(twin, X, 6))
        assert model.layers[1].rngs.count[...] == 2 * 2 * 2


@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda p: model(p)])
def test_nnx_transformations_inside_the_model(transform, wrap):
    model = Transformed(transform)
    with pytest.raises(ValueError, match=r"training mode.*eval\(\)"):
        sliding_window(wrap(model), X, 4)
    model.eval()
    assert_close(sliding_window(wrap(model), X, 4), model(X))
    dropout = model.layers.layers[-1]
    dropout.train()
    sliding_window(wrap(model), X, 4)
    assert dropout.rngs.count[...] == 2 * 4 * 2 * 3


def test_dropout_draws_for_each_patch_as_a_loop_would():
    x = np.ones((5 * 32, 1), np.float32)
    looping, direct, wrapped, traced = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(4))
    rngs = nnx.clone(looping.rngs)

    def run(model):
        return sliding_window(model, x, (32,), overlap=0, batch_size=2).reshape(5, 32)

    def with_a_key(patches):
        return eqx.nn.Dropout(0.5)(patches, key=rngs())

    for _ in range(2):
        expected = np.concatenate([looping(np.ones((2, 32, 1))) for _ in range(3)])[:5, :, 0]
        assert len(np.unique(expected, axis=0)) == 5
        results = run(direct), run(lambda p: wrapped(p)), nnx.jit(run)(traced), run(with_a_key)
        assert_close(results, [expected] * 4, 0)


def test_the_volume_is_summed_in_place(monkeypatch):
    addresses, add = [], blending.add

    def recording(*args):
        total = add(*args)
        addresses.append(total.unsafe_buffer_pointer())
        return total

    monkeypatch.setattr(blending, "add", recording)
    result = sliding_window(jnp.tanh, X[0], (4, 8, 4))
    assert set(addresses) == {result.unsafe_buffer_pointer()}


def test_weights_that_differ_by_device():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    kernels = normal((2, 2, 3))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("model"), out_specs=jax.P("model"))
    def ensemble(kernel):
        return sliding_window(lambda p: p @ kernel[0], X, 4)[None]

    assert_close(ensemble(kernels), np.stack([X @ kernel for kernel in kernels]))


def test_symbolic_sizes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 4, 1"), np.float32)
    with pytest.raises(ValueError, match=r"symbolic shape \(n, 4, 4, 4, 1\).*fixed sizes"):
        jax.eval_shape(lambda x: sliding_window(jnp.tanh, x, 4), x)
