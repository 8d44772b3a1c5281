"""The peak memory of nnU-Net on one large volume, in training and in inference.

Each figure comes from a process of its own. It is the peak of resident memory above that before
the first run, and is read from /proc, so it needs Linux.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

from benchmarks.networks import kits, nnunet, peers, steps
from benchmarks.networks.printing import Table
from benchmarks.scaling import peak_gibibytes
from benchmarks.torch_peer import normal

WIDTH, SIZE, SMALL_SIZE = 32, 128, 16
PEERS = {"training": ("PyTorch", "PyTorch channels-last"), "inference": ("OpenVINO",)}


def print_table(options):
    table, size = Table("Peak memory"), SMALL_SIZE if options.small else SIZE
    for mode, names in PEERS.items():
        row = f"Memory of nnU-Net at {size}³, {mode}"
        names = [name for name in names if not name.startswith(tuple(options.without))]
        if not (names and re.search(options.pattern, row)):
            continue
        ours, *theirs = (_in_own_process(name, mode, size) for name in ("layerkit", *names))
        listed = ", ".join(f"{name} {peak:.2f}" for name, peak in zip(names, theirs, strict=True))
        ratio = f"{ours / min(theirs):.2f}"
        table.print(row, {"Accelerated, GiB": f"{ours:.2f}", "Peers, GiB": listed, "Ratio": ratio})


def _in_own_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak, *args).result()


def _peak(name, mode, size):
    x, weights = normal((1, 1, size, size, size), (1, nnunet.CLASSES, size, size, size))
    weights = weights if mode == "training" else None
    if name == "layerkit":
        model = nnunet.in_jax(kits.Stock(3), 1, WIDTH)
        contender = steps.contender(model, x, weights, around_model=steps.accelerated)
    else:
        contender = peers.builders(nnunet.in_torch(1, WIDTH), x, weights)[name]()
    return peak_gibibytes(contender.run)
