"""The treatment of each operation that has no kernel, and what folds into those that do."""

import cProfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import layerkit
from layerkit.conv3d import max_pool3d, max_unpool3d
from layerkit.relevance import Epsilon, Gamma, ZPlus, explain
from tests.relevance import oracles
from tests.relevance.oracles import explained, kinds, stabilize
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

X, START, KERNEL, BIAS, SCALE, SHIFT = normal(
    (3, 4), (3, 4), (4, 4), (1, 4), (1, 4), (1, 4), dtype=float
)
SCALE[0, :2] = -1.5, 0.5


def relevance_of(model, x=X, start=START, **options):
    return explained(model, x, output_relevance=start, **options).relevance


@pytest.mark.parametrize(
    "function",
    [
        *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.elu, jax.nn.selu, jax.nn.celu),
        *(jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.mish, jax.nn.soft_sign, jnp.tanh),
        *(jax.nn.hard_tanh, jax.nn.hard_swish, jax.nn.hard_sigmoid, jax.nn.log_sigmoid),
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x * jax.nn.sigmoid(1.702 * x),
        lambda x: jnp.where(x > 0.5, x, SCALE * x + 1),
        lambda x: x + jnp.sin(SCALE * x) ** 2 / SCALE,
        lambda x: jnp.clip(x, -1, 1) * (x != 0),
        lambda x: jnp.log(1 + jnp.exp(x)),
        lambda x: 0.5 * jnp.tanh(x) + 0.5,
    ],
)
def test_an_elementwise_function_is_one_activation(function):
    # The sine keeps a softplus or a sigmoid from being the last layer, which is left out.
    result = explained(
        lambda x: jnp.sin(function(x @ KERNEL + BIAS)), X, output_relevance=START, rules=ZPlus()
    )
    assert kinds(result) == ["dense", "activation"]
    assert_close(result.relevance, oracles.z_plus_rule(X, KERNEL, BIAS[0], START), 1e-9)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x @ KERNEL + BIAS) * SCALE + SHIFT,
        lambda x: SHIFT - (-BIAS - x @ KERNEL) / (1 / SCALE),
        lambda x: ((KERNEL.T @ x.T + BIAS.T) * SCALE.T).T + SHIFT,
        lambda x: ((x @ KERNEL + BIAS).T * SCALE.T + SHIFT.T).T,
        lambda x: jax.vmap(lambda row: (KERNEL.T @ row + BIAS[0]) * SCALE[0] + SHIFT[0])(x),
        lambda x: (
            ((x @ KERNEL + BIAS).reshape(3, 2, 2) * SCALE.reshape(1, 2, 2)).reshape(3, 4) + SHIFT
        ),
        lambda x: (
            -(
                jnp.einsum("ni,bai->nab", x, KERNEL.T.reshape(2, 2, 4).swapaxes(0, 1)).reshape(3, 4)
                + BIAS
            )
            * -SCALE
            + SHIFT
        ),
    ],
)
def test_a_negative_scale_is_folded_before_the_rule_takes_signs(model):
    result = explained(model, X, output_relevance=START, rules=ZPlus())
    assert kinds(result) == ["dense"]
    expected = oracles.z_plus_rule(X, KERNEL * SCALE, (BIAS * SCALE + SHIFT)[0], START)
    assert_close(result.relevance, expected, 1e-9)


@pytest.mark.parametrize(
    "scale",
    [lambda z: z * START[None], lambda z: (z.reshape(12) * START.reshape(12)).reshape(1, 3, 4)],
)
def test_a_scale_that_varies_by_position_passes_through(scale):
    model, start = lambda x: scale(x @ KERNEL + BIAS[None]), START[None]
    result = relevance_of(model, X[None], start, rules=ZPlus())
    assert_close(result[0], oracles.z_plus_rule(X, KERNEL, BIAS[0], START), 1e-9)


def test_folding_stops_at_a_value_with_two_consumers():
    def model(x):
        z = x @ KERNEL + BIAS
        return jnp.stack([z * SCALE + SHIFT, z])

    result = relevance_of(model, start=np.stack([START, 2 * START]), rules=ZPlus())
    scaled = (X @ KERNEL + BIAS) * SCALE
    at_layer = 2 * START + START * scaled / stabilize(scaled + SHIFT)
    assert_close(result, oracles.z_plus_rule(X, KERNEL, BIAS[0], at_layer), 1e-9)


