"""Runs a PyTorch model and its conversion side by side."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from layerkit.interop import from_torch, torch_state_dict, trees
from tests.support import assert_close


class Calling(torch.nn.Module):
    """`function(self, *inputs)`, with the modules, parameters and buffers that it needs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def randomised(model):
    """Moves the norms' weights and statistics off their neutral values."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            noise = torch.rand(tensor.shape, generator=generator)
            tensor += 0.2 * noise if "var" in name else 0.2 * (noise - 0.5)
    return model


def arrays_of(result):
    """The tensors or arrays of a result, by their paths."""
    found = trees.outline(result, lambda x: isinstance(x, torch.Tensor | jax.Array))[1]
    return {"/".join(map(str, slot.path)): x for slot, x in found.items()}


def as_numpy(tensors):
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}


def cotangents_for(outputs):
    rng = np.random.default_rng(1000)
    return {
        name: rng.standard_normal(x.shape).astype(x.dtype)
        for name, x in outputs.items()
        if x.dtype.kind == "f"
    }


def run_torch(net, inputs):
    """The outputs, the gradients for random cotangents, and the state after the call."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    outputs = arrays_of(net(*tensors))
    cotangents = cotangents_for(as_numpy(outputs))
    loss = sum((outputs[name] * torch.tensor(c)).sum() for name, c in cotangents.items())
    leaves = {name: x for name, x in net.named_parameters() if x.requires_grad}
    leaves |= {f"input {i}": x for i, x in enumerate(tensors) if x.requires_grad}
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True, allow_unused=True)
    return as_numpy(outputs), as_numpy(gradients), as_numpy(net.state_dict()), cotangents


@nnx.jit
def _gradients_and_outputs(model, inputs, cotangents):
    def loss(model, floats):
        outputs = arrays_of(model(*(dict(enumerate(inputs)) | floats).values()))
        return sum(jnp.vdot(outputs[name], c) for name, c in cotangents.items()), outputs

    floats = {i: x for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating)}
    return nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, floats)


def run_jax(model, inputs, cotangents):
    (weights, floats), outputs = _gradients_and_outputs(model, inputs, cotangents)
    gradients = {".".join(path): leaf[...] for path, leaf in nnx.to_flat_state(weights)}
    gradients |= {f"input {i}": x for i, x in floats.items()}
    return outputs, gradients, torch_state_dict(model)


def assert_each_close(actual, expected, tolerance, noise=0.0):
    """Each array to a share of its own largest value. One that is all `noise` must stay so."""
    assert actual.keys() == expected.keys()
    wrong = {}
    for name, theirs in expected.items():
        assert actual[name].shape == theirs.shape, name
        ours, theirs = np.asarray(actual[name], np.float64), theirs.astype(np.float64)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if not np.allclose(
            ours, theirs, rtol=0, atol=noise if largest < noise else tolerance * largest
        ):
            wrong[name] = float(np.abs(ours - theirs).max() / (largest or 1))
    assert not wrong, wrong


def assert_matches(net, *inputs, model=None, names=None, tolerance=1e-4):
    """Compares outputs, gradients and running statistics, in the mode that `net` is in.

    With `names` for the inputs, each gradient is judged by its own size alone.
    """
    model = from_torch(net, *inputs) if model is None else model
    outputs, gradients, state, cotangents = run_torch(net, inputs)
    our_outputs, our_gradients, our_state = run_jax(model, inputs, cotangents)
    assert_each_close(our_outputs, outputs, tolerance)
    assert_each_close(our_state, state, tolerance)
    if names is None:
        assert_gradients_close(our_gradients, gradients, tolerance)
    else:
        labels = {f"input {index}": name for index, name in enumerate(names)}
        labelled = ({labels.get(k, k): v for k, v in g.items()} for g in (our_gradients, gradients))
        assert_each_close(*labelled, tolerance)
    return model


def side_by_side(nets, x):
    """Compares many small models in one export and one compilation. A failure names its case."""
    net = Calling(
        lambda m, *inputs: {
            name: m.cases[name](x) for name, x in zip(m.cases, inputs, strict=True)
        },
        cases=torch.nn.ModuleDict(nets),
    )
    return assert_matches(net, *[x] * len(nets), names=list(nets))


def assert_gradients_close(actual, expected, tolerance):
    """A bias before a norm has a gradient of zero, of which both libraries give only rounding."""
    largest = max(np.abs(gradient).max(initial=0) for gradient in expected.values())
    assert_each_close(actual, expected, tolerance, noise=1e-5 * largest)


def assert_same_output(model, net, *inputs):
    with torch.no_grad():
        expected = as_numpy(arrays_of(net(*map(torch.tensor, inputs))))
    assert_close(arrays_of(model(*inputs)), expected, 1e-4)
