"""Published networks convert unedited, match PyTorch, and can be explained."""

import copy

import jax
import numpy as np
import pytest
from flax import nnx

from layerkit.interop import from_torch, torch_state_dict
from layerkit.relevance import explain
from tests.support import normal

torch = pytest.importorskip("torch")

from tests.interop import comparison  # noqa: E402
from tests.interop.networks import NETWORKS, OTHERS, network  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# In float32, a ReLU whose input is within rounding of zero flips, and moves their gradients.
WITH_FLIPS = {"DenseNet121", "SegResNet", "SwinUNETR"}
PRETRAINED = {"ResNet18", "DistilBERT"}


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.slow) for n in NETWORKS])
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
    if name == "ResNet18":
        # Its last norms see eight values. PyTorch's float32 then errs by 6e-5, as ours does.
        net, inputs = net.double(), [x.astype(np.float64) for x in inputs]
    if name not in WITH_FLIPS:
        comparison.assert_matches(net, *inputs, model=model)
        return
    comparison.assert_same_output(model, net, *inputs)
    comparison.assert_each_close(
        torch_state_dict(model), comparison.as_numpy(net.state_dict()), 1e-4
    )
    with jax.enable_x64(True):
        comparison.assert_matches(net.double(), *(x.astype(np.float64) for x in inputs))


@pytest.mark.parametrize(
    "name",
    ["SegResNet", *(pytest.param(n, marks=pytest.mark.slow) for n in ("DenseNet121", "SwinUNETR"))],
)
def test_float32_gradients_err_as_little_as_pytorchs(name):
    """A flip strikes either library on some inputs, and a fault in a kernel strikes on all."""
    net, (example,) = network(name)
    model = from_torch(comparison.randomised(net), example)
    our_errors, their_errors = [], []
    for seed in range(5):
        x = normal(example.shape, seed=seed)
        exact = comparison.run_torch(copy.deepcopy(net).double(), [x.astype(np.float64)])[1]
        _, theirs, _, cotangents = comparison.run_torch(copy.deepcopy(net), [x])
        ours = comparison.run_jax(nnx.clone(model), [x], cotangents)[1]
        for errors, found in ((our_errors, ours), (their_errors, theirs)):
            errors.append([np.linalg.norm(found[key] - exact[key]) for key in exact])
    ratios = dict(zip(exact, np.min(our_errors, 0) / np.median(their_errors, 0), strict=True))
    assert not {key: ratio for key, ratio in ratios.items() if not ratio <= 4}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*native grid_sample")
@pytest.mark.parametrize("name", OTHERS)
def test_other_families(name):
    net, inputs = network(name)
    comparison.assert_same_output(from_torch(net.eval(), *inputs), net, *inputs)
