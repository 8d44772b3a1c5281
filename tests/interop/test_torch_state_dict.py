"""Modules written by hand send their weights to PyTorch, which then computes the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit.interop import load_torch
from layerkit.interop.saving import torch_state_dict
from tests.interop.test_load_torch import LAYERS, UNet, randomised, torch_unet
from tests.support import assert_close, normal, torch


def send(ours, theirs, **options):
    state = torch_state_dict(ours, **options)
    theirs.load_state_dict({key: torch.tensor(array) for key, array in state.items()}, strict=True)
    return state


@pytest.mark.parametrize("name", [*LAYERS, "shared"])
def test_it_undoes_load_torch(name):
    if name == "shared":
        theirs, ours = torch_unet(), nnx.eval_shape(lambda: UNet(aliases=True))
    else:
        build, ours, _ = LAYERS[name]()
        theirs = randomised(build(torch.nn))
    expected = {key: tensor.numpy().copy() for key, tensor in theirs.state_dict().items()}
    load_torch(ours, expected)
    state = send(ours, theirs)
    assert state.keys() == expected.keys()
    assert_close(state, expected, 0)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_recurrent(name):
    options = {"num_layers": 2, "bidirectional": True}
    build = getattr(torch.nn, name)
    first, second = randomised(build(3, 5, **options)), build(3, 5, **options)
    ours = nnx.eval_shape(lambda: getattr(layerkit, name)(3, 5, **options, rngs=nnx.Rngs(0)))
    load_torch(ours, first.state_dict())
    send(ours, second)
    x = torch.from_numpy(normal((4, 2, 3)))
    assert_close(second(x)[0].detach().numpy(), first(x)[0].detach().numpy())


@pytest.mark.parametrize("prefix", ["net", "net."])
def test_prefix_rename_and_bfloat16(prefix):
    ours = nnx.Dict(dense=nnx.Linear(2, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    theirs = torch.nn.ModuleDict({"net": torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 3)})})
    send(ours, theirs, prefix=prefix, rename=lambda key: key.replace("dense", "fc"))
    expected = np.asarray(ours["dense"].kernel[...], np.float32).T
    assert_close(theirs.net.fc.weight.detach().numpy(), expected, 0)


def linear():
    return nnx.Linear(2, 3, rngs=nnx.Rngs(0))


ERRORS = {
    "module is a dict": lambda: torch_state_dict({}),
    "prefix is a NoneType": lambda: torch_state_dict(linear(), prefix=None),
    "rename is a dict": lambda: torch_state_dict(linear(), rename={}),
    "returned None": lambda: torch_state_dict(linear(), rename={}.get),
    "a key of its own": lambda: torch_state_dict(linear(), rename=lambda key: "same"),
    "not abstract": lambda: torch_state_dict(nnx.eval_shape(linear)),
    "outside nnx.jit": lambda: jax.jit(torch_state_dict)(linear()),
    "torch_state_dict: the GRU": lambda: torch_state_dict(
        layerkit.GRU(1, 1, reset_after=False, rngs=nnx.Rngs(0))
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
