"""`save` and `load`, against PyTorch at sizes that the module has never met."""

import collections
import json
import math
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import layerkit
from layerkit.interop import Frozen, from_torch, load, save, torch_state_dict
from layerkit.relevance import explain
from tests.support import ROOT, assert_close, normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from tests.interop.comparison import (  # noqa: E402
    Calling,
    assert_matches,
    assert_same_output,
    randomised,
)
from tests.interop.test_backend import Reversal  # noqa: E402


def reopened(net, tmp_path, *args, **kwargs):
    save(from_torch(net, *args, **kwargs), tmp_path / "model.safetensors")
    return load(tmp_path / "model.safetensors")


def unet():
    """It takes even lengths."""

    def forward(self, x):
        skip = self.norm(self.first(x)).relu_()
        return self.last(skip + F.interpolate(self.down(skip), scale_factor=2)).mean(-1)

    torch.manual_seed(0)
    first, down = nn.Conv1d(2, 3, 3, padding=1).requires_grad_(False), nn.Conv1d(3, 3, 2, 2)
    members = {"first": first, "norm": nn.BatchNorm1d(3), "down": down, "last": nn.Conv1d(3, 2, 1)}
    return randomised(Calling(forward, **members)).eval()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "unet.safetensors"
    save(from_torch(unet(), torch.zeros(1, 2, 8)), path)
    return path


@given(st.integers(1, 5), st.integers(2, 40))
def test_any_size_that_the_model_takes(path, batch, half):
    assert_same_output(load(path), unet(), normal((batch, 2, 2 * half)))


def test_it_trains_as_the_source_does(path):
    model = load(path)
    assert model.norm.use_running_average and type(model.first.weight) is Frozen
    model.train()
    assert_matches(unet().train(), normal((3, 2, 12)), model=model)


def test_it_is_frozen_explained_pickled_and_saved_again(path, tmp_path):
    model, original, x = load(path), from_torch(unet(), torch.zeros(1, 2, 8)), normal((2, 2, 6))
    assert_close(layerkit.freeze(model)(x), original(x))
    assert_close(explain(model, x).relevance, explain(original, x).relevance)
    assert_close(pickle.loads(pickle.dumps(model))(x), original(x))
    model.last.bias[...] += 1
    save(model, tmp_path / "again")
    assert_close(load(tmp_path / "again")(x), original(x) + 1)


def test_the_weights_have_pytorchs_names_and_types(path):
    arrays, expected = safetensors.numpy.load_file(path), unet().state_dict()
    torch.testing.assert_close({k: torch.tensor(x) for k, x in arrays.items()}, expected)
    assert torch_state_dict(load(path)).keys() == expected.keys()


def test_it_opens_without_torch(path):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy as np; from layerkit.interop import load\n"
        "print(load(sys.argv[1])(np.ones((2, 2, 10), '>i2')).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path])
    assert_close(np.float32(json.loads(printed)), unet()(torch.ones(2, 2, 10)).detach().numpy())


def test_a_size_that_fails_a_guard_says_which_serve(path):
    with pytest.raises(ValueError, match=r"unet.*\(1, 2, 11\).*axis 2 .* 6, 8, 10, 12, 14, 16\."):
        load(path)(np.ones((1, 2, 11)))
    with pytest.raises(ValueError, match=r"axis 1 of argument 0, the nearest .* are 2\."):
        load(path)(np.ones((1, 8, 8)))
    with pytest.raises(ValueError, match=r"saved for \(1, 2, 8\)"):
        load(path)(np.ones((2, 8)))


def test_calls_that_the_file_has_no_program_for(path):
    model, x = load(path), np.ones((1, 2, 8))
    with pytest.raises(TypeError, match=r"takes \(array\), but got \(array, scale=2\)"):
        model(x, scale=2)
    with pytest.raises(TypeError, match=r"bool, but .* takes float32"):
        model(x > 0)
    model.norm.train()
    with pytest.raises(ValueError, match="a mix of modes"):
        model(x)
    model.eval()
    model.last.bias.set_value(np.zeros(3, np.float32))
    with pytest.raises(ValueError, match=r"last.bias is now float32\[3\]"):
        model(x)


def _with_table(self, x):
    return self.layer(x) + torch.arange(x.shape[1])[:, None] / x.shape[1] ** 0.5


def _by_size(self, x):
    return self.layer(x) * (2 if x.shape[1] > 6 else 3)


def _telling_symbols_apart(self, x):
    return self.layer(x) * (2 if type(x.shape[1]) is int else 3)


def _telling_long_ones_apart(self, x):
    return self.layer(x) * (2 if isinstance(x.shape[1], int) and x.shape[1] > 6 else 3)


def _by_a_share(self, x):
    return self.layer(x)[:, : math.ceil(x.shape[1] * 0.1 * 3)]


