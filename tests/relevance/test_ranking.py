import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from layerkit import relevance
from layerkit.interop import from_torch
from layerkit.relevance import (
    Epsilon,
    Flat,
    Gamma,
    ZBox,
    epsilon_plus,
    explain,
    patches,
    rank_rules,
)
from layerkit.relevance.composites import Composite
from layerkit.relevance.metrics import candidates, explained
from tests.support import assert_close, normal

FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
DEFAULT = "epsilon_plus(conv=Gamma(0.25), dense=Gamma(0.25), last=Epsilon())"


def by_loop(logit, scores, removable=None):
    """The faithfulness of one sample's `scores`. `logit` takes a scale for each part."""
    parts = range(len(scores)) if removable is None else np.flatnonzero(removable)
    rising = sorted(parts, key=lambda part: scores[part])

    def without(order, fraction):
        scales = np.ones(len(scores))
        scales[order[: round(fraction * len(order))]] = 0
        return logit(scales)

    return np.mean([without(rising, f) - without(rising[::-1], f) for f in FRACTIONS])


def slopes(logit, scales):
    return np.array(
        [(logit(scales + h) - logit(scales - h)) / 2e-6 for h in 1e-6 * np.eye(len(scales))]
    )


def assert_scored_as_by_loops(ranking, logits, maps, removable=None):
    """`logits` has a function for each sample, and `maps` the relevance of the best candidate."""
    for index, (logit, scores) in enumerate(zip(logits, np.asarray(maps), strict=True)):
        whole = np.ones(len(scores))
        orders = {
            next(iter(ranking.candidates)): scores,
            "gradient × input": slopes(logit, whole),
            "integrated gradients": sum(slopes(logit, (k + 0.5) / 16 * whole) for k in range(16)),
        }
        for name, order in orders.items():
            expected = by_loop(logit, order, None if removable is None else removable[index])
            assert ranking.scores[name][index] == pytest.approx(expected, abs=1e-4), name


def test_a_sum_is_scored_as_by_hand():
    """Of the parts 1 to 10, the k largest exceed the k smallest by k(10 − k)."""
    x = np.float32([[3, 1, 4, 10, 5, 9, 2, 6, 8, 7, 100]] * 2)

    def backwards(linear, x, kernel, bias, relevance):
        return -x

    def broken(linear, x, kernel, bias, relevance):
        return x * jnp.nan

    tried = [broken, backwards, Flat(), None]
    ranking = rank_rules(lambda x: x @ np.ones((11, 1)), x, candidates=tried, removable=x < 100)
    best = np.mean([k * (10 - k) for k in (1, 3, 5, 7, 9)])
    assert list(ranking.candidates) == [DEFAULT, "Flat()", "backwards", "broken"]
    assert [ranking.scores[name][0] for name in list(ranking.candidates)[:3]] == [best, 0, -best]
    assert ranking.best == ranking.default == eval(DEFAULT, vars(relevance))
    lines = [" ".join(line.split()) for line in str(ranking).splitlines()]
    assert lines[1] == f"{DEFAULT} 17.00 ± 0.00 best the default"
    assert lines[-3:-1] == ["backwards -17.00 ± 0.00 -34.00 ± 0.00", "broken not finite not finite"]


def test_the_table_has_standard_errors_and_says_when_nothing_beats_chance():
    scores = {"ours": np.array([1.0, 3.0]), "random order": np.array([2.0, 1.0])}
    text = str(relevance.Ranking(scores, {"ours": epsilon_plus()}, epsilon_plus(), (2, 3)))
    assert "2.00 ± 1.00" in text and "-0.50 ± 1.50" in text
    assert "2 samples, in patches of 2×3" in text and "No candidate clearly beats" in text


def test_a_softmax_with_a_baseline_and_keywords_is_scored_in_batches_as_by_loops():
    x, baseline, shifts, first, second = normal((3, 7, 2), (2,), (3, 5), (14, 5), (5, 3))
    gains, target = np.float32([1, 0.5, 2]), np.array([2, 0, 1])

    def model(x, shifts, *, gains, train=True):
        assert not train
        hidden = jnp.tanh(x.reshape(len(x), -1) @ first / 3 + shifts)
        return jax.nn.softmax(gains[:, None] * hidden @ second)

    def logit(index, scales):
        mixed = baseline + scales[:, None] * (x[index] - baseline)
        y = gains[index] * np.tanh(mixed.ravel() @ first / 3 + shifts[index]) @ second
        return y[target[index]] - y.mean()

    options = {"target": target, "centered": True, "gains": gains, "train": False}
    ranking = rank_rules(
        model, x, shifts, candidates=[Gamma()], baseline=baseline, batch_size=2, **options
    )
    maps = explain(model, x, shifts, rules=ranking.best, **options).relevance.sum(-1)
    assert_scored_as_by_loops(ranking, [functools.partial(logit, i) for i in range(3)], maps)


