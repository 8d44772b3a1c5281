"""`load_torch` on the forms in which real checkpoints come."""

import importlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit.interop import load_torch
from layerkit.interop.saving import torch_state_dict
from tests.interop.test_load_torch import LINEAR, on_channels_last, randomised
from tests.support import assert_close, normal, torch


def stack():
    return nnx.Sequential(*(nnx.Linear(2, 3, rngs=nnx.Rngs(0)) for _ in range(8)))


def under(prefix, infix=""):
    return {f"{prefix}{i}.{infix}{key}": LINEAR[key] for i in range(8) for key in LINEAR}


CHECKPOINTS = {
    "DataParallel": under("module."),
    "compiled": under("_orig_mod."),
    "both": under("module._orig_mod."),
    "compiled layer by layer": under("", "_orig_mod."),
    "nested": {"epoch": 3, "losses": [[1.0], [2.0, 3.0]], "state_dict": under("")},
    "Lightning": {"optimizer": {"state": {0: {"step": 1}}}, "state_dict": under("model.")},
    "nested twice": {"ema": {"module": under("")}},
}


@pytest.mark.parametrize("prefix", ["", "net."])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_error_gives_the_call_to_write(name, prefix):
    names = {"load_torch": load_torch, "module": stack(), "state_dict": CHECKPOINTS[name]}
    with pytest.raises((TypeError, ValueError)) as caught:
        load_torch(names["module"], names["state_dict"], prefix=prefix)
    assert "\n" not in str(caught.value)
    eval(re.search(r"Write (.*)\.$", str(caught.value))[1], names)
    assert_close(names["module"].layers[7].kernel[...], LINEAR["weight"].T, 0)


def test_the_call_to_write_keeps_rename_and_offers_each_model():
    with pytest.raises(ValueError, match=r"'net\.', rename=rename\) or .*'ema\.', rename=rename"):
        load_torch(stack(), under("net.", "fc.") | under("ema.", "fc."), rename=without_fc)
    with pytest.raises(ValueError, match=r"Write load_torch\(module, state_dict\)\.$"):
        load_torch(stack(), under(""), prefix="module.")


def without_fc(key):
    return key.replace("fc.", "")


def prune(layer, name="weight"):
    return importlib.import_module("torch.nn.utils.prune").l1_unstructured(layer, name, 0.5)


WRAPPERS = {
    "weight_norm": lambda layer: torch.nn.utils.weight_norm(layer),
    "weight_norm of all": lambda layer: torch.nn.utils.weight_norm(layer, dim=None),
    "new weight_norm": lambda layer: torch.nn.utils.parametrizations.weight_norm(layer, dim=1),
    "spectral_norm": lambda layer: torch.nn.utils.spectral_norm(layer),
    "new spectral_norm": lambda layer: torch.nn.utils.parametrizations.spectral_norm(layer),
    "pruned": lambda layer: prune(prune(layer), "bias"),
    "pruned weight_norm": lambda layer: prune(torch.nn.utils.weight_norm(layer), "weight_v"),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_weight_saved_in_parts(wrapper, transposed):
    torch.manual_seed(0)
    layer = (torch.nn.ConvTranspose3d if transposed else torch.nn.Conv3d)(3, 3, 2)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        theirs = torch.nn.Sequential(WRAPPERS[wrapper](layer))
    for parameter in theirs.parameters():
        parameter.data *= torch.rand_like(parameter) + 0.5
    x = normal((1, 3, 3, 3, 3))
    on_channels_last(theirs, x)
    kind = layerkit.ConvTranspose3D if transposed else layerkit.Conv3D
    ours = nnx.Sequential(kind(3, 3, 2, padding=0, rngs=nnx.Rngs(0)))
    load_torch(ours, theirs.state_dict())
    assert_close(ours(x), on_channels_last(theirs.eval(), x))


def test_another_parametrization_has_a_remedy():
    theirs = torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(2, 3))
    ours = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"remove_parametrizations\(layer, name\)"):
        load_torch(ours, theirs.state_dict())
    expected = theirs.weight.detach().numpy().T
    torch.nn.utils.parametrize.remove_parametrizations(theirs, "weight")
    load_torch(ours, theirs.state_dict())
    assert_close(ours.kernel[...], expected)


@pytest.mark.parametrize("size", [6, 4])
def test_multihead_attention_there_and_back(size):
    theirs = randomised(torch.nn.MultiheadAttention(6, 2, kdim=size, vdim=size, batch_first=True))
    ours = nnx.MultiHeadAttention(2, 6, in_kv_features=size, decode=False, rngs=nnx.Rngs(0))
    load_torch(ours, theirs.state_dict())
    inputs = normal((2, 3, 6), (2, 5, size), (2, 5, size))
    expected = theirs(*map(torch.from_numpy, inputs))[0].detach().numpy()
    assert_close(jax.jit(lambda *inputs: ours(*inputs))(*inputs), expected)
    assert_close(torch_state_dict(ours), {k: v.numpy() for k, v in theirs.state_dict().items()}, 0)


def test_attention_still_loads_from_flaxs_own_names():
    ours = nnx.MultiHeadAttention(1, 2, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    weight = normal((2, 2))
    load_torch(ours, {f"{name}.weight": weight for name in ("query", "key", "value", "out")})
    assert_close(ours.key.kernel[:, 0], weight.T, 0)


def test_a_slope_for_each_channel():
    theirs, x = randomised(torch.nn.PReLU(4)), normal((2, 5, 4))
    with pytest.raises(ValueError, match=r"build nnx\.PReLU\(jnp\.zeros\(4\)\)"):
        load_torch(nnx.PReLU(), theirs.state_dict())
    load_torch(ours := nnx.PReLU(jnp.zeros(4)), theirs.state_dict())
    with jax.numpy_rank_promotion("allow"):
        assert_close(ours(x), on_channels_last(theirs, x))


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    "weight",
    [
        lambda: np.ones((3, 2), np.int8),
        lambda: torch.ones(3, 2, dtype=torch.uint8),
        lambda: torch.quantize_per_tensor(torch.ones(3, 2), 0.1, 0, torch.qint8),
    ],
)
def test_quantised_weights_are_refused(weight):
    with pytest.raises(ValueError, match=r"quantised: weight is .*int8"):
        load_torch(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), LINEAR | {"weight": weight()})


@pytest.mark.parametrize("value", [[[1.0], [2.0, 3.0]], "text", None])
def test_an_entry_that_is_no_array_is_named(value):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="unused: history"):
        load_torch(model, LINEAR | {"history": value})
    with pytest.raises(ValueError, match="not an array of numbers: bias"):
        load_torch(model, LINEAR | {"bias": value})
    load_torch(model, LINEAR | {"history": value}, ignore="history")
    assert_close(model.bias[...], LINEAR["bias"], 0)
