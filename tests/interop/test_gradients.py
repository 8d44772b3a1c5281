"""A converted module gets PyTorch's gradients, or raises when it is differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from layerkit.interop import Frozen, from_torch, torch_state_dict
from layerkit.relevance import explain
from tests.support import assert_close, normal

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd import Function  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.interop.comparison import (  # noqa: E402
    Calling,
    as_numpy,
    assert_matches,
    side_by_side,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Full backward hook")

X = normal((3, 4))


def with_layer(function, **members):
    torch.manual_seed(0)
    return Calling(function, fc=nn.Linear(4, 4), **members)


def train(model, steps=3, optimiser=None, loss=lambda y: jnp.square(jnp.abs(y - 1)).mean()):
    """The manual's training step. Returns the losses."""
    optimizer = nnx.Optimizer(model, optimiser or optax.adamw(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(lambda model: loss(model(X)))(model)
        optimizer.update(model, gradients)
        return value

    return [step(model, optimizer) for _ in range(steps)]


def gradient(model):
    return nnx.grad(lambda model: model(X).sum())(model)


@pytest.mark.parametrize("kind", ["eager", "scripted", "exported", "by train"])
def test_frozen_parameters_keep_their_bits(kind):
    class Freezing(nn.Sequential):
        def train(self, mode=True):
            self[0].requires_grad_(False)
            return super().train(mode)

    net = (Freezing if kind == "by train" else nn.Sequential)(nn.Linear(4, 4), nn.Linear(4, 2))
    net[0].requires_grad_(kind == "by train")
    before = as_numpy(net.state_dict())
    if kind in ("scripted", "exported"):
        net = (
            torch.jit.script(net)
            if kind == "scripted"
            else torch.export.export(net, (torch.tensor(X),))
        )
    model = from_torch(net, X)
    train(model)
    after = torch_state_dict(model)
    assert {name for name in before if (before[name] == after[name]).all()} == {
        "0.weight",
        "0.bias",
    }
    assert list(nnx.state(model, Frozen)) == ["0"]


def test_a_forward_may_write_to_a_frozen_parameter():
    def forward(m, x):
        m.teacher.weight.mul_(0.9).add_(0.1 * m.fc.weight.detach())
        torch._foreach_lerp_([m.teacher.bias], [m.fc.bias.detach()], 0.1)
        return m.fc(x) - m.teacher(x)

    assert_matches(with_layer(forward, teacher=nn.Linear(4, 4).requires_grad_(False)), X)


def under(mode, function):
    def forward(m, x):
        h = m.fc(x)
        with mode():
            other = function(m, h)
        return h * other.clone() + h

    return with_layer(forward, teacher=nn.Linear(4, 4))


def frozen_for_a_moment(m, x):
    m.fc.requires_grad_(False)
    y = m.fc(x)
    m.fc.weight.requires_grad = m.fc.bias.requires_grad = True
    return y * m.fc(x)


def scripted_no_grad(x):
    with torch.no_grad():
        scale = x.float().abs().max()
    return x / scale


def sets_requires_grad(m, x):
    x.requires_grad = True
    return m.fc(x)


def test_every_way_to_stop_a_gradient():
    no_ops = lambda _, h: torch.dropout(h.float().contiguous(), 0.5, False).flatten(1).abs().max()  # noqa: E731
    scripted = torch.jit.script(scripted_no_grad)
    cases = {
        "no-ops under no_grad": under(torch.no_grad, no_ops),
        "a no-op is the tensor itself": under(torch.no_grad, lambda _, h: h.float()),
        "a view under no_grad": under(torch.no_grad, lambda _, h: h.view(3, 4)),
        "inference_mode": under(torch.inference_mode, lambda m, h: m.teacher(h.float())),
        "set_grad_enabled": under(lambda: torch.set_grad_enabled(False), lambda m, h: m.teacher(h)),
        "enable_grad": under(torch.no_grad, lambda m, h: torch.enable_grad()(m.teacher)(h)),
        "detach_": with_layer(lambda m, x: m.fc(x).detach_() * x),
        "Variable": with_layer(lambda m, x: torch.autograd.Variable(m.fc(x)) * x),
        "Parameter": with_layer(lambda m, x: nn.Parameter(m.fc(x)) * x),
        "frozen for a moment": with_layer(frozen_for_a_moment),
        "TorchScript": with_layer(lambda m, x: scripted(m.fc(x))),
        "sets requires_grad": with_layer(sets_requires_grad),
    }
    side_by_side(cases, X)


def test_a_detached_tensor_starts_a_history_of_its_own():
    def accumulated(m, x):
        loss = torch.tensor(0.0)
        for row in x:
            loss += m.fc(row).square().mean()
        return loss

    def adapted(m, x):
        h = m.fc(x)
        y = h.detach()
        y += m.other(x)
        return y * 2, h * 3

    def with_a_token(m, x):
        y = m.fc(x)[1:].detach()
        y[0] = m.other.bias
        return y

    def parts_under_no_grad(m, x):
        h = m.fc(x)
        with torch.no_grad():
            first, second = h.chunk(2, 1)

        return first * second, h

    ways = accumulated, adapted, with_a_token, parts_under_no_grad
    side_by_side({way.__name__: with_layer(way, other=nn.Linear(4, 4)) for way in ways}, X)


def test_preprocessing_that_autograd_would_bar():
    def forward(m, x):
        x = x.clone()
        for row in x:
            row.sub_(1).div_(2)
        return m.fc(torch.mul(x, 3, out=torch.empty_like(x)))

    same = with_layer(lambda m, x: m.fc((x - 1) / 2 * 3))
    assert_matches(same, X, model=from_torch(with_layer(forward), X))


def test_a_function_inside_cond_is_refused():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda h: reverse(h, 1.0) * 2, torch.neg, (m.fc(x),))

    with pytest.raises(NotImplementedError, match=r"inside torch.cond"):
        gradient(from_torch(with_layer(forward), X))


def test_autograd_inside_a_forward_gets_the_true_cause():
    def slope(m, x):
        return torch.autograd.grad(m.fc(x.requires_grad_()).tanh().sum(), x)

    with pytest.raises(ValueError, match=r"torch.autograd.grad.*with jax.grad"):
        from_torch(with_layer(slope), X)


class Reversal(Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


reverse = Reversal.apply


class StraightThrough(Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(inputs[0])

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].float().abs() > 0.5] = 0
        return gradient


class Several(Function):
    """It broadcasts an input, saves an output, and returns what has no gradient."""

    @staticmethod
    def forward(context, x, bias, unused):
        y, signs = (x + bias).exp(), x.sign()
        context.save_for_backward(y)
        context.mark_non_differentiable(signs)
        context.mask = x > 0
        return y, signs, x * 2, None

    @staticmethod
    def backward(context, first, _, third, __):
        (y,) = context.saved_tensors
        return 3 * first * y + third * context.mask, first, None


class InPlace(Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.round_()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(_, gradient):
        return gradient * torch.arange(4.0)


class Rotation(Function):
    forward = staticmethod(lambda _, z: z * 2j)
    backward = staticmethod(lambda _, gradient: gradient * (1 + 3j))


def reversed_beside_its_input(m, x):
    h = m.fc(x)
    return h * reverse(h, 2.0) + h


def in_place_in_a_view(m, x):
    h = m.fc(x) * 3
    InPlace.apply(h[1:])
    return h


def hooked(hook):
    def forward(m, x):
        h = m.fc(x)
        h.register_hook(hook)
        return h * h.relu_()

    return with_layer(forward)


def test_a_backward_of_its_own():
    seen = []
    observed = with_layer(lambda m, x: m.fc(x))
    observed.fc.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
    observed.fc.weight.register_hook(lambda gradient: seen.append(gradient))
    cases = {
        "reversal": with_layer(reversed_beside_its_input),
        "straight through": with_layer(lambda m, x: x @ StraightThrough.apply(m.fc.weight * 2)),
        "several": with_layer(lambda m, x: Several.apply(x, m.fc.bias, x)[:3]),
        "in place": with_layer(lambda m, x: InPlace.apply(m.fc(x) * 3) * x),
        "complex": with_layer(lambda m, x: Rotation.apply(torch.complex(x, m.fc(x))).imag),
        "in a checkpoint": with_layer(
            lambda m, x: checkpoint(
                lambda x: StraightThrough.apply(m.fc(x)), x, use_reentrant=False
            )
        ),
        "hook": hooked(lambda gradient: gradient.clamp(-0.1, 0.1)),
        "hook that reads": hooked(lambda gradient: seen.append(gradient)),
        "hooks on a module that read": observed,
    }
    side_by_side(cases, X)


def test_the_second_derivative_of_a_backward_and_its_explanation():
    net = with_layer(lambda m, x: Several.apply(m.fc(x), m.fc.bias, x)[0])
    model, x = from_torch(net, X), torch.tensor(X, requires_grad=True)
    (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    penalty = lambda x: jnp.square(jax.grad(lambda x: model(x).sum())(x)).sum()  # noqa: E731
    assert_close(jax.jit(jax.grad(penalty))(X), second.numpy())
    plain = with_layer(lambda m, x: (m.fc(x) + m.fc.bias).exp())
    assert_close(*(jax.jit(explain)(each, X).relevance for each in (model, from_torch(plain, X))))


class ReadsValues(Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, gradient: gradient if gradient.sum() > 0 else -gradient)


class Untranslated(Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, gradient: torch.special.airy_ai(gradient))


class Recomputing(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(x.tanh(), x, gradient)


def late_hook(m, x):
    h = m.fc(x)
    y = h * 2
    h.register_hook(torch.neg)
    return y


def hook_on_a_node(m, x):
    h = m.fc(x)
    if h.grad_fn:
        h.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    return h


def changed(change, forward=lambda m, x: m.fc(x)):
    net = with_layer(forward)
    change(net)
    return net


NO_DERIVATIVE = {
    "backward of ReadsValues": lambda: with_layer(lambda m, x: ReadsValues.apply(m.fc(x))),
    "airy_ai.* has no translation": lambda: with_layer(lambda m, x: Untranslated.apply(m.fc(x))),
    "InPlace .* overwrites a view": lambda: with_layer(in_place_in_a_view),
    "Recomputing .* autograd has saved": lambda: with_layer(
        lambda m, x: Recomputing.apply(m.fc(x))
    ),
    "unfreezes fc": lambda: changed(
        lambda m: m.fc.bias.requires_grad_(False), lambda m, x: m.fc.requires_grad_()(x)
    ),
    "used before the hook": lambda: with_layer(late_hook),
    "hook on a grad_fn": lambda: with_layer(hook_on_a_node),
    "fc.weight has a hook": lambda: changed(lambda m: m.fc.weight.register_hook(torch.sign)),
    "fc.bias has a hook": lambda: changed(
        lambda m: m.fc.bias.register_post_accumulate_grad_hook(lambda p: None)
    ),
    "backward hook of fc": lambda: changed(
        lambda m: m.fc.register_full_backward_pre_hook(lambda _, gradients: (-gradients[0],))
    ),
    "other and fc.weight share memory": lambda: changed(
        lambda m: setattr(m, "other", nn.Parameter(m.fc.weight.data.T)),
        lambda m, x: m.fc(x) @ m.other,
    ),
    "self.table was computed from fc.bias": lambda: changed(
        lambda m: setattr(m, "table", m.fc.bias * 2), lambda m, x: m.fc(x) * m.table
    ),
}


@pytest.mark.parametrize("message", NO_DERIVATIVE)
def test_what_cannot_be_carried_over_runs_and_raises_when_differentiated(message):
    net = NO_DERIVATIVE[message]()
    model = from_torch(net, X)
    assert_close(model(X), net(torch.tensor(X)).detach().numpy())
    with pytest.raises(NotImplementedError, match=message):
        gradient(model)


def doubled_in_a_closure(net):
    old = net.fc.forward
    net.fc.forward = lambda x: 2 * old(x)


def doubled_by_a_default(net):
    net.fc.forward = lambda x, old=net.fc.forward: 2 * old(x)


def doubled_by_a_method(net):
    layers = {"first": [net.fc.forward]}
    net.fc.forward = (lambda self, x: self.bias * layers["first"][0](x)).__get__(net.fc)


def doubled_by_a_global(net):
    space = {"old": net.fc.forward}
    net.fc.forward = type(gradient)((lambda x: 2 * old(x)).__code__, space)  # noqa: F821


def hook_with_the_weight(net):
    weight = net.fc.weight
    inner = lambda x: x @ weight  # noqa: E731
    net.register_forward_hook(lambda _, inputs, output: inner(output))


def test_functions_that_hold_the_layers_train_them():
    ways = doubled_in_a_closure, doubled_by_a_default, doubled_by_a_method, doubled_by_a_global
    side_by_side({way.__name__: changed(way) for way in (*ways, hook_with_the_weight)}, X)


GLOBAL_LAYER = nn.Linear(4, 4)


class UsesTheGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = GLOBAL_LAYER

    def forward(self, x):
        return GLOBAL_LAYER(x)


def test_a_weight_is_never_a_constant():
    with pytest.raises(ValueError, match=r"reaches fc.\w+ through a global"):
        from_torch(UsesTheGlobal(), X)
    net = changed(lambda m: setattr(m, "view", m.fc.weight.data.T), lambda m, x: x @ m.view)
    with pytest.raises(ValueError, match=r"self.view shares the memory of fc.weight"):
        from_torch(net, X)


def test_weights_side_by_side_in_one_block_train():
    block = torch.randn(4, 8)
    halves = {"left": nn.Parameter(block[:, :4]), "right": nn.Parameter(block[:, 4:])}
    assert_matches(Calling(lambda m, x: x @ m.left @ m.right, **halves), X)


def test_a_complex_weight_trains_as_in_pytorch():
    net = Calling(
        lambda m, x: x * m.weight, weight=nn.Parameter(torch.randn(4, dtype=torch.cfloat))
    )
    model, optimizer = from_torch(net, X), torch.optim.SGD(net.parameters(), 0.1)
    losses = train(model, optimiser=optax.sgd(0.1))
    for _ in losses:
        optimizer.zero_grad()
        (net(torch.tensor(X)) - 1).abs().square().mean().backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(model.weight[...], net.weight.detach().numpy(), rtol=1e-5)
