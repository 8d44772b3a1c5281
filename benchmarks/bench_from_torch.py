"""`explain` on a converted PyTorch network, beside Zennit on the network itself."""

import copy
import functools

import numpy as np
import torch
from torch import nn

from benchmarks.timing import Contender, Row, jitted
from layerkit.interop import from_torch
from layerkit.relevance import epsilon_plus, explain
from tests.relevance.zennit_peer import import_zennit

CLASSES, TARGET = 2, 1


def cnn(rank, widths):
    """Two convolutions, each with a batch norm and a ReLU, and a max pool for each width."""
    conv, norm, pool, mean = (
        getattr(nn, f"{name}{rank}d")
        for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
    )
    torch.manual_seed(0)
    layers, features = [], 1
    for width in widths:
        for _ in range(2):
            layers += [conv(features, width, 3, padding=1), norm(width, momentum=1.0), nn.ReLU()]
            features = width
        layers.append(pool(2))
    return nn.Sequential(*layers, mean(1), nn.Flatten(), nn.Linear(features, CLASSES))


def zennit_contender(net, x, memory_format):
    zennit = import_zennit()
    net = copy.deepcopy(net).to(memory_format=memory_format).requires_grad_(False)
    x = torch.tensor(x).clone(memory_format=memory_format)
    # Registered once, so that only the propagation is timed. The hooks live as long as it does.
    folding = zennit.canonizers.SequentialMergeBatchNorm()
    composite = zennit.composites.EpsilonPlus(canonizers=[folding])
    composite.register(net)

    def run(composite=composite):
        leaf = x.detach().requires_grad_()
        output = net(leaf)
        return torch.autograd.grad(output, leaf, output.detach() * torch.eye(CLASSES)[TARGET])[0]

    return Contender(run, lambda relevance: relevance.numpy())


def relevance(model, x):
    return explain(model, x, target=TARGET, rules=epsilon_plus()).relevance


def against_zennit(shape, widths):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    net = cnn(len(shape) - 2, widths)
    with torch.no_grad():
        # This gives the norms the statistics of the data.
        net(torch.tensor(x))
    net.eval()
    channels_last = torch.channels_last_3d if len(shape) == 5 else torch.channels_last
    return jitted(relevance, from_torch(net, x), x), {
        "Zennit": zennit_contender(net, x, torch.contiguous_format),
        "Zennit channels_last": zennit_contender(net, x, channels_last),
    }


ROWS = [
    Row(f"explain from_torch, {name}", functools.partial(against_zennit, shape, widths))
    for name, shape, widths in [
        ("3D", (2, 1, 32, 32, 32), (16, 32, 64)),
        ("2D", (4, 1, 128, 128), (32, 64, 128)),
    ]
]
