"""Where PyTorch raises on a tensor's values, so does the converted model, when it runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache

from layerkit._core import native
from layerkit.interop import from_torch
from layerkit.relevance import explain
from tests.support import assert_close, normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from tests.interop.comparison import Calling  # noqa: E402

X = normal((3, 4))
RAISED = (jax.errors.JaxRuntimeError, ValueError)


def with_values_at(x, at):
    x = x.clone()
    x[at] = 1.0
    return x


def with_values_where(x, mask):
    x = x.clone()
    x[mask] = torch.ones(2, 4)
    return x


def diagonal(x, entries):
    return torch.diag(entries.float())


# Each is a function of X and three integers, good and bad values for those, and the message.
GOOD = [0, 2, 1]
CASES = {
    "embedding": (lambda x, i: F.embedding(i, x), [0, 3, 1], "embedding's index is 3.*0 to 2"),
    "negative embedding": (lambda x, i: F.embedding(i, x), [0, -1, 1], "index is -1"),
    "bag": (lambda x, i: F.embedding_bag(i[None], x), [5, 0, 0], "embedding's index is 5"),
    "offsets": (lambda x, i: F.embedding_bag(i * 0, x, i.sort()[0]), [1, 2, 2], "start at 0"),
    "index": (lambda x, i: x[:, i - 4], [0, -1, 1], "axis 1 is -5.*-4 to 3"),
    "index_put": (with_values_at, [0, 3, 1], "axis 0 is 3"),
    "mask": (lambda x, i: with_values_where(x, i > 0), [1, 1, 1], "than the 2 values"),
    "index_select": (lambda x, i: x.index_select(1, i), [0, -1, 1], "index_select's index is -1"),
    "index_add": (lambda x, i: x.index_add(0, i, x), [0, -1, 1], "index_add's index is -1"),
    "index_copy": (lambda x, i: x.index_copy(0, i, 2 * x), [0, 3, 1], "index_copy's index is 3"),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2.0), [0, 3, 1], "is 3"),
    "take": (lambda x, i: x.take(i), [0, 12, 1], "is 12"),
    "gather": (lambda x, i: x.gather(1, i[:, None]), [0, 4, 1], "gather's index is 4"),
    "scatter": (lambda x, i: x.scatter(1, i[:, None], 2.0), [0, -1, 1], "scatter's index is -1"),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(1, i[None], x, "amax"), [4, 0, 0], "is 4"),
    "masked_scatter": (lambda x, i: x[:, 0].masked_scatter(i > 0, x[0, :2]), [1, 1, 1], "2 values"),
    "cross_entropy": (F.cross_entropy, [0, 255, 1], "class label is 255.*0 to 3"),
    "margin": (F.multi_margin_loss, [0, 4, 1], "class label is 4"),
    "one_hot": (lambda x, i: F.one_hot(i, 4) * x, [0, 4, 1], "one_hot is 4"),
    "unpool": (lambda x, i: F.max_unpool1d(x[None, 0, :3], i[None], 2), [0, 6, 1], "6"),
    "floor_divide": (lambda x, i: 7 // (i + 1), [0, -1, 1], "divided by zero"),
    "trunc": (lambda x, i: i.div(i + 1, rounding_mode="trunc"), [0, -1, 1], "divided by zero"),
    "remainder": (lambda x, i: i % (i + 1), [0, -1, 1], "divided by zero"),
    "entropy": (lambda x, i: F.binary_cross_entropy(i / 2, i / 4), [0, 3, 1], r"outside \[0, 1\]"),
    "bernoulli": (lambda x, i: torch.bernoulli(i.ne(1) * (i / 2)), [0, 3, 1], "outside"),
    "cholesky": (lambda x, i: torch.linalg.cholesky(diagonal(x, i + 1)), [0, -2, 1], "definite"),
    "inverse": (lambda x, i: diagonal(x, i + 1).inverse(), [0, -1, 1], "singular"),
    "solve": (lambda x, i: torch.linalg.solve(diagonal(x, i + 1), x), [0, -1, 1], "singular"),
}


@pytest.fixture(scope="module")
def every_case():
    net = Calling(
        lambda _, x, rows: [f(x, i) for (f, *_), i in zip(CASES.values(), rows, strict=True)]
    )
    good = np.tile(np.int32(GOOD), (len(CASES), 1))
    return net, from_torch(net, X, torch.tensor(good).long()), good


def test_good_values_pass(every_case):
    net, model, good = every_case
    expected = net(torch.tensor(X), torch.tensor(good).long())
    for ours, theirs in zip(model(X, good), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_bad_values_raise(every_case, name):
    _, model, good = every_case
    function, bad, message = CASES[name]
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.tensor(X), torch.tensor(bad))
    rows = good.copy()
    rows[list(CASES).index(name)] = bad
    with pytest.raises(RAISED, match=message):
        jax.block_until_ready(model(X, rows))


def test_a_convolution_of_integers_is_exact_or_raises():
    x, weight = torch.arange(128).reshape(1, 2, 8, 8), torch.arange(-9, 9).reshape(1, 2, 3, 3)
    model = from_torch(Calling(lambda _, x: F.conv2d(x, weight)), x)
    np.testing.assert_array_equal(model(x.numpy()), F.conv2d(x, weight))
    with pytest.raises(RAISED, match="convolution of integers"):
        jax.block_until_ready(model(x.numpy() * 100_001))


@pytest.mark.parametrize("function", [lambda i: i // 0, lambda i: i**-1])
def test_bad_numbers_raise_before_the_program_runs(function):
    with pytest.raises(ValueError, match=r"from_torch.*(divided by zero|negative|power -1)"):
        from_torch(Calling(lambda _, i: function(i)), np.int32(GOOD))(np.int32(GOOD))


TOKENS = np.int32([[0, 4, 1], [2, 2, 3]])
UNKNOWN = np.int32([[0, 4, 1], [2, 7, 3]])


@pytest.fixture(scope="module")
def reader():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(5, 4), nn.Flatten(-2), nn.Linear(12, 2, bias=False)).eval()
    return net, from_torch(net, torch.tensor(TOKENS).long())


def on_two_devices(model, tokens):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "batch")
    spec = jax.sharding.PartitionSpec("batch")
    return jax.shard_map(model.__call__, mesh=mesh, in_specs=spec, out_specs=spec)(tokens)


@pytest.mark.parametrize(
    "transformed",
    [
        lambda model, tokens: jax.vmap(model.__call__)(tokens),
        lambda model, tokens: jax.lax.map(model.__call__, tokens),
        lambda model, tokens: nnx.grad(lambda model: model(tokens).sum())(model),
        lambda model, tokens: explain(model, tokens).relevance,
    ],
    ids=["vmap", "scan", "grad", "explain"],
)
def test_under_a_transformation(reader, transformed):
    function = jax.jit(transformed)
    assert all(jnp.isfinite(y).all() for y in jax.tree.leaves(function(reader[1], TOKENS)))
    with pytest.raises(RAISED, match="index is 7"):
        jax.block_until_ready(function(reader[1], UNKNOWN))


def test_the_check_leaves_relevance_as_it_is(reader):
    net, model = reader
    terms = net[0](torch.tensor(TOKENS).long()) * net[2].weight[1].reshape(3, 4)
    explanation = jax.jit(lambda model: explain(model, TOKENS, target=1))(model)
    assert_close(explanation.relevance, terms.sum(-1).detach().numpy(), 1e-3)
    assert [layer.kind for layer in explanation.layers] == ["embedding", "dense"]


def test_on_two_devices(reader):
    assert_close(jax.jit(on_two_devices)(reader[1], TOKENS), reader[1](TOKENS))
    with pytest.raises(RAISED, match="index is 7"):
        jax.block_until_ready(jax.jit(on_two_devices)(reader[1], UNKNOWN))


def test_without_the_kernels(reader, monkeypatch):
    def unavailable(*_):
        raise native.UnavailableError("not built")

    monkeypatch.setattr(native, "load", unavailable)
    function = jax.jit(lambda tokens: reader[1](tokens))
    assert jnp.isfinite(function(TOKENS[:1])).all()
    with pytest.raises(RAISED, match="index is 7"):
        jax.block_until_ready(function(UNKNOWN[1:]))


def test_an_exported_program_gives_nan(reader):
    exported = jax.export.export(jax.jit(reader[1].__call__))(TOKENS)
    assert_close(exported.call(TOKENS), reader[1](TOKENS))
    assert jnp.isnan(exported.call(UNKNOWN)).all()


def test_constant_indices_need_no_check():
    indices = torch.tensor(GOOD)
    model = from_torch(Calling(lambda _, x: x[indices] + x.gather(1, indices[:, None])), X)
    assert "custom-call" not in jax.jit(model.__call__).lower(X).compile().as_text()


def test_the_persistent_cache_serves_a_program_with_a_check(reader, tmp_path, caplog):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    try:
        jax.jit(lambda tokens: reader[1](tokens))(TOKENS)
        with jax.log_compiles(), pytest.raises(RAISED, match="index is 7"):
            jax.block_until_ready(jax.jit(lambda tokens: reader[1](tokens))(UNKNOWN))
    finally:
        configure(before)
    assert "cache hit" in caplog.text
