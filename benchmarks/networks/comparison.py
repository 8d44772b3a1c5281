"""The table of the seventeen networks, in training and in inference."""

import collections
import functools
import gc
import itertools
import math
import re
import statistics
import time

import jax
import torch
from flax import nnx

from benchmarks.networks import kits, peers, steps
from benchmarks.networks.catalogue import CONVOLUTIONAL, NETWORKS
from benchmarks.networks.printing import Table, milliseconds
from benchmarks.networks.results import check_agreement
from benchmarks.timing import take_turns
from benchmarks.torch_peer import normal
from layerkit.interop import from_torch, load_torch

# Ours is accelerated in training, and frozen in inference.
OURS, UNFROZEN, LAYERS = "layerkit", "Without freeze", "layerkit's layers"
WHOLE_STEP, STOCK, BEST_PEER = "Whole step", "Stock", "Best peer"
# A network's time varies little, so a peer this many times behind the best one will not catch up.
HOPELESS = 1.5


def print_table(options):
    table, ratios = Table(), collections.defaultdict(list)
    compared = [BEST_PEER, UNFROZEN, LAYERS]
    compared += [WHOLE_STEP] * options.whole_step + [STOCK] * options.stock
    for network, mode in itertools.product(NETWORKS, steps.MODES):
        row = f"{network.name}, {mode}"
        if not re.search(options.pattern, row):
            continue
        ours, theirs, wait = _measure(row, network, mode == "training", options)
        jax.clear_caches()
        gc.collect()
        times = ours | {BEST_PEER: min(theirs.values(), default=math.nan)}
        cells = {
            f"{OURS}, ms": milliseconds(ours[OURS]),
            "First call, s": f"{wait:.1f}",
            "Peers, ms": ", ".join(f"{n} {milliseconds(t)}" for n, t in theirs.items()),
        }
        for other in compared:
            name = f"{other} / {OURS}"
            cells[name] = f"{times[other] / ours[OURS]:.2f}" if other in times else ""
            for group in _groups(network, mode) if other in times else ():
                ratios[f"{name}, {mode}, {group}"].append(times[other] / ours[OURS])
        table.print(row, cells)

    summary = Table("Ratio")
    for name, values in ratios.items():
        figures = {"Geometric mean": statistics.geometric_mean, "Least": min, "Most": max}
        cells = {column: f"{figure(values):.2f}" for column, figure in figures.items()}
        summary.print(name, {"Rows": len(values)} | cells)


def _groups(network, mode):
    """Two ratios would flatter any mean. PyTorch trains a GRU step by step, and no peer swaps
    EEGNet's first two convolutions."""
    if (network.name, mode) in (("Convolution and GRU", "training"), ("EEGNet", "inference")):
        return ()
    return "the seven" if network in CONVOLUTIONAL else "the ten", "all"


def _measure(row, network, training, options):
    """The least seconds of our contenders and of the peers, and the wait for our first result."""
    shape, width = network.small if options.small else network.full
    (x,) = normal(shape)
    source, output_shape = source_of(network, x, width)
    weights = normal(output_shape, seed=1)[0] if training else None

    if network.in_jax is None:
        model, layout = from_torch(source, x), {"channel_axis": 1}
        plain = functools.partial(steps.contender, model, x, weights, **layout)
    else:
        (model, _), layout = _twin(network, kits.Stock, source, x, width), {}
        plain = functools.partial(
            steps.contender, model, x, weights, around_model=steps.accelerated
        )
    start = time.perf_counter()
    ours, slow = {OURS: plain() if training else steps.frozen(model, x, **layout)}, {}
    ours[OURS].run()
    wait = time.perf_counter() - start
    if not training:
        ours[UNFROZEN] = plain()
    if network.in_jax:
        ours[LAYERS] = steps.contender(*_twin(network, kits.Layerkit, source, x, width), weights)
        if options.whole_step:
            ours[WHOLE_STEP] = steps.contender(model, x, weights, around_step=steps.accelerated)
        if options.stock:
            slow[STOCK] = steps.contender(model, x, weights)
    theirs = peers.contenders(source, x, weights, without=tuple(options.without))

    check_agreement(row, theirs | ours | slow)
    our_times, their_times = take_turns(ours, theirs, rounds=options.rounds, hopeless=HOPELESS)
    return our_times | {name: _time_once(each) for name, each in slow.items()}, their_times, wait


@torch.no_grad()
def source_of(network, x, width):
    """The PyTorch model and its output's shape. Its norms do something, as after training."""
    torch.manual_seed(0)
    model = network.in_torch(x.shape if network.fixes_size else x.shape[1], width)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    torch.optim.swa_utils.update_bn([torch.tensor(x)], model)
    return model, (len(x), *model.eval()(torch.tensor(x[:1])).shape[1:])


def _twin(network, kit_type, source, x, width):
    """The network in a kit's layers with the source's weights, and its input."""
    axes = x.ndim - 2
    model = nnx.eval_shape(lambda: network.in_jax(kit_type(axes), x.shape[1], width))
    lift = kit_type(axes).lift
    # Unlike `state_dict`, these name a shared tensor only once.
    tensors = *source.named_parameters(), *source.named_buffers()
    load_torch(model, {key: lift(tensor.detach().numpy()) for key, tensor in tensors})
    return model, lift(x)


def _time_once(contender):
    start = time.perf_counter()
    contender.run()
    return time.perf_counter() - start