def test_input_normalisation_passes_through():
    result = relevance_of(lambda x: ((x - SHIFT) / SCALE) @ KERNEL)
    assert_close(result, oracles.epsilon_rule((X - SHIFT) / SCALE, KERNEL, 0, START), 1e-9)


def test_a_bare_residual_is_split_by_contribution():
    skip, branch = oracles.sum_rule(X, np.tanh(X @ KERNEL), START)
    expected = skip + oracles.epsilon_rule(X, KERNEL, 0, branch)
    assert_close(relevance_of(lambda x: x + jnp.tanh(x @ KERNEL)), expected, 1e-9)


def test_a_bias_after_a_sum_of_layers_belongs_to_the_last():
    left, right = oracles.sum_rule(X @ KERNEL, START @ KERNEL.T + BIAS, START)
    expected = (
        oracles.epsilon_rule(X, KERNEL, 0, left),
        oracles.epsilon_rule(START, KERNEL.T, BIAS[0], right),
    )
    result = relevance_of(lambda x: x[0] @ KERNEL + x[1] @ KERNEL.T + BIAS, (X, START))
    assert_close(result, expected, 1e-9)


def matrix_of(function, x):
    """The matrix `(inputs, outputs)` of an affine map, and its constant part."""
    function = jax.jit(jax.vmap(function))
    outputs = np.asarray(function(np.eye(x.size + 1, x.size).reshape(-1, *x.shape)))
    outputs = outputs.reshape(x.size + 1, -1)
    return outputs[:-1] - outputs[-1], outputs[-1]


ROWS = np.array([2, 0, 2, 7])


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.T.reshape(2, 6)[::-1, 1::2],
        lambda x: jnp.concatenate([x, SHIFT, x[:1]]),
        lambda x: jnp.stack([*jnp.split(x, 2, 1)[::-1], jnp.unstack(x.reshape(2, 3, 2))[1]]),
        lambda x: jnp.pad(x, 1, constant_values=2.0),
        lambda x: jnp.pad(x, 2, mode="reflect"),
        lambda x: jnp.tile(jnp.roll(x, 1), (2, 1)).repeat(2, 1),
        lambda x: jnp.take(x, ROWS, 0, mode="fill", fill_value=1.0),
        lambda x: jnp.where(START > 0, lax.stop_gradient(x), 3.0),
        lambda x: jnp.where(START > 0, x, x[::-1]),
        lambda x: x.at[ROWS[:2]].set(x[1:]),
        lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (0, 0), (2, 2)), (1, 1)),
        lambda x: jax.image.resize(x, (6, 8), "nearest"),
    ],
)
def test_relevance_follows_the_data(move):
    matrix, _ = matrix_of(move, X)
    start = normal(jax.eval_shape(move, X).shape, dtype=float)
    assert_close(relevance_of(move, start=start), (matrix @ start.ravel()).reshape(3, 4), 1e-9)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("sum", lambda x: x.sum(1)),
        ("sum", lambda x: x[:1] - x),
        ("sum", lambda x: x.cumsum(1)),
        ("sum", lambda x: jax.ops.segment_sum(x, ROWS[:3], 3)),
        ("mean", lambda x: x.mean(0)),
        ("center", lambda x: x - x.mean(1, keepdims=True)),
        ("avg_pool", lambda x: nnx.avg_pool(x, (2,), padding="SAME")),
        ("avg_pool", lambda x: layerkit.AvgPool3D(2, ceil_mode=True)(x.reshape(3, 2, 2, 1))),
        ("resize", lambda x: jax.image.resize(x, (3, 7), "linear")),
    ],
)
def test_a_sum_is_shared_by_contribution(kind, function):
    matrix, _ = matrix_of(function, X)
    start = normal(jax.eval_shape(function, X).shape, dtype=float)
    rules = layerkit.relevance.epsilon_plus(stabilizer=0.1)
    result = explained(function, X, output_relevance=start, rules=rules)
    assert kinds(result) == [kind]
    expected = oracles.share(X.reshape(-1, 1) * matrix, 0, start.ravel(), 0.1)
    assert_close(result.relevance, expected.reshape(3, 4), 1e-9)


TIED = np.array([[1.0, 3.0, 3.0, 2.0], [0.0, 0.0, 0.0, 0.0]])


