"""Functions that a careless rewrite would change, each with the value that it must keep."""

import copy
import dataclasses
import functools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.experimental import checkify, io_callback

from layerkit import accelerate
from layerkit.acceleration import report
from layerkit.norm import batch_norm_inference
from tests.acceleration.compare import assert_same, count, fused, lowered, replaced, with_gradients
from tests.support import assert_close, normal, torch

X, KERNEL, VECTOR = normal((2, 4, 4, 4), (3, 3, 4, 4), (1, 1, 1, 4))
SPACE = 0, 1, 2


def conv(x, kernel=KERNEL):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)


def assert_equal(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_a_window_sum_and_its_gradient_count_exactly():
    def sums(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 11, 11, 1))

    ones = np.ones((1, 21, 21, 1), np.float32)
    assert replaced(sums, ones) == ["average pool"]
    assert (accelerate(sums)(ones) == 121).all()
    assert jax.grad(lambda x: accelerate(sums)(x).sum())(ones)[0, 10, 10, 0] == 121


def shared_sum(x):
    total = x.sum(SPACE, keepdims=True)
    return total, jnp.sqrt(jnp.square(x - total / 121).mean(SPACE))


def beside_a_norm(statistic):
    return lambda x: (statistic(x), jax.nn.standardize(x, SPACE))


@pytest.mark.parametrize(
    "function",
    [
        shared_sum,
        beside_a_norm(lambda x: x.sum(SPACE)),
        beside_a_norm(lambda x: 2 * x.sum(SPACE)),
        beside_a_norm(lambda x: x.sum(SPACE) / 2),
        beside_a_norm(lambda x: (x * x).sum(SPACE)),
        beside_a_norm(lambda x: jnp.sqrt(jnp.square(x - 1).sum(SPACE))),
    ],
)
def test_a_sum_beside_a_norms_statistics_counts_exactly(function):
    # Channel c holds c ones.
    x = np.float32(np.arange(121).reshape(1, 11, 11, 1) < np.arange(122))
    assert ("norm statistics" in replaced(function, x)) == (function is not shared_sum)
    ours, expected = accelerate(function)(x), function(x)
    assert_equal(ours[0], expected[0])
    assert_close(ours[1], expected[1])


def with_a_constant(x):
    return conv(x), jnp.full(2, 2.0)


@pytest.mark.parametrize(
    "function",
    [
        with_a_constant,
        lambda x: lax.scan(lambda x, _: with_a_constant(x), x, length=2),
        lambda x: lax.cond(x.sum() > 0, with_a_constant, lambda x: with_a_constant(-x), x),
        lambda x: (*jax.checkpoint(with_a_constant)(x), jnp.full((2, 1), 3).T, jnp.ones(2, bool)),
    ],
)
def test_a_constant_result(function):
    assert_same(function, X)
    assert_equal(accelerate(function)(X)[1], function(X)[1])


def test_a_group_norm_of_a_broadcast():
    def function(x):
        y = jnp.broadcast_to(conv(x).max(3, keepdims=True), x.shape)
        y = jnp.moveaxis(y, 3, 1).reshape(2, 2, -1)
        return (y - y.mean(2, keepdims=True)) * lax.rsqrt(y.var(2, keepdims=True) + 0.1)

    assert_same(function, X)


def swapped(matrix):
    return lax.broadcast_in_dim(matrix, (1, 1, 4, 4), (3, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.broadcast_in_dim(conv(x), x.shape, (0, 1, 3, 2)) + VECTOR,
        lambda x: conv(x) * swapped(x[0, 0]) + VECTOR,
        lambda x: lax.reshape(conv(x), x.shape, (0, 3, 1, 2)) + VECTOR,
    ],
)
def test_a_broadcast_or_a_reshape_that_permutes(function):
    assert_same(function, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: lax.mul(x, s, out_dtype=jnp.float32) + VECTOR,
        lambda x, s: jnp.sqrt(
            lax.mul(x, x, out_dtype=jnp.float32).mean(SPACE) + x.astype(jnp.float32).mean(SPACE)
        ),
    ],
)
def test_a_product_in_a_wider_type(function):
    args = np.float16(300 + X), np.float16(300 + VECTOR)
    ours, expected = accelerate(function)(*args), function(*args)
    assert ours.dtype == expected.dtype
    assert_close(ours, expected, 1e-6)


