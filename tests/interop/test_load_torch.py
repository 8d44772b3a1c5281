"""`load_torch` on models that PyTorch built and saved."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import layerkit
from layerkit.interop import load_torch
from tests.support import assert_close, normal, torch

LINEAR = {"weight": normal((3, 2)), "bias": normal(3)}


def randomised(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("running_var") else -0.5, 0.7)
    return model.eval()


def on_channels_last(model, x):
    with torch.no_grad():
        return model(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).numpy()


def saved(model, folder):
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    pytest.importorskip("safetensors.torch").save_file(tensors, folder / "model.safetensors")
    return safetensors.numpy.load_file(folder / "model.safetensors")


def torch_unet():
    """As nnU-Net builds it: each block and the whole encoder are saved under two names."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv = nn.Conv3d(inputs, outputs, 3, stride, 1)
            self.norm = nn.InstanceNorm3d(outputs, affine=True)
            self.all_modules = nn.Sequential(self.conv, self.norm, nn.LeakyReLU())

        def forward(self, x):
            return self.all_modules(x)

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.ModuleList([Block(2, 8, 1), Block(8, 16, 2)])
            self.decoder = nn.Module()
            self.decoder.encoder = self.encoder
            self.decoder.up = nn.ConvTranspose3d(16, 8, 2, 2)
            self.decoder.stage = Block(16, 8, 1)
            self.decoder.head = nn.Conv3d(8, 3, 1)

        def forward(self, x):
            skip = self.encoder[0](x)
            up = self.decoder.up(self.encoder[1](skip))
            return self.decoder.head(self.decoder.stage(torch.cat([up, skip], 1)))

    return randomised(UNet())


class Block(nnx.Module):
    def __init__(self, inputs, outputs, stride, aliases):
        self.conv = layerkit.Conv3D(inputs, outputs, 3, stride, padding=1, rngs=nnx.Rngs(0))
        self.norm = layerkit.InstanceNorm(outputs, epsilon=1e-5, rngs=nnx.Rngs(0))
        if aliases:
            self.all_modules = nnx.Sequential(self.conv, self.norm, nnx.leaky_relu)

    def __call__(self, x):
        return nnx.leaky_relu(self.norm(self.conv(x)))


class UNet(nnx.Module):
    def __init__(self, aliases=False):
        self.encoder = nnx.List([Block(2, 8, 1, aliases), Block(8, 16, 2, aliases)])
        self.decoder = nnx.Dict(
            up=layerkit.ConvTranspose3D(16, 8, 2, 2, padding=0, rngs=nnx.Rngs(0)),
            stage=Block(16, 8, 1, aliases),
            head=layerkit.Conv3D(8, 3, 1, rngs=nnx.Rngs(0)),
            **({"encoder": self.encoder} if aliases else {}),
        )

    def __call__(self, x):
        skip = self.encoder[0](x)
        up = self.decoder["up"](self.encoder[1](skip))
        return self.decoder["head"](self.decoder["stage"](jnp.concatenate([up, skip], -1)))


def to_first_name(key):
    key = key.removeprefix("decoder.") if key.startswith("decoder.encoder") else key
    return key.replace("all_modules.0", "conv").replace("all_modules.1", "norm")


