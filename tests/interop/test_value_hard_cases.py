"""Values and gradients at poles, at ties, at the ends of a type's range and in the last bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from layerkit.interop import from_torch
from tests.support import normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from tests.interop.comparison import Calling, assert_matches  # noqa: E402
from tests.interop.sampling import as_numpy  # noqa: E402


def both(function, *tensors):
    """Pairs of our results and PyTorch's, for a function that returns several."""
    ours = from_torch(Calling(lambda _, *args: function(*args)), *tensors)(*map(as_numpy, tensors))
    return list(zip(map(np.asarray, ours), map(as_numpy, function(*tensors)), strict=True))


def assert_same_bits(function, *tensors):
    for index, (ours, theirs) in enumerate(both(function, *tensors)):
        np.testing.assert_array_equal(ours, theirs, err_msg=f"result {index}")


def floats(*values):
    return np.array(values, np.float32)


def test_gradients_are_finite_at_poles():
    def forward(_, logits, x, y):
        z = torch.complex(x, y)
        return (
            F.binary_cross_entropy(
                logits.sigmoid(), torch.tensor([1.0, 0, 1, 0]), reduction="none"
            ),
            *(z.angle(), z.abs(), z.sgn().real, torch.atan2(y, x), x.angle(), x.pow(y)),
            torch.xlogy(x, x.detach()),
        )

    inputs = floats(20, 20, -110, 0.5), floats(0, 0, 1, 2), floats(0, 2, 0, 1)
    assert_matches(Calling(forward), *inputs, names=["logits", "x", "y"])


def test_a_mask_does_not_hide_nan_from_a_product():
    x, mask = torch.tensor([torch.nan, torch.inf, 2]), torch.tensor([False, False, True])
    assert_same_bits(lambda x, mask: (x * mask, x * mask.float(), x * (x < 5)), x, mask)


