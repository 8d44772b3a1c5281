"""What Python does around the graph is carried over, or refused: modes, attributes and noise."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import logging
import pickle
import random
import threading
import weakref

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from layerkit.interop import from_torch, torch_state_dict
from tests.support import assert_close, normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.interop.comparison import (  # noqa: E402
    Calling,
    as_numpy,
    assert_matches,
    assert_same_output,
    side_by_side,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

X = normal((3, 4))
ONE = np.ones((1, 1), np.float32)


class Adapter(nn.Module):
    """Adds B·A to its weight for inference, as LoRA's layers do."""

    def __init__(self):
        super().__init__()
        self.w, self.a, self.b = (nn.Parameter(torch.full((1, 1), n)) for n in (1.0, 2.0, 3.0))
        self.is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.w.data += (-1 if mode else 1) * self.b @ self.a
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ self.w if self.is_merged else x @ self.w + x @ self.a @ self.b


@pytest.mark.parametrize("is_training", [True, False])
def test_an_adapter_that_merges_in_eval_mode(is_training):
    net = nn.Sequential(Adapter()).train(is_training)
    model = from_torch(net, ONE)
    for switch in (model.eval, model.eval, model.train, model[0].eval, model.train):
        switch()
        assert model(ONE) == 7
    assert_close(torch_state_dict(model), as_numpy(net.state_dict()), 0)
    if not is_training:
        with pytest.raises(NotImplementedError, match=r"0.w.*call source.train\(\) before"):
            nnx.grad(lambda model: model(ONE).sum())(model)
        return
    assert_matches(net, ONE, model=model)
    model[0].a[...] += 1
    model.eval()
    assert jax.jit(model.__call__)(ONE) == 10


def test_a_train_that_is_not_idempotent_is_refused():
    class Careless(Adapter):
        def train(self, mode=True):
            self.is_merged = mode
            return super().train(mode)

    with pytest.raises(ValueError, match="changes w even in training mode"):
        from_torch(Careless(), ONE)


def test_a_train_that_resets_what_the_forward_counts_is_refused():
    class Resetting(nn.BatchNorm1d):
        def train(self, mode=True):
            self.reset_running_stats()
            return super().train(mode)

    with pytest.raises(ValueError, match=r"both the source's forward and its train\(\)"):
        from_torch(Resetting(4), X)


@pytest.mark.parametrize("start", ["new", "train", "eval"])
def test_a_train_that_keeps_a_norm_frozen(start):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    net, x = nn.Sequential(Frozen(nn.BatchNorm1d(1)), nn.Identity()), np.float32([[10], [12]])
    model = from_torch(net if start == "new" else getattr(net, start)(), x)
    for switch in (lambda: None, model.train, model[1].eval, model.eval):
        switch()
        assert_close(model(x), x)


class Cached(nn.Module):
    """Keeps a table of its weights in eval mode, in one of the ways that real models do."""

    def __init__(self, way):
        super().__init__()
        self.bias, self.way, self.table = nn.Parameter(torch.randn(4)), way, None

    def train(self, mode=True):
        if self.way == "train fills":
            self.table = None if mode else self.bias.detach().flip(0)
        elif self.way == "train empties" and mode:
            self.table = None
        return super().train(mode)

    def forward(self, x):
        if self.training:
            self.table = None
            return x * self.bias.flip(0)
        if self.table is None:
            self.table = self.bias.detach().flip(0)
        return x * self.table


@pytest.mark.parametrize("is_filled", [False, True])
@pytest.mark.parametrize("way", ["train fills", "train empties", "forward empties"])
def test_a_table_cached_from_the_weights_follows_them(way, is_filled):
    net = Cached(way).eval()
    if is_filled:
        net(torch.tensor(X))
    model = from_torch(net, X)
    assert_same_output(model, net, X)
    model.train()
    if is_filled and way == "forward empties":
        with pytest.raises(ValueError, match=r"self.table.*empty it first"):
            model(X)
        return
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))
    model.eval()
    assert_close(model(X), X * (net.bias.detach().numpy()[::-1] - X.sum(0)))


def hidden_state(m, x):
    y, m.state = m.gru(x, m.state)
    return y


def state_in_place(m, x):
    return m.state.mul_(0.5).add_(x.detach().mean(0)) * x


def state_in_a_list(m, x):
    m.state.append(x.detach())
    return x + m.state[0] if len(m.state) > 100 else x