@pytest.mark.parametrize("how", ["ignore", "rename", "share", "share, saved once"])
def test_unet_in_the_style_of_nnunet(how, tmp_path):
    theirs, ours = torch_unet(), nnx.eval_shape(lambda: UNet(aliases="share" in how))
    state = saved(theirs, tmp_path)
    if how == "share, saved once":
        state = {key: state[key] for key in state if not re.search(r"^encoder|conv|norm", key)}
    options = {
        "ignore": {"ignore": ["*.all_modules.*", "decoder.encoder.*"]},
        "rename": {"rename": to_first_name},
    }
    load_torch(ours, state, **options.get(how, {}))
    x = normal((2, 8, 10, 12, 2))
    assert_close(ours(x), on_channels_last(theirs, x), 1e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_stacked_bidirectional(name, bias, tmp_path):
    options = {"num_layers": 2, "bidirectional": True}
    theirs = randomised(getattr(torch.nn, name)(3, 5, bias=bias, batch_first=True, **options))
    ours = getattr(layerkit, name)(
        3, 5, use_bias=bias, dropout_rate=0.5, **options, rngs=nnx.Rngs(0)
    )
    load_torch(ours, saved(theirs, tmp_path))
    x = normal((2, 9, 3))
    expected = theirs(torch.from_numpy(x))[0].detach().numpy()
    assert_close(jax.jit(lambda x: ours(x, deterministic=True)[0])(x), expected, 1e-4)


def transposed(**options):
    shared = {"padding": 1, "output_padding": (1, 0, 0)}
    return (
        lambda nn: nn.ConvTranspose3d(4, 6, (3, 2, 4), 2, groups=2, **shared),
        layerkit.ConvTranspose3D(
            4, 6, (3, 2, 4), 2, feature_group_count=2, **shared, **options, rngs=nnx.Rngs(0)
        ),
        3,
    )


# PyTorch's layer, ours, and the number of spatial axes.
LAYERS = {
    "grouped": lambda: (
        lambda nn: nn.Conv3d(4, 6, (1, 2, 3), groups=2),
        layerkit.Conv3D(4, 6, (1, 2, 3), padding=0, feature_group_count=2, rngs=nnx.Rngs(0)),
        3,
    ),
    "transposed": transposed,
    "transposed, with its kernel": lambda: transposed(transpose_kernel=True),
    "batch norm": lambda: (
        lambda nn: nn.BatchNorm3d(4),
        layerkit.BatchNorm(4, rngs=nnx.Rngs(0)),
        3,
    ),
    "group norm": lambda: (
        lambda nn: nn.GroupNorm(2, 4),
        layerkit.GroupNorm(4, 2, rngs=nnx.Rngs(0)),
        3,
    ),
    "Conv": lambda: (
        lambda nn: nn.Conv2d(4, 4, 3),
        nnx.Conv(4, 4, (3, 3), padding=0, rngs=nnx.Rngs(0)),
        2,
    ),
    "ConvTranspose": lambda: (
        lambda nn: nn.ConvTranspose1d(4, 3, 3, 2),
        nnx.ConvTranspose(4, 3, 3, 2, padding="VALID", rngs=nnx.Rngs(0)),
        1,
    ),
    "Linear": lambda: (lambda nn: nn.Linear(4, 4), nnx.Linear(4, 4, rngs=nnx.Rngs(0)), 0),
    "PReLU": lambda: (lambda nn: nn.PReLU(), nnx.PReLU(), 0),
    "BatchNorm": lambda: (lambda nn: nn.BatchNorm1d(4), nnx.BatchNorm(4, rngs=nnx.Rngs(0)), 0),
    "LayerNorm": lambda: (lambda nn: nn.LayerNorm(4, 1e-6), nnx.LayerNorm(4, rngs=nnx.Rngs(0)), 0),
    "RMSNorm": lambda: (lambda nn: nn.RMSNorm(4, 1e-6), nnx.RMSNorm(4, rngs=nnx.Rngs(0)), 0),
    "GroupNorm": lambda: (lambda nn: nn.GroupNorm(2, 4), nnx.GroupNorm(4, 2, rngs=nnx.Rngs(0)), 1),
    "InstanceNorm": lambda: (
        lambda nn: nn.InstanceNorm1d(4, affine=True),
        nnx.InstanceNorm(4, rngs=nnx.Rngs(0)),
        1,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    build, ours, rank = LAYERS[name]()
    theirs, x = randomised(build(torch.nn)), normal((2, *(5, 6, 7)[:rank], 4))
    load_torch(ours, theirs.state_dict())
    ours.eval()
    assert_close(jax.jit(lambda ours, x: ours(x))(ours, x), on_channels_last(theirs, x), 1e-4)


def test_embedding_heads_and_bare_parameters():
    table, token, weight, bias = normal((7, 2), (1, 1, 2), (6, 2), 6)
    model = nnx.Dict(
        words=nnx.Embed(7, 2, rngs=nnx.Rngs(0)),
        query=nnx.LinearGeneral(2, (2, 3), rngs=nnx.Rngs(0)),
        token=nnx.Param(jnp.zeros((1, 1, 2))),
    )
    state = {"words.weight": table, "token": token, "query.weight": weight, "query.bias": bias}
    load_torch(model, state)
    query = model["query"](model["words"](jnp.arange(7)))
    assert_close((query.reshape(7, 6), model["token"][...]), (table @ weight.T + bias, token))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_live_tensors_are_copied_into_the_modules_type(dtype):
    theirs, ours = (
        torch.nn.Linear(2, 3).to(getattr(torch, dtype)),
        nnx.Linear(2, 3, rngs=nnx.Rngs(0)),
    )
    load_torch(ours, dict(theirs.named_parameters()))
    expected = theirs.bias.detach().float().numpy().copy()
    theirs.bias.data.zero_()
    np.testing.assert_array_equal(ours.bias[...], expected, strict=True)


def test_sharding_is_kept():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    model, sharding = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jax.NamedSharding(mesh, jax.P("model"))
    model.kernel.set_value(jax.device_put(model.kernel[...], sharding))
    load_torch(model, LINEAR)
    assert model.kernel[...].sharding == sharding


@pytest.mark.parametrize("prefix", ["net.1", "net.1."])
def test_prefix_selects_whole_names(prefix):
    state = {f"net.1.{key}": a for key, a in LINEAR.items()} | {"net.10.bias": 0, "epoch": 3}
    load_torch(model := nnx.Linear(2, 3, rngs=nnx.Rngs(0)), state, prefix=prefix)
    assert_close(model.kernel[...], LINEAR["weight"].T, 0)


def test_an_ignored_head_keeps_its_values():
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 5, rngs=nnx.Rngs(0)))
    head = model.layers[1].kernel[...]
    load_torch(model, {f"{i}.{key}": LINEAR[key] for key in LINEAR for i in "01"}, ignore="1.*")
    assert_close([layer.kernel[...] for layer in model.layers], [LINEAR["weight"].T, head], 0)


def test_every_problem_is_listed_and_nothing_changes():
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 5, rngs=nnx.Rngs(0)))
    before = nnx.to_pure_dict(nnx.state(model))
    state = {"0.weight": LINEAR["weight"], "1.weight": np.ones((3, 5)), "2.bias": np.ones(1)}
    state |= {"1.bias": np.ones(5), "1.BIAS": np.zeros(5)}
    with pytest.raises(ValueError, match="rename=") as caught:
        load_torch(model, state, rename=str.lower)
    assert sorted(str(caught.value).split("\n  ")[1:]) == [
        "different values for one variable: 1.bias (from 1.bias, 1.BIAS)",
        "misshapen: 1.weight is (3, 5), but must be (5, 3)",
        "missing: 0.bias, (3,)",
        "unused: 2.bias",
    ]
    chex.assert_trees_all_equal(nnx.to_pure_dict(nnx.state(model)), before)


