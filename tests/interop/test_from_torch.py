"""The module that `from_torch` makes: its state, modes and sizes, and JAX's transformations."""

import collections
import copy
import dataclasses
import pickle
import subprocess
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.errors import TraceContextError

from layerkit.interop import from_torch, load_torch, torch_state_dict
from layerkit.relevance import epsilon_plus, explain
from tests.relevance.zennit_peer import import_zennit
from tests.support import assert_close, normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.interop.comparison import (  # noqa: E402
    Calling,
    as_numpy,
    assert_matches,
    assert_same_output,
    randomised,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

X = normal((2, 2, 6))


def small_net(dropout=0.0):
    torch.manual_seed(0)
    layers = {
        "conv": nn.Conv1d(2, 3, 3, bias=False),
        "norm": nn.BatchNorm1d(3),
        "head": nn.Sequential(
            nn.ReLU(), nn.Dropout(dropout), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(3, 2)
        ),
    }
    return randomised(nn.Sequential(collections.OrderedDict(layers)))


@pytest.fixture(scope="module")
def converted():
    return from_torch(small_net().eval(), X)


@pytest.fixture
def model(converted):
    """In eval mode. The copies share their exports and compilations."""
    return nnx.clone(converted)


def test_variables_have_pytorchs_names(model):
    def names(kind):
        return {".".join(path) for path, _ in nnx.to_flat_state(nnx.state(model, kind))}

    assert names(nnx.Param) == set(dict(small_net().named_parameters()))
    assert names(nnx.BatchStat) == set(dict(small_net().named_buffers()))
    assert names(...) == set(small_net().state_dict())
    assert model.head[-1] is model["head"][4]


def test_modes(model):
    net = small_net().eval()
    assert_same_output(model, net, X)
    model.train()
    assert_matches(net.train(), X, model=model)
    assert_same_output(nnx.view(model, use_running_average=True, deterministic=True), net.eval(), X)
    model.norm.eval()
    net.train().norm.eval()
    assert_same_output(model, net, X)
    assert model.norm.num_batches_tracked[...] == 1


def test_it_starts_in_mixed_modes_and_obeys_an_overridden_train():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    net = Frozen(nn.BatchNorm1d(2), nn.BatchNorm1d(2)).train()
    model = from_torch(net, X)
    assert_same_output(model, net, X)
    model.eval()
    model.train()
    assert_same_output(model, net, X)
    assert_close(torch_state_dict(model), as_numpy(net.state_dict()))


def test_other_sizes_and_types(model):
    net = small_net().eval()
    assert_same_output(model, net, normal((1, 2, 9)))
    scan = np.asfortranarray((X * 100).astype(np.int16))
    for x in (scan, scan.astype(np.float64), torch.tensor(scan)):
        assert_close(model(x), model(scan.astype(np.float32)), 0)
    with pytest.raises(ValueError, match=r"shape \[\(2, 6, 2\)\].*channels first"):
        model(X.mT)


def test_a_second_call_compiles_nothing(model, caplog):
    model(X)
    with jax.log_compiles():
        nnx.clone(model)(X + 1)
        assert not caplog.records
        model(normal((3, 2, 4)))
        assert caplog.records


def test_other_weight_types(model, float64):
    nnx.update(model, jax.tree.map(lambda x: x.astype(float), nnx.state(model, nnx.Param)))
    model.norm.running_mean.set_value(model.norm.running_mean[...].astype(float))
    model.norm.running_var.set_value(model.norm.running_var[...].astype(float))
    expected = small_net().eval().double()(torch.tensor(X).double()).detach().numpy()
    assert_close(model(X), expected, 1e-12)


def test_bfloat16():
    net, x = nn.Linear(6, 2).bfloat16(), torch.tensor(X).bfloat16()
    y = from_torch(net, x)(X)
    assert y.dtype == jnp.bfloat16
    assert_close(y, net(x).float().detach().numpy(), 2e-2)


def test_the_source_is_unchanged_and_not_followed():
    net = small_net(0.5)
    before, seed = as_numpy(net.state_dict()), torch.get_rng_state()
    model = from_torch(net, X)
    assert all(module.training for module in net.modules())
    assert_close(as_numpy(net.state_dict()), before, 0)
    assert torch.equal(seed, torch.get_rng_state())
    net.conv.weight.data.zero_()
    net.head[0] = nn.Tanh()
    model.eval()
    assert_same_output(model, small_net().eval(), X[:1])


def test_transformations_and_copies(model):
    expected = model(X)
    assert_close(jax.jit(lambda model, x: model(x))(model, X), expected)
    assert_close(jax.vmap(model)(X[:, None])[:, 0], expected)
    for other in (
        nnx.merge(*nnx.split(model)),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(other(X), expected, 0)


def test_training_with_optax_and_the_way_back(model):
    net = small_net()
    model.train()
    ours = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    theirs = torch.optim.SGD(net.parameters(), 0.1)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(X)).sum())(model))

    for _ in range(3):
        step(model, ours)
        theirs.zero_grad()
        net(torch.tensor(X)).square().sum().backward()
        theirs.step()
    fresh = small_net()
    fresh.load_state_dict({k: torch.tensor(v) for k, v in torch_state_dict(model).items()})
    assert_close(as_numpy(fresh.state_dict()), as_numpy(net.state_dict()), 1e-4)