def state_two_calls_back(m, x):
    y = x if m.state is None else x + m.state
    m.state, m.state_to_be = m.state_to_be, x
    return y


def warm_up(m, x):
    m.state += 1
    return x if m.state < 1000 else 2 * x


def schedule(m, x):
    m.state *= 0.99
    return x * m.state


def first_call_only(m, x):
    if not m.state:
        m.shift.copy_(x.detach().mean(0))
        m.state = True
    return x - m.shift


def noise_drawn_once(m, x):
    m.state = torch.rand(4) if m.state is None else m.state
    return x * m.state


def read_in_eval_mode(m, x):
    if m.training:
        m.state = x.detach().abs().max()
    return x / m.state


def empty_buffer(m, x):
    m.state = x if m.state is None else m.state + x
    return m.state


def with_empty_buffer():
    net = Calling(empty_buffer)
    net.register_buffer("state", None)
    return net


def on_a_weight(m, x):
    if not hasattr(m.fc.weight, "state"):
        m.fc.weight.state = m.fc.weight.data.clone()
    m.fc.weight.data = m.fc.weight.state.sign()
    return m.fc(x)


def in_a_closure():
    state = 0

    def forward(_, x):
        nonlocal state
        state += 1
        return x * state

    return Calling(forward)


STATE = {"calls": 0}


def in_a_global(_, x):
    STATE["calls"] += 1
    return x * STATE["calls"]


class InTheClass(nn.Module):
    state = 0

    def forward(self, x):
        InTheClass.state += 1
        return x * self.state


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = 0

    def forward(self, x):
        self.state += 1
        return x * self.state


@dataclasses.dataclass(slots=True)
class Slotted:
    state: int = 0


def in_a_slot(m, x):
    m.held.state += 1
    return x * m.held.state


def first_weights(m, x):
    m.state = m.fc.weight.detach().clone() if m.state is None else m.state
    return x @ (m.fc.weight - m.state)


def plain_statistics(m, x):
    return nn.functional.batch_norm(x, m.state, m.variance, training=m.training)


STATEFUL = {
    "slot": lambda: Calling(in_a_slot, held=Slotted()),
    "first weights": lambda: Calling(first_weights, fc=nn.Linear(4, 4), state=None),
    "statistics": lambda: Calling(plain_statistics, state=torch.zeros(4), variance=torch.ones(4)),
    "hidden state": lambda: Calling(hidden_state, gru=nn.GRU(4, 2), state=None),
    "in place": lambda: Calling(state_in_place, state=torch.zeros(4)),
    "queue": lambda: Calling(state_in_a_list, state=[]),
    "two calls back": lambda: Calling(state_two_calls_back, state=None, state_to_be=None),
    "warm-up": lambda: Calling(warm_up, state=0),
    "schedule": lambda: Calling(schedule, state=1.0),
    "first call": lambda: Calling(first_call_only, state=False, shift=nn.Buffer(torch.zeros(4))),
    "noise drawn once": lambda: Calling(noise_drawn_once, state=None),
    "read in eval mode": lambda: Calling(read_in_eval_mode, state=1.0),
    "empty buffer": with_empty_buffer,
    "on a weight": lambda: Calling(on_a_weight, fc=nn.Linear(4, 2)),
    "iterator": lambda: Calling(lambda m, x: x * next(m.state), state=itertools.cycle([1, 2])),
    "NumPy": lambda: Calling(lambda m, x: x * np.add(m.state, 1, m.state)[0], state=np.zeros(1)),
    "closure": in_a_closure,
    "global": lambda: Calling(in_a_global),
    "class": InTheClass,
    "TorchScript": lambda: torch.jit.script(Counting()),
}


@pytest.mark.parametrize("case", STATEFUL)
def test_state_in_python_is_refused_by_name(case):
    with pytest.raises(ValueError, match=r"(?i)forward changes \S*( )?state.*in a buffer"):
        from_torch(STATEFUL[case](), X)
    assert STATE["calls"] == InTheClass.state == 0


def test_the_remedies_for_state_work():
    def in_a_buffer(m, x):
        y, last = m.gru(x, m.state)
        m.state = last.detach()
        return y

    initialised = STATEFUL["first call"]()
    initialised(torch.tensor(X + 1))
    for net in (
        initialised,
        Calling(in_a_buffer, gru=nn.GRU(4, 2), state=nn.Buffer(torch.zeros(1, 2))),
    ):
        model = from_torch(net, X)
        for call in range(3):
            assert_same_output(model, net, X * call)


