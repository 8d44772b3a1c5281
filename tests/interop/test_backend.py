"""`torch.compile(net, backend="layerkit")` beside the same net in PyTorch."""

import copy
import io
import warnings

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from layerkit._core.native import Library  # noqa: E402
from layerkit.interop.backend.running import Runner  # noqa: E402
from tests.interop.comparison import Calling, randomised  # noqa: E402


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the forward passes in JAX. A graph that is left to PyTorch fails the test."""
    torch.compiler.reset()
    torch.manual_seed(0)
    made, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda *args: (forward(*args), made.append(1))[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "layerkit leaves")
        yield made


def compiled(net, **options):
    return torch.compile(net, backend="layerkit", **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def gradients(net):
    return {name: parameter.grad for name, parameter in net.named_parameters()}


def assert_same_job(net, job, **options):
    """`job(model)` gives the same, and leaves the same gradients and state, compiled or not."""
    ours, found = copy.deepcopy(net), []
    for model in (compiled(ours, **options), net):
        torch.manual_seed(1)
        found.append(job(model))
    assert_same(*found)
    assert_same(gradients(ours), gradients(net))
    assert_same(ours.state_dict(), net.state_dict())


def backward(shape, after=lambda y: y):
    def job(model):
        x = torch.randn(shape, requires_grad=True)
        y = after(model(x))
        y.sin().sum().backward()
        return y, x.grad

    return job


def classifier():
    layers = nn.Conv3d(2, 4, 3, bias=False), nn.BatchNorm3d(4), nn.ReLU(True), nn.MaxPool3d(2)
    return randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)))


@pytest.mark.parametrize("options", [{}, {"dynamic": True}], ids=str)
def test_a_training_loop_with_a_short_last_batch(calls, options):
    def job(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for size in (4, 4, 3, 4, 1):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(size, 2, 6, 6, 6)), torch.arange(size) % 3).backward()
            optimizer.step()
        x = torch.randn(2, 2, 6, 6, 6)
        model.eval()
        with torch.no_grad():
            y = model(x)
        with torch.inference_mode():
            return y, model(x + 1), y.requires_grad

    assert_same_job(classifier(), job, **options)
    assert len(calls) == 7


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(calls, kind):
    layer = kind(3, 4, 2, batch_first=True, bidirectional=True)
    assert_same_job(Calling(lambda m, x: m.layer(x)[0], layer=layer), backward((2, 5, 3)))
    assert calls


def test_a_transformer(calls):
    assert_same_job(
        nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), backward((2, 5, 8))
    )
    assert calls


def test_attention_is_one_kernel_under_no_grad(monkeypatch):
    def forward(self, x):
        return (self.layer(x) @ x.mT / 2).softmax(-1) @ x

    kernels, call = [], Library.call
    monkeypatch.setattr(Library, "call", lambda *a, **k: kernels.append(a[1]) or call(*a, **k))
    job = torch.no_grad()(lambda model: model(torch.randn(2, 19, 8)))
    assert_same_job(Calling(forward, layer=nn.Linear(8, 8)), job)
    assert any("attention" in name for name in kernels)


def test_branches_and_python_state_stay_in_python(calls):
    def forward(self, x):
        self.count += 1
        y = self.first(x)
        return self.second(y.relu_()) if y.sum() > 0 else self.second(y * self.count)

    net = Calling(forward, first=nn.Linear(3, 3), second=nn.Linear(3, 2), count=0)
    assert_same_job(net, lambda model: [backward((2, 3))(model) for _ in range(4)])
    assert len(calls) == 8


def test_what_no_gradient_reaches_keeps_none():
    def forward(self, x):
        with torch.no_grad():
            teacher = self.teacher(x)
        return self.used(x) * teacher, self.unused(x), teacher, x.argmax()

    net = Calling(forward, **{name: nn.Linear(3, 3) for name in ("teacher", "used", "unused")})

    def job(model):
        results = model(torch.randn(2, 3))
        results[0].sum().backward()
        return results, [y.requires_grad for y in results]

    assert_same_job(net, job)


def test_writing_to_a_result_leaves_the_gradient_whole():
    # XLA keeps an exponential's result for the backward pass.
    net = Calling(lambda m, x: m.layer(x).exp() + 0, layer=nn.Linear(3, 3))
    assert_same_job(net, backward((2, 3), after=lambda y: y.mul_(3).add_(1)))


def test_equal_results_and_gradients_have_memory_of_their_own():
    def forward(self, x):
        y = self.layer(x + self.a + self.b)
        return y, y.clone(), x.clone(), self.a.clone()

    a, b = (nn.Parameter(torch.randn(16, 16)) for _ in range(2))

    def job(model):
        for _ in range(2):
            x = torch.randn(16, 16)
            results = model(x)
            sum(results).sum().backward()
        for index, y in enumerate(results):
            y.detach().add_(index + 1)
        return results, x

    assert_same_job(Calling(forward, layer=nn.Linear(16, 16), a=a, b=b), job)


def test_views_among_the_results_stay_views():
    def forward(self, x):
        y = self.layer(x).relu() * 2
        return y[:, 1], y, y.detach(), x.t()

    def job(model):
        x = torch.randn(2, 3)
        column, y, detached, transposed = model(x)
        (column.sum() + y.sin().sum()).backward()
        column.detach().zero_()
        transposed.add_(1)
        return x, y, detached, detached.requires_grad

    assert_same_job(Calling(forward, layer=nn.Linear(3, 3)), job)


def test_a_write_to_an_input_reaches_the_caller():
    def job(model):
        x = torch.randn(2, 3, requires_grad=True)
        hidden = x * 2
        y = model(hidden[:, :])
        (y.sum() + hidden.cos().sum()).backward()
        return y, hidden, x.grad

    assert_same_job(nn.Sequential(nn.LeakyReLU(0.1, inplace=True), nn.Linear(3, 3)), job)


@pytest.mark.parametrize(
    "other", [lambda x: x[1], lambda x: x.contiguous().mul_(2), lambda x: x.mul_(2)]
)
def test_an_input_with_gaps_in_its_memory(other):
    warnings.filterwarnings("ignore", "layerkit leaves")

    def job(model):
        hidden = torch.randn(5, 6, requires_grad=True) * 1
        results = model(hidden[:, :3])
        sum(y.sum() for y in results).backward()
        return results, hidden

    assert_same_job(Calling(lambda m, x: (other(x), m.layer(x)), layer=nn.Linear(3, 3)), job)


def test_a_write_to_an_input_that_overlaps_another():
    def job(model):
        memory = torch.arange(9.0).numpy()
        return model(*(torch.from_numpy(part).view(2, 3) for part in (memory[:6], memory[3:])))

    net = Calling(lambda m, a, b: m.layer(a.mul_(2) + b), layer=nn.Linear(3, 3))
    with pytest.warns(RuntimeWarning, match="shares its memory"):
        assert_same_job(net, job)


def test_an_unused_result_with_an_infinite_slope():
    def forward(self, x):
        return (y := self.layer(x)), F.layer_norm(y.square().sqrt().log(), [3])

    def job(model):
        model(torch.zeros(2, 3))[0].sum().backward()

    assert_same_job(Calling(forward, layer=nn.Linear(3, 3, bias=False)), job)


def test_sparse_gradients_stay_sparse():
    net = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 2))
    with pytest.warns(RuntimeWarning, match="sparse gradients"):
        compiled(net)(torch.tensor([1, 4])).sum().backward()
    assert net[0].weight.grad.is_sparse


def test_an_input_that_changes_before_the_backward_pass_raises():
    x = torch.randn(2, 3)
    y = compiled(nn.Sequential(nn.Linear(3, 3)))(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_two_forward_passes_before_one_backward():
    def job(model):
        loss = sum(model(torch.randn(3, 2, 6, 6, 6)).sin().sum() for _ in range(2))
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return loss

    assert_same_job(classifier(), job)


def test_results_have_pytorchs_strides():
    net = Calling(lambda m, x: m.layer(x).transpose(1, 2), layer=nn.Conv2d(3, 4, 3))

    def job(model):
        y = model(torch.randn(2, 3, 7, 6).to(memory_format=torch.channels_last))
        y.sin().sum().backward()
        return y, y.stride()

    assert_same_job(net.to(memory_format=torch.channels_last), job)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.layer(Reversal.apply(m.layer(x))),
        lambda m, x: checkpoint(m.layer, x, use_reentrant=False).tanh(),
        lambda m, x: m.layer(x) * m.layer.bias.data,
    ],
    ids=["a custom backward", "checkpointing", "data"],
)
def test_autograds_own_constructs(calls, forward):
    assert_same_job(Calling(forward, layer=nn.Linear(3, 3)), backward((2, 3)))
    assert calls


def test_dropout_follows_pytorchs_seed():
    layer = nn.Linear(1, 1000)
    model, x = compiled(nn.Sequential(layer, nn.Dropout(0.25))), torch.ones(1, 1)
    torch.manual_seed(3)
    first, second = model(x), model(x)
    torch.manual_seed(3)
    assert torch.equal(model(x), first) and not torch.equal(first, second)
    assert 200 < (first == 0).sum() < 300
    first.sum().backward()
    assert_same(layer.bias.grad, (first[0] != 0) / 0.75)


def test_integers_and_bfloat16(calls):
    net = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)).bfloat16()
    model, tokens = compiled(net), torch.tensor([[1, 4, 0]])
    torch.testing.assert_close(model(tokens), net(tokens), rtol=0.02, atol=0.02)
    assert calls
    for bad in (5, 2**32 + 1):
        with pytest.warns(RuntimeWarning), pytest.raises(IndexError, match="out of range"):
            model(torch.tensor([[1, bad, 0]]))


def _in_autocast(m, x):
    with torch.autocast("cpu"):
        return m.layer(x).float()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: torch.linalg.svdvals(m.layer(x)), "svd"),
        (lambda m, x: m.layer(x).double().exp(), "float64"),
        (_in_autocast, "autocast"),
    ],
)
def test_the_rest_runs_in_pytorch(calls, forward, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_job(Calling(forward, layer=nn.Linear(3, 3)), backward((2, 3)))
    assert not calls


def test_second_derivatives_raise():
    x = torch.randn(2, 3, requires_grad=True)
    y = compiled(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))(x)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_the_state_can_be_stored_after_training():
    net, file = classifier(), io.BytesIO()
    compiled(net)(torch.randn(2, 2, 6, 6, 6)).sum().backward()
    torch.save([net.state_dict(), gradients(net)], file)
    file.seek(0)
    assert_same(torch.load(file), [net.state_dict(), gradients(net)])


def test_monais_tensors_losses_and_inferers(calls):
    monai = pytest.importorskip("monai")
    net = monai.networks.nets.UNet(3, 1, 2, (2, 4), (2,), norm="batch", bias=False)

    def job(model):
        x = monai.data.MetaTensor(torch.randn(2, 1, 8, 8, 8), meta={"scanner": "a"})
        loss = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)(model(x), (x > 0).long())
        loss.backward()
        with torch.no_grad():
            scores = monai.inferers.sliding_window_inference(x, (4, 8, 8), 4, model.eval())
        assert scores.meta["scanner"] == "a"
        return float(loss.detach()), scores.as_tensor()

    assert_same_job(net, job)
    assert len(calls) == 3


@pytest.mark.slow
def test_lightning(calls, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = torch.utils.data.TensorDataset(torch.randn(10, 2, 6, 6, 6), torch.arange(10) % 3)
    ours = classifier()
    theirs = copy.deepcopy(ours)
    # PyTorch cannot capture `self.log` for any backend, so the task itself is not compiled.
    for task in (Task(compiled(ours)), Task(theirs)):
        options = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        lightning.Trainer(max_epochs=2, **options).fit(task, torch.utils.data.DataLoader(data, 4))
    assert_same(ours.state_dict(), theirs.state_dict())
    assert len(calls) == 6