@pytest.mark.parametrize(
    "maximum",
    [
        lambda x: x.max(1),
        lambda x: x.reshape(2, 2, 2).max((2, 1)),
        lambda x: -(-x).min(1),
        lambda x: jnp.maximum(jnp.maximum(x[:, 0], x[:, 1]), jnp.maximum(x[:, 2], x[:, 3])),
        lambda x: lax.top_k(x, 1)[0],
        lambda x: -jnp.sort(-x)[:, 0],
        lambda x: nnx.max_pool(x[..., None], (4,)),
        lambda x: -nnx.pool(-x[..., None], jnp.inf, lax.min, (4,), None, "VALID"),
        lambda x: nnx.max_pool(x.reshape(2, 2, 2, 1), (3, 3), (2, 2), "SAME"),
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 4), (1, 4), "VALID"),
        lambda x: nnx.max_pool(x.reshape(2, 2, 1, 2, 1), (2, 1, 2)),
        lambda x: max_pool3d(x.reshape(2, 2, 1, 2, 1), (2, 1, 2)),
        lambda x: max_pool3d(x.reshape(2, 2, 1, 2, 1).astype(jnp.float16), (2, 1, 2)),
        lambda x: jax.vmap(lambda v: max_pool3d(v.reshape(2, 1, 2, 1), (2, 1, 2)))(x),
    ],
)
def test_the_first_of_equal_maxima_takes_all(maximum):
    result = relevance_of(lambda x: maximum(x).reshape(2), TIED, np.array([5.0, 7.0]))
    assert result.tolist() == [[0, 5, 0, 0], [7, 0, 0, 0]]


def test_unpooling_follows_the_data():
    def model(x):
        y, indices = max_pool3d(x.reshape(2, 2, 1, 2, 1), (2, 1, 2), return_indices=True)
        return max_unpool3d(y, indices, (2, 1, 2))

    assert explained(model, TIED).relevance.tolist() == [[0, 3, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    "gate",
    [
        jax.nn.sigmoid,
        jax.nn.softmax,
        lambda z: 1 - jax.nn.sigmoid(z),
        lambda z: jnp.exp(jax.nn.log_softmax(z)),
        lambda z: jax.nn.softmax(z, where=START > -1),
        lambda z: jax.nn.sigmoid(z.mean(0))[None].astype(jnp.float32),
        lambda z: jax.nn.sigmoid(jnp.cumprod(z, 1)),
        jax.nn.hard_sigmoid,
        lambda z: jnp.clip(0.2 * z + 0.5, 0, 1),
        lambda z: 1 / (1 + jnp.exp(-z)),
        lambda z: jnp.exp(z) / (jnp.exp(z) + 1),
        lambda z: (1 + jnp.tanh(z / 2)) / 2,
        lambda z: jnp.exp(-8 * jax.nn.softplus(z)),
        lambda z: jnp.exp(jax.nn.softplus(z) * -jnp.exp(SCALE)),
        lambda z: jnp.exp(jnp.einsum("ni,k->nik", jax.nn.softplus(z), -np.ones(1)))[..., 0],
        lambda z: jnp.exp(-jax.nn.softplus(SCALE) * jax.nn.sigmoid(z)),
        lambda z: jax.nn.sigmoid(z) ** jax.nn.softplus(z[::-1]),
        lambda z: jax.nn.sigmoid(SCALE[0])[None] ** (8 * jax.nn.sigmoid(z)),
        lambda z: jax.nn.sigmoid(SCALE) ** jnp.abs(z),
        lambda z: 0.9 ** jax.nn.softplus(z),
        lambda z: jnp.exp2(-jax.nn.softplus(z)),
        lambda z: jnp.exp(jax.nn.log_sigmoid(z) * jax.nn.sigmoid(z[::-1])),
        lambda z: jnp.sqrt(1 - (jax.nn.sigmoid(SCALE) ** jax.nn.sigmoid(z)) ** 2 + 1e-6),
        lambda z: jnp.sqrt(jnp.maximum(1 - jnp.exp(-(SCALE**2) * jax.nn.sigmoid(z)), 1e-6)),
    ],
)
def test_a_gate_leaves_all_to_the_signal(gate):
    assert_close(relevance_of(lambda x: gate(x[0]) * x[1], (X, X + 1)), (0 * X, START), 0)


@pytest.mark.parametrize(
    "factor",
    [
        *(jnp.tanh, lambda z: jnp.clip(z, 0, 1), jax.nn.softplus),
        *(lambda z: jnp.exp(jax.nn.softplus(z)), lambda z: 2 ** jax.nn.softplus(z)),
    ],
)
def test_other_products_give_half_each(factor):
    result = relevance_of(lambda x: factor(x[0]) * x[1], (X, BIAS))
    assert_close(result, (START / 2, START.sum(0, keepdims=True) / 2), 1e-12)


@pytest.mark.parametrize(
    ("make", "groups", "axes"),
    [
        (lambda **o: nnx.LayerNorm(4, **o), (2, 3, 4), (2,)),
        (lambda **o: nnx.LayerNorm(4, use_fast_variance=False, **o), (2, 3, 4), (2,)),
        (lambda **o: nnx.GroupNorm(4, 2, **o), (2, 3, 2, 2), (1, 3)),
        (lambda **o: nnx.InstanceNorm(4, **o), (2, 3, 4), (1,)),
        (
            lambda **_: lambda x: (x - x.mean(1)[:, None]) / (x.std(1)[:, None] + 1e-5),
            (2, 3, 4),
            (1,),
        ),
        (lambda **_: lambda x: jax.nn.standardize(x), (2, 3, 4), (2,)),
        (lambda **_: lambda x: x - lax.stop_gradient(x.mean(2))[..., None], (2, 3, 4), (2,)),
    ],
)
def test_a_norm_is_a_centring_with_a_constant_deviation(make, groups, axes):
    x, start = normal((2, 3, 4), (2, 3, 4), dtype=float)
    noise = nnx.initializers.normal(1.0)
    norm = make(scale_init=noise, bias_init=noise, rngs=nnx.Rngs(0))
    result = relevance_of(
        norm, x, start, rules=layerkit.relevance.epsilon_plus(deviation="constant")
    )
    if hasattr(norm, "bias"):
        start = start * (norm(x) - norm.bias[None, None]) / stabilize(norm(x))
    x, start = x.reshape(groups), start.reshape(groups)
    ratio = start / stabilize(x - x.mean(axes, keepdims=True))
    assert_close(result.reshape(groups), x * (ratio - ratio.mean(axes, keepdims=True)), 1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.RMSNorm(4, scale_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0)),
        lambda: lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True).clip(1e-6),
        lambda: lambda x: x * ((x**2.0).mean(1, keepdims=True) + 1e-6) ** -0.5,
        lambda: jax.vmap(lambda x: x / jnp.sqrt(x @ x)),
        lambda: nnx.Sequential(jax.nn.sigmoid, nnx.RMSNorm(4, rngs=nnx.Rngs(0))),
    ],
)
def test_a_norm_without_centring_passes_through(make):
    assert_close(relevance_of(make()), START, 0)


