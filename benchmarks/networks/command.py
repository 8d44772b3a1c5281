"""Times whole networks, accelerated or frozen: two in stock Flax, and fifteen from PyTorch.

Five tables: the networks beside the peers, `torch.compile` beside `from_torch`, a channels-first
U-Net beside its channels-last twin, the time that tracing takes, and the peak of memory.
"""

import argparse
from collections.abc import Sequence

from benchmarks.__main__ import describe_machine
from benchmarks.networks import comparison, compiled, layouts, memory, tracing
from benchmarks.timing import ROUNDS


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks networks", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="run the rows whose name matches")
    add("--without", nargs="+", default=[], metavar="PEER", help="skip these peers")
    add("--stock", action="store_true", help="add stock Flax as it is, timed once: it is slow")
    add("--whole-step", action="store_true", help="add accelerate around the whole step")
    add("--small", action="store_true", help="use tiny sizes, to check the benchmark itself")
    add("--rounds", type=int, default=ROUNDS, help="the turns that each contender takes")
    options = parser.parse_args(argv)

    print(describe_machine())
    for measurement in (comparison, compiled, layouts, tracing, memory):
        measurement.print_table(options)