TABLE, POSITIONS, HEAD = normal((9, 4), (6, 4), (4, 2))
LOOKUPS = {
    "indexing": lambda ids: jnp.asarray(TABLE)[ids],
    "one-hot": lambda ids: jax.nn.one_hot(ids, 9) @ TABLE,
    "moved": lambda ids: jnp.take(TABLE, jnp.pad(ids.T, [(1, 0), (0, 0)])[::-1], 0)[
        -2::-1
    ].swapaxes(0, 1),
    "mapped": lambda ids: jnp.asarray(TABLE[::-1])[jnp.asarray(np.arange(9)[::-1])[ids]],
}


@pytest.mark.parametrize(
    ("lookup", "baseline"), [("indexing", None), ("one-hot", None), ("moved", 3), ("mapped", None)]
)
def test_tokens_are_removed_through_their_embeddings(lookup, baseline):
    tokens = np.array([[1, 5, 2, 8, 7, 4], [6, 2, 4, 7, 0, 0]])

    def model(ids):
        return (jnp.tanh(LOOKUPS[lookup](ids) + POSITIONS[None]) * (ids != 0)[..., None]).sum(
            1
        ) @ HEAD

    def logit(ids, scales):
        filler = 0 if baseline is None else TABLE[baseline]
        rows = filler + scales[:, None] * (TABLE[ids] - filler)
        return np.tanh(rows + POSITIONS)[ids != 0].sum(0) @ HEAD[:, 1]

    options = {"target": 1, "removable": tokens != 0, "baseline": baseline}
    ranking = rank_rules(model, tokens, candidates=[None], **options)
    maps = jax.jit(lambda ids: explain(model, ids, target=1).relevance)(tokens)
    assert_scored_as_by_loops(
        ranking, [functools.partial(logit, t) for t in tokens], maps, tokens != 0
    )


def test_a_region_of_a_converted_segmenter_is_scored_as_in_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    source = nn.Sequential(nn.Conv3d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv3d(3, 2, 1)).eval()
    x = np.int16(3 * normal((2, 2, 4, 4, 3)))
    model = from_torch(source, torch.tensor(x).float())
    region = np.zeros((1, 2, 4, 4, 3), np.float32)
    region[0, 1, 1:3, 1:, :2] = 1

    def logit(scan, scales):
        spread = np.kron(scales.reshape(2, 2, 2), np.ones((2, 2, 2)))[..., :3]
        return np.sum(source.double()(torch.tensor(scan * spread)[None]).detach().numpy() * region)

    start = {"output_relevance": lambda y: y * region}
    rules = epsilon_plus(by_name={"0": Gamma()})
    ranking = rank_rules(model, x, candidates={"mine": rules}, patch_size=2, **start)
    assert ranking.patch_size == (2, 2, 2, 2)
    maps = jax.jit(lambda x: explain(model, x, rules=rules, **start).relevance)(np.float32(x))
    pooled = np.pad(maps, [(0, 0)] * 4 + [(0, 1)]).reshape(2, 2, *[2] * 6).sum((1, 3, 5, 7))
    assert_scored_as_by_loops(
        ranking, [functools.partial(logit, s) for s in x], pooled.reshape(2, 8)
    )


def test_a_hidden_channel_is_scored_as_the_model_cut_off_there():
    first, second = nnx.Linear(6, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 2, rngs=nnx.Rngs(1))
    x, options = normal((2, 6)), {"candidates": [Gamma()], "target": 2, "references": False}
    inner = rank_rules(nnx.Sequential(first, nnx.relu, second), x, start_at="layers/0", **options)
    assert_close(inner.scores, rank_rules(first, x, **options).scores)
    assert list(inner.scores) == ["Gamma(0.25)"]


def convolve(x, layout):
    kernel = np.ones((x.shape[layout.index("C")],) + (1,) * (x.ndim - 1), np.float32)
    numbers = layout, "IO" + layout.replace("N", "").replace("C", ""), layout
    return jax.lax.conv_general_dilated(x, kernel, kernel.shape[2:], "SAME", None, None, numbers)


@pytest.mark.parametrize(
    ("model", "shape", "patch"),
    [
        (lambda x: convolve(x, "NHWC"), (224, 224, 3), (16, 16, 3)),
        (lambda x: convolve(x / 2 - 1, "NCHW"), (3, 224, 224), (3, 16, 16)),
        (lambda x: convolve(x, "NCDHW"), (1, 128, 128, 128), (1, 16, 16, 16)),
        (lambda x: convolve(x[..., None], "NDHWC"), (128, 128, 128), (16, 16, 16)),
        (lambda x: convolve(x.swapaxes(1, 2), "NCW"), (2000, 64), (4, 64)),
        (lambda x: x @ np.ones((12, 2)), (30, 12), (1, 12)),
        (lambda x: x @ np.ones((30, 2)), (30,), (1,)),
    ],
)
def test_default_patches_span_the_channels_wherever_they_are(model, shape, patch):
    graph = explained.trace_logits("test", model, jnp.zeros((1, *shape)), ())
    assert patches.patch_shape("test", None, graph) == patch


