"""`start_at`, `stop_at` and `through` against zennit-crp, on a ResNet."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import layerkit
from examples import explain_image
from layerkit.interop import from_torch, load_torch
from layerkit.relevance import epsilon_plus, explain
from tests.relevance.zennit_peer import import_zennit
from tests.support import assert_close

torch = pytest.importorskip("torch")
zennit = import_zennit()
attribution = pytest.importorskip("crp.attribution")
nn = torch.nn


class Block(nn.Module):
    """Its sum is a module, for Zennit."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())
        self.act1, self.add, self.act2 = nn.ReLU(), zennit.layer.Sum(), nn.ReLU()

    def forward(self, x):
        y = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
        return self.act2(self.add(torch.stack([self.downsample(x), y], -1)))


class ResNet(nn.Sequential):
    """With the defaults, timm's ResNet-18."""

    def __init__(self, widths=(64, 128, 256, 512), depth=2, classes=1000):
        super().__init__()
        self.conv1 = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False)
        self.bn1, self.act1, self.pool = nn.BatchNorm2d(widths[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        for stage, (inputs, width) in enumerate(zip((widths[0], *widths), widths, strict=False), 1):
            blocks = [Block(width if index else inputs, width) for index in range(depth)]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.mean, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.fc = nn.Linear(widths[-1], classes)


class FlaxResNet(nnx.Module):
    def __init__(self, rngs):
        self.conv1, self.bn1 = explain_image.conv(3, 4, 7, 2, rngs), nnx.BatchNorm(4, rngs=rngs)
        self.layer1 = nnx.List([explain_image.Block(4, 4, rngs)])
        self.layer2 = nnx.List([explain_image.Block(4, 8, rngs)])
        self.fc = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        return self.fc(self.layer2[0](self.layer1[0](x)).mean((1, 2)))


@functools.cache
def small_resnet():
    torch.manual_seed(0)
    net = ResNet((4, 8), 1, 3).double().eval()
    for norm in (each for each in net.modules() if isinstance(each, nn.BatchNorm2d)):
        nn.init.normal_(norm.bias, 0.1, 0.1)
        nn.init.normal_(norm.running_mean, std=0.1)
        nn.init.uniform_(norm.running_var, 0.1, 1)
    return net, torch.randn(2, 3, 24, 20, dtype=torch.float64)


@functools.cache
def ours(kind):
    net, x = small_resnet()
    if kind == "from_torch":
        return from_torch(net, x)
    model = nnx.eval_shape(lambda: FlaxResNet(nnx.Rngs(0)))
    load_torch(model, net.state_dict())
    model = jax.tree.map(lambda array: array.astype(np.float64), model)
    model.eval()
    return layerkit.accelerate(model) if kind == "accelerated" else model


def in_crp(net, x, target, start_at=None, stop_at=None, through=None):
    """The output, and the relevance: at the input, crp sums that over the colours."""
    composite = zennit.composites.EpsilonPlus(
        canonizers=[zennit.canonizers.SequentialMergeBatchNorm()]
    )
    condition = {start_at or "y": [target]} | (through or {})
    result = attribution.CondAttribution(net, no_param_grad=False)(
        x.clone().requires_grad_(),
        [condition] * len(x),
        composite,
        record_layer=[stop_at] if stop_at else [],
        start_layer=start_at,
    )
    relevance = result.relevances[stop_at] if stop_at else result.heatmap
    return result.prediction.detach().numpy(), relevance.numpy()


def compare(model, net, x, target, options, *, channels_first, tolerance):
    def in_torch_layout(array):
        return array if channels_first else np.moveaxis(array, -1, 1)

    def run(model, x):
        result = explain(model, x, target=target, rules=epsilon_plus(), **options)
        return result.output, result.relevance

    given = x.numpy() if channels_first else x.movedim(1, -1).numpy()
    output, relevance = map(in_torch_layout, jax.jit(run)(model, given))
    expected_output, expected = in_crp(net, x, target, **options)
    assert np.abs(expected).max() > 1e-6
    # Each batch norm that Zennit has merged still divides by √(1 + 1e-5).
    assert_close(output, expected_output, tolerance)
    relevance = relevance if "stop_at" in options else relevance.sum(1)
    assert_close(relevance, expected, tolerance)


# crp wants the layers of a condition from the output back.
CASES = {
    "through": {"through": {"layer2.0.conv1": [1, 6]}},
    "through two": {"through": {"layer2.0.downsample.0": [0, 2, 5], "layer1.0.conv2": [3]}},
    "start": {"start_at": "layer2.0.conv2"},
    "stop": {"stop_at": "layer1.0.conv1"},
    "all": {
        "start_at": "layer2.0.conv2",
        "through": {"layer1.0.conv1": [0, 2]},
        "stop_at": "conv1",
    },
}


@pytest.mark.parametrize(
    ("kind", "case"),
    [*(("from_torch", case) for case in CASES), ("flax", "through two"), ("accelerated", "all")],
)
def test_matches_zennit_crp(kind, case, float64):
    options = {"channels_first": kind == "from_torch", "tolerance": 1e-4}
    compare(ours(kind), *small_resnet(), 1, CASES[case], **options)


def test_a_converted_model_shows_every_layer_in_pytorchs_layout(float64):
    model, x = ours("from_torch"), small_resnet()[1].numpy()
    layers = jax.eval_shape(explain, model, x).layers
    shapes = {layer.name: layer.relevance.shape for layer in layers if layer.kind != "mean"}
    assert shapes.pop("fc") == (2, 3)
    assert set(shapes.values()) == {(2, 4, 12, 10), (2, 4, 6, 5), (2, 8, 3, 3)}
    with pytest.raises(ValueError, match=r"nearest are \['layer2/0/conv1', .*'layer2/0/add/sum"):
        explain(model, x, stop_at="layer2.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"through": {"layer4.1.conv2": list(range(0, 512, 16))}},
        {"start_at": "layer4.0.conv1", "stop_at": "layer2.1.conv2"},
    ],
)
def test_matches_zennit_crp_on_a_pretrained_resnet18(options):
    path = explain_image.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    net = ResNet().eval()
    net.load_state_dict({key: torch.tensor(a) for key, a in explain_image.load_file(path).items()})
    image = (explain_image.load_image("cat") - explain_image.MEAN) / explain_image.DEVIATION
    x = torch.tensor(image[None]).movedim(-1, 1)
    compare(explain_image.load_model(), net, x, 285, options, channels_first=False, tolerance=1e-3)