def positions(m, x):
    if m.table is None or len(m.table) < len(x):
        m.table = torch.zeros(len(x), 4)
        m.table[:, ::2] = torch.arange(len(x))[:, None].sin()
    return x + m.table[: len(x)]


def positions_in_a_buffer(m, x):
    if m.length < len(x):
        m.length, m.table = len(x), torch.arange(len(x))[:, None].cos()
    return x + m.table[: len(x)]


def keeps_records(m, x):
    m.last, m.shape = x.softmax(1), x.shape
    m.calls += 1
    m.total = m.total + x.detach().sum()
    m.history.append(x.detach())
    m.history = m.history[-10:]
    m.peak = torch.maximum(0.9 * m.peak, x.detach().max())
    if m.calls % 100 == 0:
        logging.debug(f"{m.total / m.calls}")
    m.scratch.copy_(x.detach()[0])
    return m.last * m.scratch


def unused_draw(m, x):
    return x if np.random.uniform() < 0 or random.random() < 0 else 2 * x


def seeds_itself(m, x):
    return x * torch.tensor(
        np.random.default_rng(0).random(4) + np.random.RandomState(0).rand(), dtype=torch.float32
    )


def test_harmless_changes_convert():
    features = {}
    hooked = Calling(lambda m, x: m.fc(x) + features["fc"] ** 2, fc=nn.Linear(4, 4))
    hooked.fc.register_forward_hook(lambda _, inputs, output: features.update(fc=output))
    records = {"calls": 0, "total": 0.0, "history": [], "scratch": torch.ones(4)}
    records["peak"] = torch.tensor(0.0)
    cases = {
        "positions": Calling(positions, table=None),
        "in a buffer": Calling(
            positions_in_a_buffer, length=1, table=nn.Buffer(torch.ones(1, 1), persistent=False)
        ),
        "records": Calling(keeps_records, **records),
        "hook": hooked,
        "unused draw": Calling(unused_draw),
        "seeded": Calling(seeds_itself),
    }
    side_by_side(cases, X)


def test_what_one_call_leaves_for_another_is_refused():
    def forward(m, x, stores):
        m.memory = x * 2 if stores else m.memory
        return x + m.memory

    model = from_torch(Calling(forward, memory=torch.zeros(3, 4)), X, False)
    model(X, True)
    with pytest.raises(ValueError, match=r"self.memory, and another call reads it"):
        model(X, False)


def test_a_buffer_that_caches_the_last_length():
    def forward(m, x):
        if m.length != len(x):
            m.length, m.table = len(x), torch.linspace(0, 1, len(x))[:, None]
        return x + m.table

    net = Calling(forward, length=3, table=nn.Buffer(torch.linspace(0, 1, 3)[:, None]))
    model = from_torch(net, X)
    for x in (X, X[:2], X):
        assert_same_output(model, net, x)


COUNTS = collections.Counter(before=5)


@functools.cache
def ramp(length):
    return torch.arange(length)


def test_the_users_own_objects_are_left_as_they_were():
    def forward(_, x):
        COUNTS["calls"] += 1
        return x + ramp(4)

    model = from_torch(Calling(forward), X)
    assert COUNTS == {"before": 5} and type(ramp(4)) is torch.Tensor
    assert_close(model(X[:1]), X[:1] + np.arange(4.0)[None])


def test_the_copy_keeps_what_is_shared_and_what_is_the_same():
    feature = None

    def keep(_, inputs, output):
        nonlocal feature
        feature = output

    shared = Calling(lambda m, x: m.fc(x) * feature, fc=nn.Linear(4, 4))
    shared.fc.register_forward_hook(keep)
    shared(torch.ones(3, 4))
    by_id = Calling(lambda m, x: x * m.scales.get(id(m.fc), 1), fc=nn.ReLU())
    by_id.scales = {id(by_id.fc): 3}
    child = Calling(lambda m, x: x * m.parent().weight)
    parent = Calling(lambda m, x: m.child(x), child=child, weight=nn.Parameter(torch.randn(4)))
    child.parent = weakref.ref(parent)
    masked = Calling(
        lambda m, x: x @ (m.w * getattr(m.w, "mask", 1)), w=nn.Parameter(torch.ones(4, 4))
    )
    masked.w.mask = torch.eye(4)
    same = Calling(
        lambda m, x: x * (2 if m.act is nn.functional.relu else 1), act=nn.functional.relu
    )
    cases = {"cell": shared, "id": by_id, "weakref": parent, "label": masked, "function": same}
    side_by_side(cases, X)
    model = from_torch(nn.TransformerEncoderLayer(4, 2, 8).eval(), X)
    assert_close(pickle.loads(pickle.dumps(model))(X), model(X), 0)