def load(state=LINEAR, module=None, **options):
    load_torch(module or nnx.Linear(2, 3, rngs=nnx.Rngs(0)), state, **options)


ERRORS = {
    r"state_dict is a str.*load_file": lambda: load("model.safetensors"),
    r"module is a dict.*NNX": lambda: load(module={"params": 0}),
    r"\['network_weights'\] is itself a mapping": lambda: load({"network_weights": LINEAR}),
    r"rename is a dict.*function": lambda: load(rename={"a": "b"}),
    r"rename\('weight'\) returned None.*ignore=": lambda: load(rename={}.get),
    r"under prefix 'module\.'[^$]*missing: weight": lambda: load({}, prefix="module."),
    r"reset_after=True": lambda: load(
        module=layerkit.GRU(1, 1, reset_after=False, rngs=nnx.Rngs(0))
    ),
    r"missing: layer_0.forward.peephole": (
        lambda: load(module=layerkit.LSTM(1, 1, peepholes=True, rngs=nnx.Rngs(0)))
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


def test_an_abstract_module_keeps_its_layout_and_a_placed_one_its_device():
    def build():
        split = nnx.with_partitioning(nnx.initializers.zeros, ("model", None))
        return nnx.Linear(2, 3, kernel_init=split, rngs=nnx.Rngs(0))

    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        load_torch(model := nnx.eval_shape(build), LINEAR)
    assert model.kernel[...].sharding.spec[0] == "model"
    load_torch(
        model := jax.device_put(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jax.devices()[1]), LINEAR
    )
    assert model.kernel[...].devices() == {jax.devices()[1]}


def test_nothing_is_left_abstract():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

    with pytest.raises(
        ValueError, match=r"layers\.0\.bias, layers\.1\.rngs.*without nnx.eval_shape"
    ):
        load_torch(nnx.eval_shape(build), {"0.weight": LINEAR["weight"]}, ignore="0.bias")


def test_a_recurrent_module_may_hold_other_layers():
    model = layerkit.RNN(2, 3, use_bias=False, rngs=nnx.Rngs(0))
    model.layer_norm = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    state = {"weight_ih_l0": LINEAR["weight"], "weight_hh_l0": np.eye(3)}
    load_torch(model, state | {f"layer_norm.{key}": array for key, array in LINEAR.items()})
    assert_close(model.layer_norm.kernel[...], LINEAR["weight"].T, 0)


def test_ignore_must_be_patterns():
    with pytest.raises(TypeError, match=r"ignore is a NoneType\. Pass glob patterns"):
        load_torch(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), LINEAR, ignore=None)