def per_channel(*values):
    return np.float32(values).reshape(1, 1, 1, -1) * np.ones(VECTOR.shape, np.float32)


BASE = per_channel(0, 1, 2, 4)


@pytest.mark.parametrize("before", [lambda x: x, conv])
@pytest.mark.parametrize(
    "scaling",
    [
        lambda x, base: (x - base) * 100 / base,
        lambda x, base: (x - VECTOR) * (100 / base) + base,
        lambda x, base: (x * VECTOR + VECTOR) / base,
        lambda x, base: ((x - VECTOR) * lax.rsqrt(base + 1) + VECTOR) * base**-1,
        lambda x, base: (x - VECTOR) * lax.rsqrt(base),
    ],
)
def test_a_division_by_zero_is_infinite_and_not_nan(before, scaling):
    def function(x, base):
        return scaling(before(x), base)

    assert "norm scaling" in replaced(function, X, BASE)
    ours = accelerate(function)(X, BASE)
    assert np.isinf(ours[..., 0]).all()
    assert_close(ours, jax.jit(function)(X, BASE))


@pytest.mark.parametrize(
    ("function", "x", "a", "b", "expected"),
    [
        (lambda x, m, s: (x * 1 - 1024 - m) / s, 4024, 3000, 0.001, 0),
        (lambda x, m, s: (x * (s / s) - m) / s, 3000, 3000, 0.001, 0),
        (lambda x, a, b: (x - a - b) * b, 1e8, 1e8, 1, -1),
        (lambda x, a, b: x * b - a + b, 1e8, 1e8, 1, 1),
        (lambda x, a, b: (a - x + b) * b, 1e8, 1e8, 1, 1),
    ],
)
def test_shifts_that_cancel_exactly(function, x, a, b, expected):
    args = np.full(X.shape, x, np.float32), per_channel(a), per_channel(b)
    assert "norm scaling" in replaced(function, *args)
    assert (accelerate(function)(*args) == expected).all()


@pytest.mark.parametrize("size", [2.0**80, 2.0**-80])
def test_scales_whose_product_is_out_of_range(size):
    ours = accelerate(lambda x, a, b: (x - b) * a * a)(X / size, per_channel(size), per_channel(0))
    assert_equal(np.asarray(ours), X * size)


def test_a_scale_and_a_shift_after_a_norm_are_still_folded():
    def function(x, s):
        return conv(nn.relu((jax.nn.standardize(x, (1, 2)) * s + s) * (1 + s) - s))

    assert replaced(function, X, VECTOR) == ["norm statistics", "norm scaling", "convolution"]
    assert fused(function, X, VECTOR) == ["norm + relu + convolution"]
    assert_same(function, X, VECTOR)


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: nn.max_pool(y, (2, 2), (2, 2)),
        lambda y: -nn.pooling.min_pool(-y, (2, 2), (2, 2)),
        lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (2, 2, 2, 2)),
    ],
)
def test_a_pools_ties_after_its_axes_are_swapped(pool):
    def function(x):
        return pool(conv(x, np.eye(4, dtype=np.float32)[None, None]).swapaxes(1, 2))

    assert_same(function, np.float32(X > 0), tolerance=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("after", ["", " + sum + relu", " + norm + sum"])
def test_half_parts_of_a_concatenation_that_overflow_and_cancel(dtype, after):
    def function(a, b, kernel):
        y = conv(jnp.concatenate([a, b], -1), kernel)
        if "norm" in after:
            return batch_norm_inference(y, jnp.zeros(4), jnp.ones(4)) + a / 256
        return nn.relu(y + a / 256) if after else y

    a = np.full(X.shape, 256, dtype)
    kernel = np.full((1, 1, 8, 4), 256, dtype)
    kernel[..., 0, :] = 258
    args = a, -a, kernel
    assert fused(function, *args) == [f"concatenation + convolution{after}"]
    expected = function(*map(np.float32, args))
    assert_close(accelerate(function)(*args), expected, 2**-7)
    assert_close(jax.vjp(accelerate(function), *args)[0], expected, 2**-7)
    assert_close(jax.jvp(accelerate(function), args, args)[0], expected, 2**-7)
    mild = [each.astype(dtype) for each in (X, X[::-1], np.tile(KERNEL, (1, 1, 2, 1)))]
    ours, theirs = (jax.jit(with_gradients(f))(*mild) for f in (accelerate(function), function))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs, 2**-5)