def test_a_train_that_is_a_training_loop():
    class WithLoop(nn.Dropout):
        def train(self, loader, epochs):
            raise AssertionError

    model = from_torch(WithLoop(), X)
    model.eval()
    assert_close(model(X), X, 0)


GENERATOR = np.random.default_rng(0)


def seeded_by_torch(_, x):
    torch.manual_seed(0)
    return x + torch.randn(4)


NOISY = {
    "NumPy": lambda _, x: x * torch.tensor(np.random.rand(4) > 0.5),
    "Python": lambda _, x: x * random.gauss(0, 1),
    "a rare branch": lambda _, x: x if random.random() < 0.001 else 2 * x,
    "a rare branch above": lambda _, x: x if np.random.rand() > 0.999 else 2 * x,
    "a branch between": lambda _, x: x if 0.4 < random.random() < 0.41 else 2 * x,
    "a whole number": lambda _, x: x if np.random.randint(1000) == 3 else 2 * x,
    "a new Random": lambda _, x: x * random.Random().random(),
    "a new generator": lambda _, x: x * np.random.default_rng().random(),
    "a global generator": lambda _, x: x * GENERATOR.random(),
    "its own generator": lambda m, x: x * m.generator.rand(),
    "PyTorch's seed": seeded_by_torch,
    "a seeded generator": lambda _, x: (
        x + torch.randn(4, generator=torch.Generator().manual_seed(0))
    ),
}


@pytest.mark.parametrize("case", NOISY)
def test_random_numbers_from_python_are_refused(case):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    with pytest.raises(ValueError, match=r"draws random numbers from|seeds PyTorch's generator"):
        from_torch(Calling(NOISY[case], generator=np.random.RandomState(0)), X)
    assert states() == before


def test_noise_in_training_bars_only_training():
    net = Calling(lambda m, x: x * random.random() if m.training else x).eval()
    model = from_torch(net, X)
    assert_same_output(model, net, X)
    model.train()
    with pytest.raises(ValueError, match="Python's generator"):
        model(X)


def test_data_takes_new_memory_and_leaves_the_old():
    def restores(m, x):
        saved = m.fc.weight.data
        m.fc.weight.data = m.fc.weight.sign()
        y = m.fc(x)
        m.fc.weight.data = saved
        return y + m.fc(x)

    def swaps(m, x):
        m.fc.bias.data, m.other.data = m.other.data, m.fc.bias.data
        return m.fc(x) * m.other

    def follows(m, x):
        h, other = x * 2, torch.ones(3, 4)
        h.data = other
        other += x.detach()
        return h * x

    cases = {
        function.__name__: Calling(function, fc=nn.Linear(4, 4), other=nn.Parameter(torch.randn(4)))
        for function in (restores, swaps, follows)
    }
    side_by_side(cases, X)


def test_threads_that_meet_a_new_shape_together():
    def flags():
        backends = torch.backends
        return (
            backends.mkldnn.enabled,
            backends.mha.get_fastpath_enabled(),
            torch.compiler.is_exporting(),
        )

    net = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    model, before, barrier = from_torch(net, X), flags(), threading.Barrier(8)

    def call(index):
        barrier.wait()
        return model(X[: 1 + index % 2])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for y in pool.map(call, range(8)):
            assert_close(y, net(torch.tensor(X[: len(y)])).detach().numpy())
    assert flags() == before


@pytest.mark.parametrize("name", ["p", "training", "forward"])
def test_a_setting_on_the_converted_module_is_refused(name):
    model = from_torch(nn.Sequential(nn.Dropout(0.0)), X)
    setattr(model[0], name, 0.5)
    with pytest.raises(TypeError, match=f"{name} was set to 0.5 on 0.*convert it again"):
        model(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantised_model_gets_the_true_cause():
    net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
    with pytest.raises(ValueError, match="is quantised"):
        from_torch(net, X)
