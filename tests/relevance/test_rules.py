import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerkit import relevance as lrp
from layerkit.conv3d import conv3d
from layerkit.relevance import AlphaBeta, Epsilon, Flat, Gamma, WSquare, ZBox, ZPlus
from tests.relevance.oracles import explained, stabilize
from tests.support import assert_close, normal, reference_cases

BIASES = ("absorb", "ignore", "spread")
RULES = [
    *(kind(bias=bias) for kind in (Epsilon, ZPlus, AlphaBeta, Gamma) for bias in BIASES),
    Epsilon(0.3),
    ZPlus(spread_dead=True),
    AlphaBeta(1, 0),
    ZBox(-4.0, 5.0),
    WSquare(),
    Flat(),
]
ONE_OF_EACH = [Epsilon(), ZPlus(), AlphaBeta(), Gamma(), ZBox(-4.0, 5.0), WSquare(), Flat()]


def one_unit(rule, x, w, b, relevance):
    """A rule's formula for one unit, whose real inputs are the vector `x`."""
    treatment = getattr(rule, "bias", "absorb")
    b, c = (0.0 if treatment == "ignore" else b), x * w

    def share(n, bias):
        epsilon = rule.epsilon if isinstance(rule, Epsilon) else rule.stabilizer
        spread = bias / len(x) if treatment == "spread" else 0
        return relevance * (n + spread) / stabilize(n.sum() + bias, epsilon)

    up, down, b_up, b_down = c.clip(0), c.clip(None, 0), max(b, 0), min(b, 0)
    match rule:
        case Epsilon():
            return share(c, b)
        case ZPlus(spread_dead=True) if up.sum() + b_up == 0:
            return np.full(len(x), relevance / len(x))
        case ZPlus():
            return share(up, b_up)
        case AlphaBeta(alpha=alpha, beta=beta):
            return alpha * share(up, b_up) - beta * share(down, b_down)
        case Gamma(gamma=gamma):
            part, lift = (up, b_up) if c.sum() + b > 0 else (down, b_down)
            return share(c + gamma * part, b + gamma * lift) * (c.sum() + b != 0)
        case ZBox(low=low, high=high):
            return share(c - low * w.clip(0) - high * w.clip(None, 0), 0)
        case WSquare():
            return share(w**2, b**2)
    return share(np.ones(len(x)), 0)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_strided_padded_convolution_matches_a_loop(rule, float64):
    x, kernel, bias, relevance = normal((7, 2), (3, 2, 4), (4,), (4, 4), dtype=float)
    x[:2], bias[0] = 0, 0

    def linear(x, kernel):
        numbers = ("NWC", "WIO", "NWC")
        return jax.lax.conv_general_dilated(x[None], kernel, (2,), [(1, 1)], None, None, numbers)[0]

    expected = np.zeros_like(x)
    for position, unit in np.ndindex(4, 4):
        taps = np.array([tap for tap in range(3) if 0 <= 2 * position + tap - 1 < 7])
        rows = 2 * position + taps - 1
        arguments = x[rows].ravel(), kernel[taps, :, unit].ravel(), bias[unit]
        expected[rows] += one_unit(rule, *arguments, relevance[position, unit]).reshape(-1, 2)
    assert_close(
        jax.jit(functools.partial(rule, linear))(x, kernel, bias, relevance), expected, 1e-9
    )


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_the_engines_shortcuts_change_nothing(rule, float64):
    """After a ReLU it knows the input's sign, and it always knows the output."""
    x, kernel, bias, start = normal((3, 5), (5, 4), (1, 4), (3, 4), dtype=float)
    result = explained(
        lambda x: jax.nn.relu(x) @ kernel + bias, x, rules=rule, output_relevance=start
    )
    expected = [
        sum(one_unit(rule, row.clip(0), kernel[:, j], bias[0, j], r[j]) for j in range(4))
        for row, r in zip(x, start, strict=True)
    ]
    assert_close(result.relevance, np.array(expected), 1e-9)


@pytest.mark.parametrize("case", reference_cases("lrp"))
def test_matches_theano(case, float64):
    rule = Epsilon(1e-4, bias="spread")
    if case["z_plus"]:
        rule = ZPlus(bias="ignore", spread_dead=True, stabilizer=0)

    def linear(x, kernel):
        return conv3d(x[:, None], kernel[None], padding="VALID")[:, 0]

    arguments = case["x"], case["kernel"], case.get("bias"), case["relevance_out"]
    assert_close(jax.jit(functools.partial(rule, linear))(*arguments), case["relevance_in"], 1e-12)


@functools.partial(jax.jit, static_argnums=0)
def dense_relevance(rule, *arguments):
    return rule(jnp.matmul, *arguments)


CONSERVING = [
    Epsilon(0, bias="spread"),
    Epsilon(0, bias="ignore"),
    ZPlus(bias="spread", spread_dead=True, stabilizer=0),
    Gamma(0.5, bias="spread", stabilizer=0),
    ZBox(-9.0, 9.0, stabilizer=0),
    Flat(stabilizer=0),
]