def script(**members):
    """Functions that share globals of their own."""
    scope = {}
    for name, member in members.items():
        is_function = isinstance(member, types.FunctionType)
        scope[name] = types.FunctionType(member.__code__, scope) if is_function else member
    return scope


MODEL = FACTOR = helper = None


def by_statement(x):
    global FACTOR
    FACTOR = 3.0
    return helper(MODEL(x))


def by_dictionary(x):
    globals()["FACTOR"] = 3.0
    return helper(MODEL(x))


@pytest.mark.parametrize("function", [by_statement, by_dictionary])
def test_a_helper_sees_a_global_that_was_just_set(function):
    model = nnx.Conv(4, 4, (3, 3), rngs=nnx.Rngs(0))
    scope = script(MODEL=model, FACTOR=1.0, helper=lambda y: FACTOR * y, function=function)
    assert_close(accelerate(scope["function"])(X), 3 * model(X))
    assert (scope["FACTOR"], scope["MODEL"]) == (3.0, model)


def test_a_helper_that_two_functions_call_sees_the_updated_module():
    counter = nnx.BatchStat(jnp.zeros(()))

    def read():
        return counter[...]

    def add_one():
        counter[...] = read() + 1

    assert accelerate(lambda: (add_one(), read())[1])() == 1


def checked(x):
    y = conv(x)
    checkify.check(x.sum() > 0, "the sum is {}", x.sum())
    return y


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (checked, -np.ones_like(X)),
        (conv, X * np.inf),
        (checked, np.abs(X) * np.inf),
        (lambda x: jnp.log(conv(x)), X),
        (lambda x: (conv(x) - VECTOR) / BASE, X),
        (lambda x: nn.max_pool(nn.relu(jax.nn.standardize(conv(x), SPACE)), (2, 2)), X),
    ],
)
def test_checkify_finds_what_it_finds_without_accelerate(function, x):
    def message(function):
        return jax.jit(checkify.checkify(function, checkify.all_checks))(x)[0].get()

    assert message(accelerate(function)) == message(function)
    assert not count("convolution", lowered(checkify.checkify(accelerate(function)), x))


def test_a_check_without_checkify_raises_only_if_it_fails():
    assert_close(accelerate(checked)(np.abs(X)), conv(np.abs(X)))
    with pytest.raises(checkify.JaxRuntimeError, match="the sum is -128"):
        accelerate(checked)(-np.ones_like(X))


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_io_callback_under_vmap(in_a_loop):
    seen = []

    def record(y):
        seen.append(y)
        return 2 * y

    def step(x):
        return conv(io_callback(record, jax.ShapeDtypeStruct(x.shape, x.dtype), conv(x))) + x

    function = (lambda x: lax.map(step, x[None])[0]) if in_a_loop else step
    mapped, xs = jax.vmap(accelerate(function)), np.stack([X, -X])
    ours = jax.jit(mapped)(xs).block_until_ready()
    assert len(seen) == 2
    assert_close(ours, jax.vmap(function)(xs))
    assert not count("convolution", lowered(mapped, xs))


def test_a_mutable_array_under_vmap():
    def function(x, total):
        total[...] += conv(x)

    total = jax.new_ref(jnp.asarray(X[None]))
    jax.jit(jax.vmap(accelerate(function)))(X[None], total)
    assert_close(total[0], X + conv(X))


