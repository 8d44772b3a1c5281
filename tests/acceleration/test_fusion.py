"""What is fused, what only resembles it, and that either means what it meant."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

from layerkit import GRU, LSTM, accelerate
from layerkit.conv3d import conv3d
from layerkit.norm import group_norm
from layerkit.relevance import explain
from tests.acceleration.compare import assert_same, count, fused, lowered, with_gradients
from tests.support import assert_close, normal

X, KERNEL, SCALE = normal((2, 5, 6, 4), (3, 3, 4, 4), (1, 1, 1, 4))
NUMBERS = "NHWC", "HWIO", "NHWC"


def conv(x, kernel, strides=(1, 1)):
    return lax.conv_general_dilated(x, kernel / 4, strides, "SAME", dimension_numbers=NUMBERS)


def up(x, kernel):
    return lax.conv_transpose(x, kernel, (2, 2), "SAME")


def frozen(x, scale):
    return (x - scale / 2) * scale + scale**2


def norm(x, scale, axes=(1, 2)):
    return jax.nn.standardize(x, axes) * scale + scale**2


def skip(x, k, s):
    a = nn.leaky_relu(norm(x, s))
    return conv(jnp.concatenate([conv(a, k), a], -1), jnp.concatenate([k, -k], 2))


def residual_skip(x, k, s, also=lambda joined: 0):
    joined, k = jnp.concatenate([nn.relu(norm(x, s)), x], -1), jnp.concatenate([k, -k], 2)
    # The pointwise kernel is in PyTorch's layout.
    shortcut = lax.conv_general_dilated(
        joined, k[:1, :1].T, (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC")
    )
    return nn.relu(conv(joined, k)) * shortcut + also(joined)


def own_layers(x, k, s):
    a = nn.relu(group_norm(x[:, None], s.ravel(), s.ravel(), num_groups=2))
    return conv3d(a, k[None])


def returned_too(x, k, s):
    a = nn.relu(norm(x, s))
    return conv(a, k), a


CHAINS = {
    "a frozen block": (
        lambda x, k, s: nn.relu(frozen(conv(x, k) + s, s) + x),
        ["convolution + norm + sum + relu"],
    ),
    "two branches": (
        lambda x, k, s: frozen(conv(x, k), s) + frozen(conv(x, -k[:1]), 2 * s),
        ["convolution + norm", "convolution + norm + sum"],
    ),
    "a batch norm": (
        lambda x, k, s: conv(nn.relu(norm(x, s, (0, 1, 2))), k, (2, 1)),
        ["norm + relu + convolution"],
    ),
    "before a transpose": (
        lambda x, k, s: nn.silu(up(nn.leaky_relu(norm(x, s), 0.2), k)),
        ["norm + leaky relu + convolution + silu"],
    ),
    "an expansion": (
        lambda x, k, s: x + conv(nn.gelu(conv(norm(x, s), k), False), k[:1, :1]),
        ["norm + convolution", "gelu + convolution + sum"],
    ),
    "a costly activation before a wide window": (
        lambda x, k, s: conv(nn.gelu(norm(x, s)), k),
        ["norm + gelu_tanh"],
    ),
    "a skip connection": (
        skip,
        ["norm + leaky relu + convolution", "norm + leaky relu + concatenation + convolution"],
    ),
    "a skip into two convolutions": (
        residual_skip,
        [
            "norm + relu + concatenation + convolution",
            "norm + relu + concatenation + convolution + relu",
        ],
    ),
    "a skip that is also summed": (
        lambda *args: residual_skip(*args, also=jnp.mean),
        ["norm + relu", "convolution + relu"],
    ),
    "layerkit's own layers": (own_layers, ["norm + relu + convolution"]),
    "an activation that is returned": (returned_too, ["norm + relu"]),
    "squeeze and excitation": (
        lambda x, k, s: conv(x * nn.sigmoid(x.mean((1, 2), keepdims=True)), k[:1, :1]) + x,
        ["gate + convolution + sum"],
    ),
    "a gate for each position": (lambda x, k, s: conv(x * x[..., :1], k), []),
    "a sum that is read twice": (lambda x, k, s: (nn.relu(y := conv(x, k)), y + x), []),
    "a scale for each sample": (
        lambda x, k, s: frozen(conv(x, k), jnp.concatenate([s, -s])),
        [],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    function, expected = CHAINS[name]
    assert fused(function, X, KERNEL, SCALE) == expected
    assert_same(function, X, KERNEL, SCALE)


def block(x, k, s):
    h = conv(nn.gelu(conv(nn.leaky_relu(norm(x, s)), k), False), k[:1, :1])
    return nn.relu(frozen(h, s) + x)


def test_second_derivatives_tangents_and_vmap():
    def measures(function):
        def penalty(*args):
            return jnp.square(jax.grad(lambda *a: jnp.sin(function(*a)).sum())(*args)).sum()

        args = X, KERNEL, SCALE
        mapped = jax.vmap(with_gradients(function), (None, None, 0))
        return (
            jax.grad(penalty, (0, 1, 2))(*args),
            jax.jvp(function, args, args),
            mapped(X, KERNEL, np.stack([SCALE, -SCALE])),
        )

    assert_close(*jax.jit(lambda: [measures(accelerate(block)), measures(block)])(), 1e-4)


def test_a_model_that_is_accelerated_twice():
    def function(x, k, s):
        return returned_too(x, k, s), block(x, k, s)

    forms = function, accelerate(accelerate(function))
    assert_close(
        *jax.jit(lambda *a: [with_gradients(f)(*a) for f in forms])(X, KERNEL, SCALE), 5e-5
    )


def test_a_fused_model_is_explained_as_the_plain_one():
    def model(x):
        return CHAINS["a frozen block"][0](x, KERNEL, SCALE).mean((1, 2))

    assert_close(
        *(jax.jit(lambda x, f=f: explain(f, x).relevance)(X) for f in (accelerate(model), model))
    )


def test_a_batch_that_is_split_over_devices():
    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "n"), jax.P("n")))

    def function(x, k, s):
        return nn.gelu(norm(skip(x, k, s), s, (0, 1, 2)))

    step = jax.jit(with_gradients(accelerate(function))).lower(x, KERNEL, SCALE).compile()
    assert "all-gather" not in step.as_text()
    assert_close(step(x, KERNEL, SCALE), jax.jit(with_gradients(function))(X, KERNEL, SCALE), 5e-5)


@jax.custom_jvp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defjvp(lambda x, t: (straight_through(*x), t[0]))

ACTIVATIONS = {
    "relu": (nn.relu, "relu"),
    "maximum": (lambda z: jnp.maximum(0, z), "relu"),
    "leaky": (nn.leaky_relu, "leaky relu"),
    "PyTorch's leaky": (lambda z: jnp.where(z > 0, z, z * -1.5), "leaky relu"),
    "gelu": (lambda z: nn.gelu(z, False), "gelu"),
    "gelu by erf": (lambda z: z * (1 + lax.erf(z / np.float32(2**0.5))) / 2, "gelu"),
    "gelu by tanh": (nn.gelu, "gelu_tanh"),
    "silu": (nn.silu, "silu"),
    "elu": (nn.elu, "elu"),
    "relu6": (nn.relu6, "relu6"),
    "PyTorch's relu6": (lambda z: jnp.where(z <= 0, 0, jnp.where(z >= 6, 6, z)), "relu6"),
    "hard swish": (nn.hard_swish, "hard_swish"),
    "a clip with half a slope at its ends": (
        lambda z: jnp.where(z < 9, jnp.clip(z, 0, 6), 6),
        None,
    ),
    "an elu with a notch": (lambda z: jnp.where(z > 50, jnp.where(z < 51, 0, z), nn.elu(z)), None),
    "straight through": (straight_through, None),
    "another threshold": (lambda z: jnp.maximum(z, 0.1), None),
    "zero for NaN": (lambda z: jnp.where(z > 0, z, 0), None),
    "quick gelu": (lambda z: z * nn.sigmoid(1.702 * z), None),
    "a frozen gate": (lambda z: z * lax.stop_gradient(nn.sigmoid(z)), None),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_their_slopes_at_zero(name):
    activation, word = ACTIVATIONS[name]

    def function(x, k, s):
        return conv(activation(x * s + s), k[:1, :1])

    x = np.round(X)
    assert (
        fused(function, x, KERNEL, SCALE)
        == [" + ".join(filter(None, ["norm", word, "convolution"]))][: bool(word)]
    )
    # With scales of a few bits, the kernels and XLA agree on which entries are exactly zero.
    assert_same(function, x, KERNEL, np.round(4 * SCALE + 0.5) / 4)


@pytest.mark.parametrize(
    "name", ["relu", "leaky", "gelu", "gelu by tanh", "silu", "elu", "relu6", "hard swish"]
)
def test_activations_over_their_whole_range(name, instruction_set):
    activation, _ = ACTIVATIONS[name]
    z = np.float32([*np.linspace(-12, 12, 1999), -1e30, 1e30, -100, 100, np.inf, -np.inf, np.nan])
    one = np.full((1, 1, 1, 1), 4, np.float32)
    ours = jax.jit(accelerate(lambda z: activation(conv(z, one))))(z.reshape(1, 1, -1, 1))
    with jax.enable_x64(True):
        np.testing.assert_allclose(ours.ravel(), activation(np.float64(z)), 1e-6, 2e-7)


def odd_block(x, k, s):
    x = nn.leaky_relu(group_norm(x, s, s, num_groups=1))
    h = nn.silu(group_norm(conv3d(x, k), s, s, num_groups=len(s)))
    return nn.relu(conv3d(nn.gelu(conv3d(h, k[:1, :1, :1]), False), k[:1, :1, :1]) + h)


@pytest.mark.parametrize("plan", ["direct", ""])
@pytest.mark.parametrize("channels", [19, 32])
def test_the_kernels_on_odd_shapes(channels, plan, instruction_set, monkeypatch):
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", plan)
    x, k, s = normal((2, 3, 9, 14, channels), (3, 3, 3, channels, channels), (channels,))
    forms = with_gradients(accelerate(odd_block)), with_gradients(odd_block)
    assert_close(*jax.jit(lambda *args: [form(*args) for form in forms])(x, k / 8, s), 1e-4)


def test_the_phases_of_a_stride_are_read_through_a_norm(instruction_set, monkeypatch):
    def function(x, k):
        return conv(nn.leaky_relu(norm(x, 0.5)), k, (2, 2))

    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", "winograd tile=3x3 taps=4x4")
    args = normal((2, 15, 22, 2), (7, 7, 2, 9))
    assert fused(function, *args) == ["norm + leaky relu + convolution"]
    assert_same(function, *args)


def test_half_types_are_fused_as_they_are():
    def function(x, k):
        return nn.relu(conv(nn.relu(x), k) + x)

    args = X.astype(jnp.bfloat16), KERNEL.astype(jnp.bfloat16)
    assert fused(function, *args) == ["relu + convolution + sum + relu"]
    assert "2x1x5x6x4xf32" not in lowered(accelerate(function), *args)
    assert_close(accelerate(function)(*args), function(*(np.float32(a) for a in args)), 2**-8)


@pytest.mark.parametrize("shape", [(70, 33, 3, 3), (130, 129, 1, 1), (5, 40, 9, 10)])
def test_a_kernel_in_pytorchs_layout(shape, instruction_set):
    x, kernel = normal((1, shape[1], 4, 4), shape)

    def function(x, kernel):
        return lax.conv(x, kernel, (1, 1), "SAME")

    # A pointwise kernel serves as it lies, in the transposed convolution.
    assert ("reverse_axes" in lowered(accelerate(function), x, kernel)) == (shape[2:] != (1, 1))
    forms = with_gradients(accelerate(function)), with_gradients(function)
    assert_close(*jax.jit(lambda *args: [form(*args) for form in forms])(x, kernel))


def valid(x, kernel, padding="VALID", **options):
    return lax.conv_general_dilated(
        x, kernel, (1, 2), padding, dimension_numbers=NUMBERS, **options
    )


def padded(x, widths, fill=0.0):
    return lax.pad(x, fill, [(0, 0, 0), *widths, (0, 0, 0)])


BORDERS = {
    "a padding": (lambda x, k: valid(padded(x, [(0, 3, 0), (2, 1, 0)]), k), 0),
    "a causal crop": (lambda x, k: valid(x, k, [(2, 2), (4, 4)])[:, :5, 1:-1], 0),
    "both": (lambda x, k: valid(padded(x, [(2, 2, 0), (0, 0, 0)]), k)[:, :5], 0),
    "a padding with ones": (lambda x, k: valid(padded(x, [(1, 1, 0)] * 2, 1.0), k), 1),
    "a padding between entries": (lambda x, k: valid(padded(x, [(1, 1, 1)] * 2), k), 1),
    "a padding of samples": (
        lambda x, k: valid(jnp.pad(x, [(1, 0), (1, 1), (0, 0), (0, 0)]), k),
        1,
    ),
    "a crop past the padding": (lambda x, k: valid(x, k, [(1, 1), (1, 1)])[:, 2:], 1),
    "a crop of channels": (lambda x, k: valid(x, k, [(1, 1), (1, 1)])[:, 1:, :, 1:], 1),
}


@pytest.mark.parametrize("name", BORDERS)
def test_a_border_goes_into_the_convolution(name):
    function, left = BORDERS[name]
    text = lowered(accelerate(function), X, KERNEL)
    assert count("pad", text) + count("slice", text) == left
    assert_same(function, X, KERNEL)


@pytest.mark.parametrize("cell", [LSTM, GRU])
def test_two_directions_run_in_one_call(cell, instruction_set):
    first, second = (cell(4, 11, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    graph, weights = nnx.split((first, second))

    def function(weights, x):
        first, second = nnx.merge(graph, weights)
        options = {"lengths": np.array([30, 7])}
        return first(x, **options), second(x, reverse=True, **options)

    x = X.reshape(2, 30, 4)
    assert fused(function, weights, x) == ["both directions"]
    assert_same(function, weights, x)


@pytest.mark.parametrize("name", ["gelu", "leaky", "relu6"])
def test_the_wide_volume_of_a_block_is_not_stored(name, instruction_set):
    activation, word = ACTIVATIONS[name]

    def function(x, up, down, s):
        wide = conv(norm(x, s[..., :19]), up)
        wide = activation(wide + s if name == "gelu" else frozen(wide, s))
        return x + conv(wide, down)

    x, up, down, s = normal((2, 77, 90, 19), (1, 1, 19, 80), (1, 1, 80, 19), (1, 1, 1, 80))
    middle = word if name == "gelu" else f"norm + {word}"
    assert fused(function, x, up, down, s) == [f"norm + convolution + {middle} + convolution + sum"]
    assert "x90x80x" not in lowered(accelerate(function), x, up, down, s)
    assert_close(jax.jit(accelerate(function))(x, up, down, s), jax.jit(function)(x, up, down, s))
    # Among a million entries, rounding puts a few on the other side of a kink.
    if name == "gelu":
        assert_same(function, x, up, down, s)


def depthwise(x, kernel, **options):
    options = {"window_strides": (1,) * (x.ndim - 2), "padding": "SAME", **options}
    numbers = NUMBERS if x.ndim == 4 else ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(
        x, kernel, dimension_numbers=numbers, feature_group_count=x.shape[-1], **options
    )


@pytest.mark.parametrize(("name", "taps", "stride"), [("silu", 5, 1), ("relu6", 3, 2)])
def test_a_depthwise_convolution_widens_its_own_lines(name, taps, stride, instruction_set):
    activation, word = ACTIVATIONS[name]

    def function(x, up, each, s):
        wide = activation(frozen(conv(x, up), s))
        return frozen(depthwise(wide, each, window_strides=(stride, stride)), s)

    # The lines are long enough to be cut into strips.
    args = normal((2, 9, 211, 7), (1, 1, 7, 112), (taps, taps, 1, 112), (1, 1, 1, 112))
    assert fused(function, *args) == [f"convolution + norm + {word} + convolution + norm"]
    assert lowered(accelerate(function), *args).count("custom_call @layerkit_") == 1
    assert_close(jax.jit(accelerate(function))(*args), jax.jit(function)(*args))


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 4, 9, 13, 19), (3, 3, 3), {"window_strides": (1, 2, 2)}),
        ((2, 11, 150, 75), (3, 7), {"rhs_dilation": (3, 1), "padding": ((7, 0), (40, 2))}),
    ],
)
def test_a_depthwise_convolution_reads_through_a_norm(shape, window, options, instruction_set):
    def function(x, each):
        return depthwise(nn.leaky_relu(norm(x, 0.5, tuple(range(1, x.ndim - 1)))), each, **options)

    args = normal(shape, (*window, 1, shape[-1]))
    assert fused(function, *args) == ["norm + leaky relu + convolution"]
    assert_close(jax.jit(accelerate(function))(*args), jax.jit(function)(*args))


def test_equinox_is_fused_across_its_layout():
    layer, group = eqx.nn.Conv2d(4, 4, 3, key=jax.random.key(0)), eqx.nn.GroupNorm(2, 4)
    function = jax.vmap(lambda x: layer(jax.nn.relu(group(layer(x.T)))))
    assert fused(function, normal((2, 9, 8, 4))) == ["norm + relu + convolution"]


def test_a_resize_of_three_axes_is_one_call():
    def function(x):
        return jax.image.resize(x[None], (1, 4, 9, 10, 4), "linear")

    assert count("custom_call", lowered(accelerate(function), X)) == 1