def test_orbax_and_load_torch(model, converted, tmp_path):
    model.train()
    model(X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        restored, loaded = nnx.clone(converted), nnx.clone(converted)
        nnx.update(restored, checkpointer.restore(tmp_path / "model", nnx.state(restored)))
    load_torch(loaded, torch_state_dict(model))
    assert_close([nnx.state(restored), nnx.state(loaded)], [nnx.state(model)] * 2, 0)


def test_explain_names_layers_as_pytorch_does(model):
    names = [layer.name for layer in jax.jit(explain)(model, X).layers]
    assert {"conv", "head/4"} <= set(names)
    assert any(name.startswith("head/0/") for name in names)


def test_the_map_is_zennits():
    zennit = import_zennit()
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2)),
        *(nn.Conv3d(4, 4, 2), nn.BatchNorm3d(4), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2)),
    )
    net, x = randomised(net).eval(), normal((2, 1, 6, 6, 6))
    net[1].weight.data[0] *= -1
    ours = jax.jit(lambda model: explain(model, x, target=1, rules=epsilon_plus()).relevance)(
        from_torch(net, x)
    )
    composite = zennit.composites.EpsilonPlus(
        canonizers=[zennit.canonizers.SequentialMergeBatchNorm()]
    )
    with zennit.attribution.Gradient(net, composite) as attributor:
        _, theirs = attributor(torch.tensor(x), lambda output: output.detach() * torch.eye(2)[1])
    assert_close(ours, theirs.detach().numpy(), 1e-4)


def test_shared_weights_stay_shared():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    net = Calling(lambda m, x: m.again(m.second(m.first(x))) * m.scale, first=first, second=second)
    net.again, net.scale = first, nn.Buffer(torch.tensor(2.0), persistent=False)
    model = from_torch(net, X)
    assert model.first.weight is model.second.weight
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 3
    assert_matches(net, X, model=model)


def test_a_limit_on_the_weights_does_not_bar_jit_in_eval_mode():
    def forward(m, x):
        m.fc.weight.data = m.fc.weight.data.renorm(2, 0, 0.1)
        return m.fc(x)

    net = Calling(forward, fc=nn.Linear(6, 2)).eval()
    assert_same_output(jax.jit(from_torch(net, X).__call__), net, X)


def test_jit_does_not_lose_what_a_weight_learns_in_eval_mode():
    def forward(m, x):
        m.fc.bias.data[:] = x.mean()
        return m.fc(x)

    with pytest.raises(TraceContextError):
        jax.jit(from_torch(Calling(forward, fc=nn.Linear(6, 2)).eval(), X).__call__)(X)