@jax.custom_vjp
def in_float64(x):
    with jax.enable_x64(True):
        return ((x.astype(jnp.float64) + 1e9) - 1e9 * jnp.ones((), jnp.float64)).astype(x.dtype)


def _in_float64_forward(x):
    with jax.enable_x64(True):
        return in_float64(x), 1e9 + jnp.square(x.astype(jnp.float64))


def _in_float64_backward(saved, dy):
    with jax.enable_x64(True):
        return (conv(dy) * lax.max(saved - 1e9, 0.0).astype(dy.dtype),)


in_float64.defvjp(_in_float64_forward, _in_float64_backward)


def with_wide_values(x):
    y = conv(x).swapaxes(1, 3)
    with jax.enable_x64(True):
        index = (y > 0).astype(jnp.int64) * 30000 * 1000003 + np.int64([[[[2**40]]]])
        remainder = (index.T % 1000).astype(jnp.float32)
        wide = lax.stop_gradient(y).astype(jnp.float64) + np.full((1, 4, 1, 1), 1e9 + 0.5)
        fraction = (nn.max_pool(wide, (2, 2)) % 1e9).astype(jnp.float32)
    return conv(in_float64(y)), remainder, jnp.minimum(fraction, 100)


def test_64_bit_values_under_a_local_enable_x64():
    assert_same(with_wide_values, X)
    assert_close(accelerate(with_wide_values)(X), with_wide_values(X))
    assert not count("convolution", lowered(with_gradients(accelerate(with_wide_values)), X))


def test_a_64_bit_result():
    def function(x):
        y = conv(x)
        with jax.enable_x64(True):
            return nn.relu(y.astype(jnp.float64) + 1e9) - 1e9, (x > 0).sum(dtype=jnp.int64) << 40

    ours, expected = accelerate(function)(X), function(X)
    assert [each.dtype for each in ours] == [np.float64, np.int64]
    assert_close(ours, expected)


def test_a_split_module_can_be_pickled():
    model = accelerate(nnx.Conv(4, 4, (3, 3), rngs=nnx.Rngs(0)))
    graph, state = pickle.loads(pickle.dumps(nnx.split(model)))
    restored = nnx.merge(graph, state)
    assert type(restored) is type(model)
    assert_equal(restored(X), model(X))


@dataclasses.dataclass
class Scaler:
    factor: float = 1.0
    _offset: float = 0.0

    def __call__(self, x):
        return self.factor * conv(x) + self._offset


@pytest.mark.parametrize("make", [Scaler, lambda: functools.update_wrapper(Scaler(), conv)])
def test_an_attribute_that_is_set_reaches_the_model(make):
    original = make()
    model = accelerate(original)
    model.factor, model._offset, model.note = 2.0, 1.0, "new"
    assert (original.factor, model._offset, original.note) == (2.0, 1.0, "new")
    del model.note
    assert not hasattr(original, "note")
    copy.copy(model).factor = 5.0
    assert_close(model(X), 2 * conv(X) + 1)


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: net.forward,
        lambda net: functools.partial(net.forward),
        lambda net: torch.no_grad()(net.forward),
    ],
)
def test_a_pytorch_module_is_refused(wrap):
    for function in (accelerate, report):
        with pytest.raises(TypeError, match=r"PyTorch's Linear.*layerkit\.interop\.from_torch"):
            function(wrap(torch.nn.Linear(4, 4)))


@pytest.mark.parametrize(
    "wrap", [lambda n: lambda x: n(x), lambda n: lambda x: n(x).tolist(), Holder]
)
@pytest.mark.parametrize("convert", [np.asarray, lambda x: torch.tensor(x)])
def test_a_function_that_calls_a_pytorch_module_is_refused(wrap, convert):
    with pytest.raises(TypeError, match=r"layerkit\.interop\.from_torch"):
        accelerate(wrap(torch.nn.Linear(4, 4)))(convert(X))


def test_a_function_may_read_a_pytorch_modules_weights():
    net = torch.nn.Linear(4, 4, bias=False)
    ours = accelerate(lambda x: x @ net.weight.detach().numpy().T)(X)
    assert_close(ours, net(torch.tensor(X)).detach())