@pytest.mark.parametrize("kind", [nnx.LayerNorm, nnx.InstanceNorm])
def test_a_norms_shift_absorbs_its_share(kind):
    """Then a norm is linear, and relevance is the gradient at a fixed deviation times the input."""
    x, start = normal((2, 3, 4), (2, 3, 4), dtype=float)
    noise, axis = nnx.initializers.normal(1.0), 2 if kind is nnx.LayerNorm else 1
    norm = kind(4, scale_init=noise, bias_init=noise, epsilon=0, rngs=nnx.Rngs(0))
    rules = layerkit.relevance.epsilon_plus(deviation="constant", stabilizer=0)
    result = explained(norm, x, output_relevance=lambda y: y * start, rules=rules)
    gradient = start * np.asarray(norm.scale[...]) / x.std(axis, keepdims=True)
    assert_close(result.relevance, x * (gradient - gradient.mean(axis, keepdims=True)), 1e-9)
    assert kinds(result)[-1] == "shift"


TOKENS = np.array([[2, 0, 2], [1, 3, 1]])


@pytest.mark.parametrize(
    "embed",
    [
        lambda tokens: jnp.asarray(KERNEL)[tokens],
        lambda tokens: jnp.take(KERNEL, tokens, 0),
        lambda tokens: jax.vmap(jax.vmap(lambda token: jnp.asarray(KERNEL)[token]))(tokens),
        lambda tokens: lax.map(lambda token: jnp.asarray(KERNEL)[token], tokens.ravel()).reshape(
            2, 3, 4
        ),
        lambda tokens: jax.nn.one_hot(tokens, 4) @ KERNEL,
        lambda tokens: jnp.asarray(KERNEL)[tokens.astype(float).astype(int)],
    ],
)
def test_a_token_gets_the_sum_over_its_features(embed):
    result = explained(lambda tokens: embed(tokens) * (tokens != 0)[..., None], TOKENS)
    assert_close(result.relevance, KERNEL[TOKENS].sum(-1) * (TOKENS != 0), 1e-5)