def test_an_argument_is_read_anew_when_its_attributes_change():
    class Settings:
        scale = 2

    settings = Settings()
    model = from_torch(Calling(lambda _, x, settings: x * settings.scale), X, settings)
    settings.scale = 3
    assert_close(model(X, settings), 3 * X)


def test_a_closure_over_the_model_uses_the_converted_weights():
    net = nn.Sequential(nn.Linear(6, 2))
    net.register_forward_hook(lambda _, inputs, output: output + net[0](inputs[0] ** 2))
    assert_matches(net, X)


@dataclasses.dataclass
class Scores:
    logits: object
    missing: object = None


Pair = collections.namedtuple("Pair", "low high")


def test_several_inputs_and_outputs():
    def forward(_, scans, scale, *, shift=None):
        first, second = scans.values()
        y = first * scale - second + (0 if shift is None else shift)
        return {"z": [y, None, 3], "a": Scores(y + 1), "pair": Pair(y.min(), y.max())}

    scans = {"t2": X, "t1": X**2}
    model = from_torch(Calling(forward), scans, 2, shift=X)
    result = model(scans, 3)
    assert list(result) == ["z", "a", "pair"]
    assert result["z"][1:] == [None, 3]
    assert_close([result["z"][0], result["pair"].high], [y := 3 * X - X**2, y.max()])
    scores = jax.jit(lambda shift: model(scans, 3, shift=shift)["a"])(X)
    assert_close([scores.logits, scores["logits"], scores[0]], [y + X + 1] * 3)


def test_dropout_draws_from_a_stream():
    layers = nn.ModuleList(
        [nn.Dropout(0.25), nn.Dropout1d(0.25), nn.AlphaDropout(0.25), nn.RReLU(0.1, 0.3)]
    )
    noises = (torch.randn_like, torch.rand_like, lambda x: torch.empty_like(x).bernoulli_(0.3))
    net = Calling(lambda m, x: [f(x) for f in (*m.layers, m.layers[0], *noises)], layers=layers)
    x = normal((50, 40, 10))
    model = from_torch(net, x, rngs=nnx.Rngs(1))
    twin = nnx.clone(model)
    ours = [np.asarray(y) for y in model(x)]
    torch.manual_seed(0)
    for y, theirs in zip(ours, net(torch.tensor(x)), strict=True):
        moments = (
            [z.mean(), z.std(), (z == 0).mean(), (z * x).mean()] for z in (y, theirs.numpy())
        )
        np.testing.assert_allclose(*moments, atol=0.05)
    assert set(np.unique((ours[1] == 0).sum(-1))) == {0, 10}
    assert not np.array_equal(ours[0], ours[4])
    assert not np.array_equal(ours[0], model(x)[0])
    assert_close(twin(x), ours, 0)
    model.eval()
    assert_close(model(x)[:3], [x] * 3, 0)


def test_dropout_inside_recurrent_layers_and_attention():
    def forward(m, x):
        return m.rnn(x)[0], nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    model = from_torch(Calling(forward, rnn=nn.RNN(6, 4, 2, dropout=0.5)), X)
    assert not any(map(np.allclose, model(X), model(X)))


def test_cond():
    net = Calling(
        lambda m, x: torch.cond(x.sum() > 0, m.fc, lambda x: -x, (x,)), fc=nn.Linear(6, 6)
    )
    model = from_torch(net, X)
    for x in (abs(X), -abs(X)):
        assert_matches(net, x, model=model)


def test_a_scripted_module_has_both_modes(tmp_path):
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.0), nn.GRU(6, 2))
    torch.jit.script(net).save(tmp_path / "net.pt")
    script = torch.jit.load(tmp_path / "net.pt")
    model = assert_matches(net, X, model=from_torch(script, X))
    model.eval()
    assert_same_output(model, net.eval(), X[:1])
    assert script.training and not script.state_dict()["0.num_batches_tracked"]


