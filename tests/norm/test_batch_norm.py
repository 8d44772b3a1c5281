"""Batch norm against stored values, PyTorch and NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from layerkit.norm import batch_norm_inference, batch_norm_train
from tests.conv3d.oracles import channels_first, channels_last, torch_output_and_gradients
from tests.support import F, assert_close, normal, output_and_gradients, reference_cases, torch


@pytest.mark.parametrize("case", reference_cases("batch_norm"))
def test_matches_theano_to_second_order(case, implementation):
    options = {"reduction_axes": case["axes"], "epsilon": case["epsilon"]}
    norm = functools.partial(batch_norm_train, **options, implementation=implementation)

    def first_order(x, scale, cotangent):
        return jax.vjp(lambda *args: norm(*args)[0], x, scale, case["bias"])[1](cotangent)

    def pick(*names):
        return tuple(case[name] for name in names)

    assert_close(jax.jit(norm)(*pick("x", "scale", "bias")), pick("y", "mean", "var"))
    assert_close(
        output_and_gradients(first_order, pick("x", "scale", "cotangent"), pick("u", "v", "w")),
        pick("grad_x", "grad_scale", "grad_bias", "grad2_x", "grad2_scale", "grad2_cotangent"),
    )


@given(
    batch=st.lists(st.integers(3, 23), min_size=1, max_size=3),
    channels=st.sampled_from([1, 3, 8, 24, 127, 128, 301]),
)
def test_matches_torch(batch, channels, implementation):
    *inputs, cotangent = normal((*batch, channels), channels, channels, (*batch, channels))

    def theirs(x, scale, bias):
        return channels_last(F.batch_norm(channels_first(x), None, None, scale, bias, True))

    actual = output_and_gradients(
        lambda *args: batch_norm_train(*args, implementation=implementation)[0], inputs, cotangent
    )
    assert_close(actual, torch_output_and_gradients(theirs, inputs, cotangent))


@pytest.mark.parametrize("axes", [(), (1,), (1, 2), (2,), (3,), (2, 3), (1, 3), (0, 2)])
def test_any_axes_match_plain_jax(axes, implementation):
    x, cotangent = normal((2, 3, 7, 5), (2, 3, 7, 5))

    def plain(x):
        return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 0.1)

    def ours(x):
        options = {"reduction_axes": axes, "epsilon": 0.1, "implementation": implementation}
        return batch_norm_train(x, **options)[0]

    actual, expected = (output_and_gradients(f, [x], cotangent) for f in (ours, plain))
    np.testing.assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), atol=1e-5)


def test_inference_matches_torch():
    x, mean, var, scale, bias, cotangent = normal((4, 3, 5), 3, 3, 3, 3, (4, 3, 5))
    inputs = [x, mean, var**2, scale, bias]

    def theirs(x, *vectors):
        mean, var, scale, bias = (vector[:, None] for vector in vectors)
        return (x - mean) / torch.sqrt(var + 0.01) * scale + bias

    ours = functools.partial(batch_norm_inference, reduction_axes=(0, -1), epsilon=0.01)
    expected = torch_output_and_gradients(theirs, inputs, cotangent)
    assert_close(output_and_gradients(ours, inputs, cotangent), expected)


@pytest.mark.parametrize("channels", [1, 5, 32])
def test_variance_beside_a_large_mean(channels, implementation):
    x = 3000 + normal((2, 48, 48, 48, channels))
    _, mean, var = batch_norm_train(x, implementation=implementation)
    np.testing.assert_allclose(mean, x.mean((0, 1, 2, 3), np.float64), rtol=1e-6)
    np.testing.assert_allclose(var, x.var((0, 1, 2, 3), np.float64), rtol=1e-3)


def test_float16_does_not_overflow(either_implementation):
    x = np.float16(400 + 300 * normal((4096, 3)))
    norm = functools.partial(batch_norm_train, implementation=either_implementation)
    y, mean, var = norm(x)
    assert (y.dtype, mean.dtype, var.dtype) == (np.float16, np.float32, np.float32)
    assert_close((y, mean, var), norm(np.float32(x)), 1e-3)
    gradient = jax.grad(lambda x: jnp.sin(norm(x)[0]).sum(dtype=np.float32))
    assert_close(gradient(x), gradient(np.float32(x)), 1e-2)


def test_integers_are_promoted():
    x = np.int16(100 * normal((9, 2)))
    assert_close(batch_norm_train(x), batch_norm_train(np.float32(x)), 0)


@pytest.mark.parametrize("hidden", [7.0, np.nan, np.inf])
def test_hidden_entries_reach_nothing_else(hidden, implementation):
    x, scale, bias = normal((70, 3), 3, 3)
    keep = normal(70, seed=1) > -0.5
    x[~keep] = hidden

    def results(x, mask):
        def loss(x, scale, bias):
            y, mean, var = batch_norm_train(
                x, scale, bias, mask=mask, implementation=implementation
            )
            return jnp.sum(y**3) + jnp.sum(mean * var), (y, mean, var)

        def penalty(scale):
            gradients, outputs = jax.grad(loss, (0, 1, 2), has_aux=True)(x, scale, bias)
            return jnp.sum(gradients[1] ** 2), (*outputs, *gradients)

        second, (y, mean, var, dx, dscale, dbias) = jax.jit(jax.grad(penalty, has_aux=True))(scale)
        return y, dx, (mean, var, dscale, dbias, second)

    y, dx, shared = results(x, keep[:, None])
    assert_close((y[keep], dx[keep], shared), results(x[keep], None))
    gain = scale / np.sqrt(shared[1] + 1e-5)
    expected = (hidden - shared[0]) * gain + bias
    assert_close((y[~keep][0], dx[~keep][0]), (expected, 3 * expected**2 * gain))


def test_mask_for_each_entry(implementation):
    x, noise = normal((37, 5, 11), (37, 1, 11))
    _, mean, var = batch_norm_train(x, mask=np.int8(noise > 0), implementation=implementation)
    assert_close((mean, var), (x.mean((0, 1), where=noise > 0), x.var((0, 1), where=noise > 0)))


def test_a_float_mask_is_refused():
    """An additive one would be read inverted, and weights as if they were all one."""
    with pytest.raises(TypeError, match=r"mask must be booleans.*`mask != 0`.*`mask >= 0`"):
        batch_norm_train(np.ones((2, 3)), mask=np.array([[0], [-np.inf]]))


@pytest.mark.parametrize(("rows", "mask"), [(5, False), (0, None)])
def test_nothing_visible_stays_finite(rows, mask, either_implementation):
    norm = functools.partial(batch_norm_train, mask=mask, implementation=either_implementation)
    x, scale = normal((rows, 3), 3)
    results = output_and_gradients(norm, [x, scale], (x, scale, scale))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize("how", ["vmap", "shard_map", "unchecked shard_map"])
@pytest.mark.parametrize("valid", [(6, 2), (4, 0)])
def test_shards_weigh_by_their_counts(how, valid, either_implementation):
    x, scale, bias, cotangent = normal((2, 6, 3), 3, 3, (2, 6, 3))
    x[1] += 10
    mask = (np.arange(6) < np.array(valid)[:, None])[..., None]

    def norm(x, mask, scale, bias, axis_name="shards"):
        options = {"mask": mask, "axis_name": axis_name, "implementation": either_implementation}
        return batch_norm_train(x, scale, bias, **options)

    if how == "vmap":
        sharded = jax.vmap(norm, (0, 0, None, None), (0, None, None), "shards")
    else:
        sharded = jax.shard_map(
            norm,
            mesh=jax.make_mesh((2,), ("shards",), (AxisType.Auto,)),
            in_specs=(P("shards"), P("shards"), P(), P()),
            out_specs=(P("shards"), P(), P()),
            check_vma=how == "shard_map",
        )
    actual, expected = (
        output_and_gradients(
            lambda x, *rest, f=f: f(x, mask, *rest), [x, scale, bias], (cotangent, scale, bias)
        )
        for f in (sharded, functools.partial(norm, axis_name=None))
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": np.ones(3)}, r"scale has shape \(3,\).*needs \(5,\).*channels-last"),
        ({"mask": np.ones((2, 3, 4))}, r"mask of shape \(2, 3, 4\).*\(2, 3, 4, 5\).*None\]"),
        ({"reduction_axes": (0, -4)}, r"reduction_axes is \(0, -4\).*distinct"),
        ({"reduction_axes": 4}, r"reduction_axes is 4.*from -4 to 3"),
        ({"epsilon": -1}, r"epsilon must be from 0.0.*got -1"),
        ({"axis_name": "batch"}, r"axis_name 'batch' is not bound.*shard_map"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        batch_norm_train(np.ones((2, 3, 4, 5)), **options)