def default_candidates(model, x):
    plan = explained.plan_of(explained.trace_tagged("test", model, x, ()))
    return candidates.name_candidates("test", None, plan)


def test_the_default_candidates_suit_the_model_and_are_named_as_they_are_written():
    rngs, x = nnx.Rngs(0), jnp.ones((1, 4, 4))
    attention = nnx.MultiHeadAttention(1, 4, decode=False, rngs=rngs)

    def stacked(x):
        return jax.lax.scan(
            lambda h, w: (jnp.tanh(h @ w[0]) @ w[1], None), x, np.ones((2, 2, 4, 4))
        )[0]

    models = [nnx.Conv(4, 4, 3, rngs=rngs), attention, stacked]
    convolutional, attending, scanned = found = [default_candidates(model, x) for model in models]
    assert {"Epsilon(0.01)", "epsilon_plus(conv=Gamma(0.25))"} <= set(convolutional)
    assert {each.attention for each in attending.values()} == {"attn_lrp", "cp_lrp"}
    assert list(scanned) == [
        "Gamma(0.25)",
        "Epsilon()",
        "Epsilon(0.01)",
        "epsilon_plus(conv=Gamma(0.25), dense=Gamma(0.1))",
    ]
    for name, composite in (pair for named in found for pair in named.items()):
        rules = eval(name, vars(relevance))
        assert composite in (rules, Composite(conv=rules, dense=rules) if callable(rules) else None)
    boxed = epsilon_plus(by_name={"a": ZBox(np.zeros(3), 1)}, dense=Epsilon(bias="ignore"))
    assert candidates.describe(boxed) == (
        "epsilon_plus(dense=Epsilon(bias='ignore'), by_name={'a': ZBox(..., 1)})"
    )


X, IDS = np.ones((2, 3), np.float32), np.ones((2, 3), int)


def embed(ids):
    return jnp.asarray(TABLE)[ids].sum(1)


def embed_in_a_scan(ids):
    return jax.lax.scan(lambda h, i: (h + embed(i[:, None]), None), jnp.zeros((2, 4)), ids.T)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rank_rules(X, jnp.sin), "model must be callable"),
        (lambda: rank_rules(jnp.sin, (X, X)), "x must be one array"),
        (lambda: rank_rules(jnp.sin, X[0]), r"pass x\[None\]"),
        (lambda: rank_rules(jnp.sin, X[:0]), "no samples"),
        (lambda: jax.jit(lambda: rank_rules(jnp.sin, X))(), "outside jit"),
        (lambda: rank_rules(jnp.sin, X, candidates=Epsilon()), "Pass a list"),
        (lambda: rank_rules(jnp.sin, X, candidates=[]), "at least one"),
        (lambda: rank_rules(jnp.sin, X, candidates=[epsilon_plus]), r"Call it: epsilon_plus\("),
        (lambda: rank_rules(jnp.sin, X, candidates={"random order": None}), "is taken"),
        (lambda: rank_rules(jnp.sin, X, rules=Epsilon()), "candidates"),
        (lambda: rank_rules(jnp.sin, X, stop_at="a"), "removes parts of x"),
        (lambda: rank_rules(jnp.sin, X, patchsize=2), "Did you mean 'patch_size'"),
        (lambda: rank_rules(jnp.sin, X, patch_size=3), "smaller patch_size"),
        (lambda: rank_rules(jnp.sin, X, removable=X.T), r"removable has shape \(3, 2\)"),
        (lambda: rank_rules(jnp.sin, X, batch_size=0), "batch_size must be at least 1"),
        (lambda: rank_rules(jnp.sin, X, target=3), "target 3 is outside"),
        (lambda: rank_rules(jnp.sin, X, output_relevance=0 * X), "region is not empty"),
        (lambda: rank_rules(jnp.sin, X * np.nan), "sample 0 is not finite"),
        (
            lambda: rank_rules(lambda x: 1 / x, X, candidates=[None], references=False),
            "another baseline",
        ),
        (lambda: rank_rules(lambda x: x.sum(1), X), r"y\[:, None\]"),
        (lambda: rank_rules(lambda x: x.sum(0), X), "for each of the 2 samples"),
        (lambda: rank_rules(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), X), "rank_rules.*training mode"),
        (lambda: rank_rules(embed, IDS, baseline=0.5), "the id of a token"),
        (lambda: rank_rules(embed_in_a_scan, IDS), "pass the embeddings as x"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_default_and_the_first_composite_find_a_burst_about_as_often_as_any(seed):
    from benchmarks import bursts

    outcome = bursts.run(seed)
    assert outcome.accuracy >= 90
    rates = np.array(list(outcome.hits.values()))
    assert np.all(np.minimum(rates[0], outcome.hits[DEFAULT]) >= rates.max(0) - 5)
    # Or else any choice would do.
    assert rates[0, 1] >= outcome.hits["epsilon_plus()"][1] + 15