@pytest.mark.parametrize("kind", ["traced", "frozen", "compiled", "exported", "dynamic"])
def test_other_sources(kind, tmp_path):
    net, x = small_net().eval(), torch.tensor(X)
    if kind in ("exported", "dynamic"):
        sizes = ({0: torch.export.Dim("batch", max=4)},) if kind == "dynamic" else None
        torch.export.save(torch.export.export(net, (x,), dynamic_shapes=sizes), tmp_path / "a.pt2")
        model = from_torch(torch.export.load(tmp_path / "a.pt2"))
        model.train()
        with pytest.raises(ValueError, match="shape"):
            model(normal((5, 2, 6)))
    else:
        traced = torch.compile(net) if kind == "compiled" else torch.jit.trace(net, x)
        model = from_torch(torch.jit.freeze(traced) if kind == "frozen" else traced, x)
    assert_same_output(model, net, X if kind == "exported" else normal((3, 2, 6)))
    if kind != "frozen":
        assert_close(torch_state_dict(model), as_numpy(net.state_dict()), 0)


class Picks(nn.Module):
    def forward(self, x):
        return x[x > 0].sum() + x


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x)


@pytest.mark.parametrize("kind", ["eager", "scripted", "exported"])
def test_every_untranslatable_operation_is_listed(kind):
    net = nn.Sequential(Bessel(), nn.Sequential(nn.ReLU(), Picks(), Bessel()))
    if kind != "eager":
        net = (
            torch.jit.script(net)
            if kind == "scripted"
            else torch.export.export(net, (torch.tensor(X),))
        )
    with pytest.raises(NotImplementedError) as caught:
        from_torch(net, X)
    assert str(caught.value).splitlines()[1:] == [
        "  aten.special_airy_ai.default in 0, 1.2",
        "  aten.index.Tensor in 1.1",
    ]


def test_a_result_that_jax_cannot_hold_raises_when_it_is_used():
    model = from_torch(Calling(lambda _, x: (x, types.SimpleNamespace(cache=x))), X)
    y, cache = jax.jit(model.__call__)(X)
    assert_close(y, X, 0)
    for use in (lambda: cache.cache, lambda: cache[0], lambda: bool(cache), lambda: model(cache)):
        with pytest.raises(TypeError, match=r"returns a SimpleNamespace.*that object's tensors"):
            use()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_its_gradients(reentrant):
    from torch.utils.checkpoint import checkpoint

    net = Calling(lambda m, x: checkpoint(m.fc, x, use_reentrant=reentrant), fc=nn.Linear(6, 2))
    assert_matches(Calling(lambda m, x: m.fc(x), fc=net.fc), X, model=from_torch(net, X))


def replaced_head():
    model = from_torch(nn.Sequential(nn.Linear(6, 2)), X)
    setattr(model, "0", nnx.Linear(6, 3, rngs=nnx.Rngs(0)))
    model(X)


class Odd(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


ERRORS = {
    "source is a OrderedDict.*load_torch": lambda: from_torch(small_net().state_dict(), X),
    "convert that part": lambda: from_torch(nn.Sequential(nn.ReLU()), X)[0](X),
    r"rngs is 0": lambda: from_torch(nn.ReLU(), X, rngs=0),
    "weight has no value yet": lambda: from_torch(nn.LazyLinear(2), X),
    r"shape \[\][^$]*missing 1 required": lambda: from_torch(nn.ReLU()),
    "torch.where or torch.cond": lambda: from_torch(Calling(lambda _, x: x if x.sum() else -x), X),
    "argument is a set": lambda: from_torch(nn.ReLU(), {1}),
    "is a Odd, which has operations": lambda: from_torch(
        Calling(lambda _, x: x, odd=Odd(torch.ones(1))), X
    ),
    "cannot copy": lambda: from_torch(Calling(lambda _, x: x, lock=threading.Lock()), X),
    "0.weight .*Edit the PyTorch model": replaced_head,
    "has no stream": lambda: from_torch(Calling(lambda _, x, p: torch.dropout(x, p, True)), X, 0.0)(
        X, 0.5
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


def test_torch_is_imported_only_by_the_call():
    check = "import sys, layerkit.interop; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