@pytest.mark.parametrize("rule", CONSERVING, ids=repr)
@given(seed=st.integers(0, 10**6))
def test_conserves_each_samples_relevance(rule, seed, float64):
    arguments = normal((4, 3), (3, 5), (5,), (4, 5), seed=seed, dtype=float)
    assert_close(dense_relevance(rule, *arguments).sum(1), arguments[-1].sum(1), 1e-9)


@pytest.mark.parametrize("rule", [*ONE_OF_EACH, Epsilon(0), ZPlus(stabilizer=0)], ids=repr)
def test_a_zero_preactivation_gives_no_nan(rule):
    x, kernel = jnp.array([[1.0, 1.0], [0.0, 0.0]]), jnp.array([[1.0, 0.0], [-1.0, 0.0]])

    def total(x, kernel):
        def model(x):
            return jax.nn.relu(x @ kernel) @ jnp.ones((2, 1))

        return lrp.explain(model, x, rules=rule, output_relevance=1.0).relevance.sum()

    results = jax.jit(jax.value_and_grad(total, (0, 1)))(x, kernel)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_a_rule_alone_works_in_float32_at_least():
    x, kernel = jnp.full(2, 300, jnp.float16), jnp.full((2, 1), 300, jnp.float16)
    result = Epsilon()(jnp.matmul, x, kernel, None, jnp.ones(1, jnp.float16))
    assert result.dtype == jnp.float32
    assert_close(result, np.full(2, 0.5))


def test_an_option_may_be_traced():
    arguments = normal((4, 3), (3, 5), (5,), (4, 5))
    swept = jax.jit(jax.vmap(lambda g: Gamma(g)(jnp.matmul, *arguments)))(jnp.array([0.0, 2.0]))
    assert_close(list(swept), [dense_relevance(r, *arguments) for r in (Epsilon(), Gamma(2.0))])


def test_composites_serve_as_static_arguments():
    first, second = {"a*": Flat(), "*": ZPlus()}, {"*": ZPlus(), "a*": Flat()}
    assert len({lrp.epsilon_plus(by_name=names) for names in (first, dict(first), second)}) == 2


ONES = np.ones((2, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: AlphaBeta(2, 0.5), ValueError, r"Pass AlphaBeta\(1.5, 0.5\)"),
        (lambda: AlphaBeta(0, -1), ValueError, "beta must be from 0"),
        (lambda: Epsilon(-1), ValueError, "epsilon must be from 0"),
        (lambda: Gamma(float("nan")), ValueError, "gamma must be from 0"),
        (lambda: Gamma("big"), TypeError, "gamma must be a number"),
        (lambda: ZPlus(bias="drop"), ValueError, "unknown bias 'drop'"),
        (lambda: ZBox(1, 0), ValueError, "low=1 and high=0"),
        (
            lambda: ZBox(np.zeros(3), 1)(jnp.matmul, *[ONES] * 4),
            ValueError,
            r"low has shape \(3,\)",
        ),
        (lambda: Flat()(jnp.matmul, ONES, ONES, None, ONES[0]), ValueError, "relevance has shape"),
        (lambda: lrp.Composite(conv=ZPlus, dense=Flat()), TypeError, r"Call it: ZPlus\("),
        (lambda: lrp.epsilon_plus(by_name={"a": 1}), TypeError, r"by_name\['a'\] must be a rule"),
        (lambda: lrp.epsilon_plus(by_name=[Flat()]), TypeError, "by_name must map"),
        (lambda: lrp.epsilon_plus(deviation=0), ValueError, "unknown deviation 0"),
        (lambda: lrp.epsilon_plus(attention="cp"), ValueError, "unknown attention 'cp'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("rules", "options"),
    [
        ({}, {}),
        ({"last": Flat()}, {}),
        ({"last": Gamma(bias="spread")}, {}),
        ({}, {"start_at": "activation_1", "output_relevance": jnp.ones_like}),
    ],
)
@pytest.mark.parametrize("after", [lambda a: a, lambda a: jnp.maximum(a, a[:, ::-1]), jnp.cos])
def test_gamma_between_relus_is_gamma(after, rules, options):
    """Wrapped in a function, the rule cannot learn from the engine that it may spare a product."""
    x, first, second, last, bias = normal((6, 4), (4, 5), (5, 5), (5, 2), (1, 5))

    def model(x):
        return after(jax.nn.relu(jax.nn.relu(x @ first) @ second + bias)) @ last + 1

    def plain(linear, *args):
        return Gamma()(linear.function, *args)

    maps = (
        lrp.explain(
            model, x, rules=lrp.Composite(conv=rule, dense=rule, **rules), **options
        ).relevance
        for rule in (Gamma(), plain)
    )
    assert_close(*maps, 1e-4)
