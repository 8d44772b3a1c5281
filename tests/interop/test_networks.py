"""Published networks convert unedited, match PyTorch, and can be explained."""

import copy

import jax
import numpy as np
import pytest
from flax import nnx

from layerkit.interop import from_torch, torch_state_dict
from layerkit.relevance import explain

torch = pytest.importorskip("torch")

from tests.interop import comparison  # noqa: E402
from tests.interop.networks import NETWORKS, OTHERS, network  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using padding='same'")]

# In float32, a ReLU whose input is within rounding of zero flips, and moves their gradients.
GRADIENTS_IN_FLOAT64 = {"DenseNet121", "SegResNet", "SwinUNETR"}
PRETRAINED = {"ResNet18", "DistilBERT"}


@pytest.fixture(scope="module", params=NETWORKS)
def case(request):
    net, inputs = network(request.param)
    if request.param not in PRETRAINED:
        comparison.randomised(net)
    yield request.param, net, inputs, from_torch(net.eval(), *inputs)
    jax.clear_caches()


def test_eval_mode(case):
    _, net, inputs, model = case
    comparison.assert_same_output(model, net.eval(), *inputs)


def test_explain(case):
    _, net, (x, *others), model = case

    @jax.jit
    def explained(model, x):
        return explain(lambda x: next(iter(comparison.arrays_of(model(x, *others)).values())), x)

    explanation = explained(model, x)
    assert explanation.relevance.shape == x.shape
    assert np.isfinite(explanation.relevance).all() and np.any(explanation.relevance)
    weighted = {layer.name for layer in explanation.layers if layer.kind in ("conv", "dense")}
    known = {name.replace(".", "/") for name, _ in (*net.named_modules(), *net.named_parameters())}
    assert weighted and weighted <= known, weighted - known


def test_training_step(case):
    name, net, inputs, model = case
    model, net = nnx.clone(model), copy.deepcopy(net).train()
    model.train()
    if name not in GRADIENTS_IN_FLOAT64:
        comparison.assert_matches(net, *inputs, model=model)
        return
    comparison.assert_same_output(model, net, *inputs)
    comparison.assert_each_close(
        torch_state_dict(model), comparison.as_numpy(net.state_dict()), 1e-4
    )
    with jax.enable_x64(True):
        comparison.assert_matches(net.double(), *(x.astype(np.float64) for x in inputs))


@pytest.mark.filterwarnings("ignore:.*DynamicCache", "ignore:.*native grid_sample")
@pytest.mark.parametrize("name", OTHERS)
def test_other_families(name):
    net, inputs = network(name)
    comparison.assert_same_output(from_torch(net.eval(), *inputs), net, *inputs)