def test_a_class_token_and_a_position_embedding_absorb_their_shares():
    token, positions, x = normal((2, 1, 4), (1, 4, 4), (2, 3, 4), dtype=float)
    result = explained(lambda x: jnp.concatenate([token, x], 1) + positions, x)
    assert_close(result.relevance, x, 1e-4)
    absorbed = [layer.absorbed for layer in result.layers]
    assert_close(absorbed, [token.sum(), 2 * positions.sum()], 1e-4)


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda x, tangent: (function(*x), 0 * tangent[0]))
    return wrapped


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, cotangent: (0 * cotangent,))
    return wrapped


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        with_custom_jvp,
        with_custom_vjp,
        lambda f: lambda x: f(lax.optimization_barrier(jax.device_put(x))),
        lambda f: lambda x: lax.map(f, x[:, None])[:, 0],
        lambda f: lambda x: lax.fori_loop(0, 1, lambda _, y: f(y), x),
        lambda f: lambda x: lax.scan(lambda y, _: (y + f(x), None), jnp.zeros((3, 4)), length=1)[0],
        lambda f: lambda x: lax.cond(x.sum() < 99, f, jnp.ones_like, x),
        lambda f: lambda x: lax.switch(1, [lambda x: lax.map(f, x[None])[0], f], x),
    ],
)
def test_calls_and_control_flow_are_entered(wrap):
    result = relevance_of(wrap(lambda x: jnp.tanh(x @ KERNEL + BIAS)), rules=ZPlus())
    assert_close(result, oracles.z_plus_rule(X, KERNEL, BIAS[0], START), 1e-4)


def test_a_constant_branch_absorbs_all():
    result = explained(lambda x: lax.cond(x.sum() > 99, jnp.tanh, jnp.ones_like, x), X)
    assert not result.relevance.any()
    assert {layer.kind: layer.absorbed for layer in result.layers} == {
        "constant": 12,
        "activation": 0,
    }


def test_a_scan_over_layers_matches_a_loop():
    kernels = normal((3, 4, 4), dtype=float)

    def looped(x):
        for kernel in kernels[::-1]:
            x = x + jnp.tanh(x @ kernel)
        return x

    def scanned(x):
        return lax.scan(lambda x, k: (x + jnp.tanh(x @ k), None), x, kernels, reverse=True)[0]

    result, expected = (explained(model, X, rules=Gamma()) for model in (scanned, looped))
    assert_close(result.relevance, expected.relevance, 1e-9)
    stacked = np.stack([layer.relevance for layer in expected.layers[::3]])
    assert_close(result.layers[0].relevance, stacked[::-1], 1e-9)


@pytest.mark.parametrize("method", ["linear", "cubic", "lanczos3", "lanczos5"])
@pytest.mark.parametrize("size", [1, 3, 7, 13])
@pytest.mark.parametrize("antialias", [True, False])
def test_a_resize_is_no_weighted_layer(method, size, antialias):
    def model(x):
        return jax.image.resize(x, (3, size), method, antialias)

    assert kinds(jax.eval_shape(lambda x: explain(model, x), X)) == ["resize"]


def test_a_broadcast_that_permutes_axes_is_a_transpose():
    def model(x):
        return lax.broadcast_in_dim(x @ KERNEL, (4, 3), (1, 0)) + BIAS.T

    result = relevance_of(model, start=START.T, rules=Epsilon(0))
    assert_close(result, oracles.epsilon_rule(X, KERNEL, BIAS[0], START, 0), 1e-4)


@pytest.mark.parametrize("move", [jnp.transpose, jnp.ravel, lambda x: x[::-1], lambda x: 2 * x])
def test_the_work_of_tracing_grows_as_the_number_of_equations(move):
    def calls(length):
        def model(x):
            for _ in range(length):
                x = move(x).reshape(4, 4)
            return x @ KERNEL

        profile = cProfile.Profile()
        profile.runcall(jax.eval_shape, lambda x: explain(model, x), KERNEL)
        return sum(each.callcount for each in profile.getstats() if "layerkit" in str(each.code))

    short, middle, long = map(calls, (40, 60, 80))
    assert long - middle == pytest.approx(middle - short, rel=0.01)
