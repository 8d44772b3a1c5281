"""The state of a converted module, as the first release with `from_torch` stored it, still opens.

That release made an `nnx.Param` of every parameter, frozen or not. Never write the files again.
"""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from layerkit.interop import Frozen, from_torch
from tests.support import ROOT, assert_close
from tests.test_checkpoints import restore

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

STORED = ROOT / "tests" / "data" / "from_torch"
X = np.sin(np.arange(24, dtype=np.float32)).reshape(2, 2, 6)
# What that release computed from the stored state, in eval mode.
OUTPUT = np.float32([[0.3195257, -0.2585379], [0.2391976, -0.2968775]])


def source():
    """It has frozen and tied parameters, statistics, other buffers and a random stream."""
    net = nn.Sequential(
        *(nn.Conv1d(2, 2, 3).requires_grad_(False), nn.BatchNorm1d(2), nn.Dropout()),
        *(nn.Flatten(), nn.Linear(8, 2), nn.Linear(2, 2), nn.Linear(2, 2)),
    )
    net[6].weight = net[5].weight
    net.steps, net.scratch = nn.Buffer(torch.tensor(5)), nn.Buffer(torch.ones(2), persistent=False)
    return net.eval()


def restored(model, name, kinds):
    nnx.update(model, restore(STORED / name, nnx.state(model, kinds)))
    return model


def test_the_whole_state_opens_unchanged():
    model = restored(from_torch(source(), X), "whole", ...)
    assert_close(model(X), OUTPUT)
    assert type(model[0].weight) is Frozen and model[1].num_batches_tracked[...] == 1


def test_the_parameters_open_with_the_frozen_ones_beside_them():
    model = restored(from_torch(source(), X), "parameters", (nnx.Param, Frozen))
    whole = restored(from_torch(source(), X), "whole", ...)
    assert_close(*(nnx.state(each, (nnx.Param, Frozen)) for each in (model, whole)), 0)
    # Without them Orbax raises, and so loses none.
    with pytest.raises(ValueError, match="do not match"):
        restored(model, "parameters", nnx.Param)


def test_a_source_with_nothing_frozen_opens_the_parameters_and_the_optimizer():
    model = restored(from_torch(source().requires_grad_(), X), "parameters", nnx.Param)
    optimizer = restored(nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), "optimizer", ...)
    assert optimizer.step[...] == 1
    assert all(np.any(x) for x in jax.tree.leaves(optimizer.opt_state[0].nu["0"]["weight"]))
