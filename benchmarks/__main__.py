"""Prints the table of ratios. Each `bench_*.py` beside this file gives its `ROWS`.

`python -m benchmarks networks`, `startup`, `faithfulness` and `bursts` print tables of their own.
"""

import argparse
import collections
import importlib
import pkgutil
import re
import statistics
import sys

import cpuinfo
import jax
import torch

import benchmarks
from benchmarks.timing import Row, measure
from layerkit._core import dispatch, native


def all_rows() -> list[Row]:
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)][::-1]
    modules = [importlib.import_module(f"benchmarks.{n}") for n in names if n.startswith("bench_")]
    return [row for module in modules for row in module.ROWS]


def describe_machine() -> str:
    cpu = cpuinfo.get_cpu_info()
    library = native.load(dispatch.choose_backend("bench", "native", "float32").instruction_set)
    return (
        f"{cpu['brand_raw']} (family {cpu.get('family')}, model {cpu.get('model')}), "
        f"{torch.get_num_threads()} threads, {library.instruction_set}; "
        f"JAX {jax.__version__}, PyTorch {torch.__version__}"
    )


def main() -> None:
    if sys.argv[1:2] in (["networks"], ["startup"], ["faithfulness"], ["bursts"]):
        # Each needs packages or downloads that the other tables do not.
        importlib.import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:])
        return
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose name matches")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="skip these peers")
    options = parser.parse_args()

    print(f"{describe_machine()}\n")
    print("| Row | layerkit, ms | Peers, ms | Ratio |\n|---|---:|---|---:|")
    ratios = collections.defaultdict(list)
    for row in all_rows():
        if not re.search(options.pattern, row.name):
            continue
        timing = measure(row, without=tuple(options.without))
        peers = ", ".join(f"{name} {1e3 * time:.1f}" for name, time in timing.peers.items())
        print(
            f"| {row.name} | {1e3 * timing.ours:.1f} | {peers} | {timing.ratio:.2f} |", flush=True
        )
        for group in row.groups:
            ratios[group].append(timing.ratio)

    print("\n| Group | Rows | Geometric mean | Least |\n|---|---:|---:|---:|")
    for group, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"| {group} | {len(values)} | {mean:.2f} | {min(values):.2f} |")


if __name__ == "__main__":
    main()