def _rounding_a_table(self, x):
    return self.layer(x) + (torch.linspace(0, 1, x.shape[1]) * 3).floor()[:, None]


SEQUENCES = {
    "a table of positions": _with_table,
    "a slice of the whole batch": lambda m, x: m.layer(x)[:, 0],
    "a max pool": lambda m, x: F.max_pool1d(m.layer(x).mT, 2, ceil_mode=True),
    "one row of a table": lambda m, x: m.layer(x) + torch.arange(x.shape[1])[None, :1, None],
    "a custom backward": lambda m, x: Reversal.apply(m.layer(x)).tanh(),
    "a branch on values": lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [m.layer(x)]),
    "a decomposition": lambda m, x: torch.addcdiv(m.layer(x), x, x.exp()).diff(dim=1),
    "writes and infinities": lambda m, x: m.layer(x).masked_fill_(x > 9, -torch.inf).softmax(-1),
}


@pytest.mark.filterwarnings("error:save")
@pytest.mark.parametrize("name", SEQUENCES)
def test_programs_hold_for_other_lengths(name, tmp_path):
    net = Calling(SEQUENCES[name], layer=nn.Linear(4, 4))
    assert_matches(net, normal((3, 9, 4)), model=reopened(net, tmp_path, torch.ones(2, 5, 4)))


@pytest.mark.slow
def test_recurrent_layers_and_attention_hold_for_other_lengths(tmp_path):
    def forward(self, x):
        y = self.gru(self.lstm(x)[0].transpose(0, 1))[0]
        return self.attention(y, y, y, need_weights=False)[0]

    lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
    net = Calling(forward, lstm=lstm, gru=nn.GRU(4, 4), attention=nn.MultiheadAttention(4, 2))
    assert_matches(net, normal((3, 9, 4)), model=reopened(net, tmp_path, torch.ones(2, 5, 4)))


@pytest.mark.filterwarnings("ignore:save")
@pytest.mark.parametrize(
    "forward",
    [_by_size, _telling_symbols_apart, _telling_long_ones_apart, _rounding_a_table, _by_a_share],
)
def test_a_program_is_never_used_where_it_does_not_hold(forward, tmp_path):
    net = Calling(forward, layer=nn.Linear(4, 4))
    model, (short, long) = from_torch(net, torch.ones(2, 5, 4)), normal((2, 5, 4), (2, 9, 4))
    save(model, tmp_path / "model")
    assert_same_output(load(tmp_path / "model"), net, short)
    with pytest.raises(ValueError, match="make it once"):
        load(tmp_path / "model")(long)
    model(long)
    save(model, tmp_path / "model")
    assert_same_output(load(tmp_path / "model"), net, long)


def test_a_file_that_holds_for_one_length_says_so_and_takes_any_batch(tmp_path):
    net = Calling(_telling_symbols_apart, layer=nn.Linear(4, 4))
    with pytest.warns(RuntimeWarning, match=r"fixes the axes \[1\] of \(2, 5, 4\)"):
        model = reopened(net, tmp_path, torch.ones(2, 5, 4))
    assert_same_output(model, net, normal((7, 5, 4)))


def test_a_symbolic_export_that_would_not_end_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("layerkit.interop.exporting.tracing._MOST_SYMBOLIC_SECONDS", -1)
    with pytest.warns(RuntimeWarning, match="fixes the axes"):
        model = reopened(net := nn.Linear(4, 4), tmp_path, torch.ones(2, 4))
    assert_same_output(model, net, normal((2, 4)))


def test_keywords_and_structured_results(tmp_path):
    pair = collections.namedtuple("Pair", "scores kept")

    def forward(self, tokens, *, mask, scale):
        return {"pair": pair(self.table(tokens) * mask[..., None] * scale, mask.sum()), "n": 1}

    net = Calling(forward, table=nn.Embedding(5, 2).bfloat16())
    example = {"mask": torch.ones(2, 3, dtype=bool), "scale": 2}
    model = reopened(net, tmp_path, torch.zeros(2, 3, dtype=int), **example)
    tokens, mask = np.array([[4, 0, 1, 2]]), np.array([[1, 0, 1, 1]], bool)
    result = jax.jit(lambda tokens: model(tokens, scale=2, mask=mask))(tokens)
    scores, kept = result["pair"]
    expected = net(torch.tensor(tokens), mask=torch.tensor(mask), scale=2)["pair"].scores
    assert np.array_equal(scores, expected.detach().float()) and result["pair"].kept == kept == 3
    with pytest.raises(ValueError, match=r"axis 1|not together"):
        model(tokens, mask=mask[:, :3], scale=2)


def test_dropout_goes_on_with_its_stream(tmp_path):
    model, x = from_torch(nn.Dropout(), torch.ones(40), rngs=nnx.Rngs(7)), np.ones(40, np.float32)
    model(x)
    save(model, tmp_path / "model")
    assert np.array_equal(load(tmp_path / "model")(x), model(x))


