"""The table of the backend of `torch.compile`, beside the same step through `from_torch`."""

import gc
import itertools
import re
import time
import warnings

import jax
import torch

from benchmarks.networks import peers, steps
from benchmarks.networks.catalogue import NETWORKS
from benchmarks.networks.comparison import source_of
from benchmarks.networks.printing import Table, milliseconds
from benchmarks.networks.results import check_agreement
from benchmarks.timing import Contender, take_turns
from benchmarks.torch_peer import normal
from layerkit.interop import from_torch


def print_table(options):
    table = Table()
    for network, mode in itertools.product(NETWORKS, steps.MODES):
        row = f"torch.compile, {network.name}, {mode}"
        if re.search(options.pattern, row):
            table.print(row, _measure(row, network, mode == "training", options))
            torch.compiler.reset()
            jax.clear_caches()
            gc.collect()


def _measure(row, network, training, options):
    shape, width = network.small if options.small else network.full
    (x,) = normal(shape)
    source, output_shape = source_of(network, x, width)
    weights = normal(output_shape, seed=1)[0] if training else None
    compiled = peers.in_pytorch(source, x, weights, backend="layerkit")
    converted = steps.contender(from_torch(source, x), x, weights, channel_axis=1)
    contenders = {"torch.compile": compiled, "from_torch": converted}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "layerkit leaves")
        start = time.perf_counter()
        first = compiled.run()
    wait = time.perf_counter() - start
    check_agreement(row, contenders | {"torch.compile": Contender(lambda: first, compiled.results)})
    times, _ = take_turns(contenders, {}, rounds=options.rounds)
    return {
        "ms": milliseconds(times["torch.compile"]),
        "First call, s": f"{wait:.1f}",
        "Over from_torch": f"{times['torch.compile'] / times['from_torch']:.2f}",
    }
