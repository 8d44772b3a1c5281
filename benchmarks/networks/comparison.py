"""The table of the seven networks, in training and in inference."""

import collections
import gc
import math
import re
import statistics
import time

import torch
from flax import nnx

from benchmarks.networks import kits, peers, steps
from benchmarks.networks.catalogue import NETWORKS
from benchmarks.networks.printing import Table, milliseconds
from benchmarks.networks.results import check_agreement
from benchmarks.timing import take_turns
from benchmarks.torch_peer import normal
from layerkit.interop import from_torch, load_torch

ACCELERATED, LAYERS, WHOLE_STEP, STOCK = "Accelerated", "layerkit's layers", "Whole step", "Stock"
BEST_PEER = "Best peer"
# A network's time varies little, so a peer this many times behind the best one will not catch up.
HOPELESS = 1.5


def print_table(options):
    table, ratios = Table(), collections.defaultdict(list)
    compared = [BEST_PEER, LAYERS] + [WHOLE_STEP] * options.whole_step + [STOCK] * options.stock
    for network in NETWORKS:
        for mode in steps.MODES:
            row = f"{network.name}, {mode}"
            if not re.search(options.pattern, row):
                continue
            ours, theirs = _measure(row, network, mode == "training", options)
            gc.collect()
            times = ours | {BEST_PEER: min(theirs.values(), default=math.nan)}
            cells = {
                f"{ACCELERATED}, ms": milliseconds(ours[ACCELERATED]),
                "Peers, ms": ", ".join(f"{n} {milliseconds(t)}" for n, t in theirs.items()),
            }
            for other in compared:
                name = f"{other} / accelerated"
                cells[name] = f"{times[other] / ours[ACCELERATED]:.2f}" if other in times else ""
                if other in times:
                    ratios[f"{name}, {mode}"].append(times[other] / ours[ACCELERATED])
            table.print(row, cells)

    summary = Table("Ratio")
    for name, values in ratios.items():
        figures = {"Geometric mean": statistics.geometric_mean, "Least": min, "Most": max}
        cells = {column: f"{figure(values):.2f}" for column, figure in figures.items()}
        summary.print(name, {"Rows": len(values)} | cells)


def _measure(row, network, training, options):
    """The least seconds of our contenders, and of the peers."""
    shape, width = network.small if options.small else network.full
    (x,) = normal(shape)
    source, output_shape = _source(network, x, width)
    weights = normal(output_shape, seed=1)[0] if training else None

    slow = {}
    if network.in_jax is None:
        ours = {ACCELERATED: steps.contender(from_torch(source, x), x, weights, channel_axis=1)}
    else:
        stock, _ = _twin(network, kits.Stock, source, x, width)
        ours = {
            ACCELERATED: steps.contender(stock, x, weights, around_model=steps.accelerated),
            LAYERS: steps.contender(*_twin(network, kits.Layerkit, source, x, width), weights),
        }
        if options.whole_step:
            ours[WHOLE_STEP] = steps.contender(stock, x, weights, around_step=steps.accelerated)
        if options.stock:
            slow[STOCK] = steps.contender(stock, x, weights)
    theirs = peers.contenders(source, x, weights, without=tuple(options.without))

    check_agreement(row, theirs | ours | slow)
    our_times, their_times = take_turns(ours, theirs, rounds=options.rounds, hopeless=HOPELESS)
    return our_times | {name: _time_once(each) for name, each in slow.items()}, their_times


@torch.no_grad()
def _source(network, x, width):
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