def test_from_torch_stops_exporting_once_it_has_met_some_shapes(monkeypatch):
    exports, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: exports.append(1) or export(*a, **k)
    )
    model = from_torch(net := unet(), torch.zeros(2, 2, 4))
    for length in range(6, 20, 2):
        jax.eval_shape(model, np.ones((2, 2, length), np.float32))
    exports.clear()
    assert_same_output(model, net, normal((3, 2, 50)))
    assert not exports
    assert_same_output(model, net, normal((1, 2, 50)))
    assert exports


def edited(path, tmp_path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {
            key: changes.get(key.split(".")[1], str)(x) for key, x in file.metadata().items()
        }
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), tmp_path / "edited", metadata)
    return tmp_path / "edited"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": lambda _: "2"}, "has version 2.*Upgrade"),
        ({"model": lambda text: text.replace("conv1d.", "conv9d.")}, "uses conv9d.*Upgrade"),
        ({"model": lambda text: text.replace('"//"', '"exec"')}, "uses exec"),
        ({"model": lambda text: text[:-9]}, "is damaged"),
        ({"model": lambda text: text.replace('"path":"last"', '"path":"__class__"')}, "is damaged"),
    ],
)
def test_a_newer_or_damaged_file(path, tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"edited {message}"):
        load(edited(path, tmp_path, **changes))


def test_a_truncated_foreign_or_missing_file(path, tmp_path):
    whole, file = path.read_bytes(), tmp_path / "other"
    for contents in (b"", whole[:100], whole[:-1], pickle.dumps({"weight": 1})):
        file.write_bytes(contents)
        with pytest.raises(ValueError, match="other is truncated, or is no safetensors file"):
            load(file)
    safetensors.numpy.save_file({"weight": np.ones(2)}, file)
    with pytest.raises(ValueError, match="other holds weights, but no program"):
        load(file)
    with pytest.raises(FileNotFoundError, match=r"no file .*missing"):
        load(tmp_path / "missing")


def test_a_failed_save_leaves_the_old_file_whole(path, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    (target := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        save(load(path), target)
    with pytest.raises(TypeError, match="module is a Linear"):
        save(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), target)
    assert target.read_bytes() == b"old" and list(tmp_path.iterdir()) == [target]
    assert path.stat().st_mode == target.stat().st_mode


def stored_source():
    """Its program has each kind of step, of write and of value that version 1 of the format has."""

    def forward(self, x, *, scale):
        self.head.weight.data = self.head.weight.data.clamp(-0.4, 0.4)
        y = self.drop(self.norm(self.conv(torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]))))
        y[:, 0] *= scale
        y = self.lstm(Reversal.apply(y).transpose(1, 2))[0]
        y = y + torch.tensor([1.0, -2.0]) / x.shape[-1] ** 0.5
        return {"scores": self.head(y.masked_fill(y > 9, -torch.inf))}, None

    layers = {"conv": nn.Conv1d(2, 3, 2, 2), "norm": nn.BatchNorm1d(3), "drop": nn.Dropout()}
    net = Calling(forward, **layers, lstm=nn.LSTM(3, 2, batch_first=True), head=nn.Linear(2, 2))
    return net.eval()


def test_a_file_of_version_1_opens_whole():
    """Never write this file again."""
    file, net = ROOT / "tests" / "data" / "saved" / "version_1.safetensors", stored_source()
    arrays = safetensors.numpy.load_file(file)
    net.load_state_dict({key: torch.tensor(arrays[key]) for key in net.state_dict()})
    model, x = load(file), normal((3, 2, 14))
    tensor = torch.tensor(x, requires_grad=True)
    expected = net(tensor, scale=0.5)[0]["scores"]
    scores, pullback = jax.vjp(lambda x: nnx.clone(model)(x, scale=0.5)[0]["scores"], x)
    assert_close(scores, expected.detach().numpy())
    assert_close(
        pullback(np.ones_like(scores))[0], torch.autograd.grad(expected.sum(), tensor)[0].numpy()
    )
    model.train()
    model(x, scale=0.5), net.train()(tensor, scale=0.5)
    assert_close(model.norm.running_var[...], net.norm.running_var.numpy())


def test_a_second_process_compiles_nothing_with_jaxs_persistent_cache(path, tmp_path):
    script = (
        "import sys, jax, numpy as np; from layerkit.interop import load\n"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event))\n"
        "load(sys.argv[1])(np.ones((2, 2, 10), np.float32))"
    )
    settings = {"COMPILATION_CACHE_DIR": tmp_path, "PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    environment = os.environ | {f"JAX_{name}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-c", script, path]
    first, second = (subprocess.check_output(command, env=environment) for _ in range(2))
    assert b"cache_misses" in first and b"cache_hits" in second and b"cache_misses" not in second