def test_attention_applies_both_a_mask_and_causality():
    mask = torch.tensor([[True, True, False, True], [False, True, True, True]]).repeat(2, 1)
    offsets = torch.arange(16.0).reshape(4, 4).cos()

    def forward(_, x):
        return [F.scaled_dot_product_attention(x, x, x, m, is_causal=True) for m in (mask, offsets)]

    assert_matches(Calling(forward), normal((1, 2, 4, 8)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_computed_in_float32(dtype):
    def function(many, pair):
        large = pair.expand(1, 1, 2, 2) * torch.tensor([[1], [-1]])
        return (
            *(many.var(), many.std(), many.norm(), many.cumsum(0)[-1] / 10, many.softmax(0).max()),
            *(F.mse_loss(many, -many), F.normalize(pair, dim=0), pair / 1e5, pair * 1e-8 * 1e4),
            F.scaled_dot_product_attention(large, large, large),
            torch.baddbmm(pair, large[0], large[0].mT, beta=0, alpha=0.01),
            torch.zeros(1, dtype=dtype).index_add(
                0, torch.zeros(4096).long(), pair[:1].expand(4096) / 300
            ),
        )

    many, pair = torch.tensor(normal((100_000,))), torch.tensor([300, 400])
    *pairs, (count, _) = both(function, many.to(dtype), pair.to(dtype))
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype and np.isfinite(ours).all()
        np.testing.assert_allclose(ours.astype("f"), theirs.astype("f"), 2 * torch.finfo(dtype).eps)
    assert count == 4096


def test_half_types_reach_the_kernels_as_they_are():
    layers = nn.Conv3d(2, 4, 3), nn.InstanceNorm3d(4), nn.LeakyReLU(), nn.MaxPool3d(2)
    x = torch.ones(1, 2, 6, 6, 6).bfloat16()
    model = from_torch(nn.Sequential(*layers).bfloat16(), x)
    lines = jax.jit(model.__call__).lower(as_numpy(x)).as_text().splitlines()
    volumes = [line for line in lines if "@layerkit_" in line and "x4xbf16>" in line]
    assert len(volumes) >= 2
    assert not any("convert" in line and "4x4x4x4xf32" in line for line in lines)


def test_logarithms_and_powers_are_exact_at_whole_numbers():
    def function(twos, tens, exponents):
        near = twos * torch.tensor([[1 - 2**-18], [1 - 2**-20], [1], [1 + 2**-20], [1.5]])
        return (
            *(
                twos.log2(),
                near.log2().floor(),
                near.log2().ceil(),
                tens.log10(),
                tens.log10().int(),
            ),
            *(exponents.exp2(), 2**exponents),
        )

    exponents = torch.arange(-120.0, 121)
    assert_same_bits(
        function, 2**exponents, (10 ** torch.arange(-30.0, 31).double()).float(), exponents
    )


def test_a_quotient_that_is_rounded_or_compared_has_pytorchs_last_bit():
    def function(x, size, ones):
        with torch.no_grad():
            cells = (x / size + 1).long()
        return (
            *((x / 41).floor(), x.clone().div_(41).ceil(), x / 41 >= 2, cells),
            *(x.div(41, rounding_mode="trunc"), x // 41, (x.long() / 41).int(), ones.mean() == 1),
        )

    assert_same_bits(function, 41 * torch.arange(2000.0), torch.tensor([41.0]), torch.ones(41))


def test_integers_wrap_around_and_take_negative_powers():
    def function(x, exponents, pixels):
        return (
            *(x[:, None] ** exponents, 2**exponents, pixels**pixels, (x * 100.0).byte()),
            *(pixels + 300, pixels - 200, 1 - pixels, pixels * -3, -pixels, pixels.sum()),
            *(
                pixels.clone().fill_(-5),
                torch.add(pixels, pixels, alpha=3),
                pixels.argsort(0, True),
            ),
        )

    pixels = torch.tensor([0, 3, 100, 255], dtype=torch.uint8)
    assert_same_bits(function, torch.arange(-3, 4), torch.arange(-3, 6), pixels)


def test_a_resize_by_an_odd_factor_or_to_one_row():
    def function(x):
        signal, volume, wide = x[:, 0], x[None], x.repeat(1, 1, 1, 30)
        nearest = [
            F.interpolate(y, scale_factor=f) for y in (signal, x, volume, wide) for f in (2.2, 1.1)
        ]
        return nearest + [
            F.interpolate(x, (1, 5), mode=mode, align_corners=corners, antialias=smooths)
            for mode in ("bilinear", "bicubic")
            for corners in (False, True)
            for smooths in (False, True)
        ]

    x = torch.tensor(normal((1, 2, 4, 3)))
    for ours, theirs in both(function, x):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    with pytest.raises(NotImplementedError, match="resize to one row"):
        both(lambda x: [F.interpolate(x, (5, 1), mode="bilinear", antialias=True)], x)


@pytest.mark.parametrize("bits", [0, -1])
def test_draws_at_the_ends_of_their_ranges(bits):
    """Among millions of draws are the lowest and the highest, which this generator always gives."""

    def forward(_, x):
        kinds = x, x.half(), x.bfloat16()
        return {
            "gumbel": [F.gumbel_softmax(y) for y in kinds],
            "waits": [torch.empty_like(y).exponential_(100) for y in kinds],
            "fractions": [torch.rand_like(y) for y in kinds],
            "shifted": [torch.empty_like(y).uniform_(100, 101) for y in kinds],
            "noise": [torch.randn_like(y) for y in kinds],
            "never": torch.bernoulli(x * 0),
            "always": torch.bernoulli(x * 0 + 1),
            "choice": torch.multinomial(x * 0 + torch.eye(3)[1], 1),
        }

    generator = jax.extend.random.define_prng_impl(
        key_shape=(1,),
        seed=lambda _: jnp.zeros(1, jnp.uint32),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
        fold_in=lambda key, _: key,
        random_bits=lambda _, width, shape: jnp.full(shape, bits % 2**width, f"uint{width}"),
    )
    x = normal((3,))
    model = from_torch(Calling(forward), x, rngs=nnx.Rngs(jax.random.key(0, impl=generator)))
    draws = {name: np.array(jax.device_get(each), float) for name, each in model(x).items()}
    assert all(np.isfinite(each).all() for each in draws.values())
    assert (draws["waits"] > 0).all()
    assert ((draws["fractions"] >= 0) & (draws["fractions"] < 1)).all()
    assert ((draws["shifted"] >= 100) & (draws["shifted"] < 101)).all()
    assert not draws["never"].any() and draws["always"].all() and draws["choice"] == 1


def test_draws_have_pytorchs_distributions():
    def forward(_, x):
        weights = torch.tensor([1.0, 0, 3, 4]).expand(len(x), 4)
        return (
            *(torch.empty_like(x).exponential_(2), torch.empty_like(x).uniform_(-1, 3)),
            *(torch.multinomial(weights, 2)[:, 1], torch.multinomial(weights, 5, True)[:, 3]),
            *(
                torch.randint_like(x, 2, 5),
                torch.randint(3, x.shape),
                torch.randperm(len(x)) / len(x),
            ),
            *torch.native_dropout(x + 1, 0.25, True),
        )

    torch.manual_seed(0)
    for ours, theirs in both(lambda x: forward(None, x), torch.zeros(20_000)):
        np.testing.assert_allclose(
            [ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.04
        )
