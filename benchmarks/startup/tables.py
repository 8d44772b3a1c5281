"""Times whole processes, from their start, with no cache of compiled programs. It needs Linux."""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.__main__ import describe_machine
from benchmarks.networks.catalogue import MIXED
from benchmarks.networks.printing import Table
from layerkit.interop import from_torch, save


class Stage(NamedTuple):
    # Both count from the start of the process.
    seconds: float
    mebibytes: float


def run(*job):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command, start = [sys.executable, "-m", "benchmarks.startup.jobs", *job], time.time()
    printed = subprocess.check_output(command, env=environment).splitlines()[-1]
    return {label: Stage(at - start, peak) for label, (at, peak) in json.loads(printed).items()}


def in_turns(rounds, *jobs):
    """For each job, the least figures at each stage."""
    turns = [[run(*job) for job in jobs] for _ in range(rounds)]
    return [
        {
            label: Stage(*map(min, zip(*(each[label] for each in runs), strict=True)))
            for label in runs[0]
        }
        for runs in zip(*turns, strict=True)
    ]


def waits(rounds, *jobs):
    """For each job, the least seconds from each stage to the next."""
    turns = [[[s.seconds for s in run(*job).values()] for job in jobs] for _ in range(rounds)]
    return [np.diff(runs).min(axis=0) for runs in zip(*turns, strict=True)]


def from_a_file(folder, rounds):
    def row(name, label, ours, *theirs):
        best = Stage(*map(min, zip(*(each[label] for each in theirs), strict=True)))
        cells = {
            "layerkit, s": f"{ours[label].seconds:.1f}",
            "PyTorch, s": f"{best.seconds:.1f}",
            "layerkit, MiB": f"{ours[label].mebibytes:.0f}",
            "PyTorch, MiB": f"{best.mebibytes:.0f}",
        }
        table.print(name, cells)

    table, path = Table("From a file"), f"{folder}/segresnet.safetensors"
    converted, saved = run("save_segresnet", path).values()
    formats = "contiguous_format", "channels_last_3d"
    peers = (("segment_in_pytorch", path, each) for each in formats)
    found = in_turns(rounds, ("segment_in_layerkit", path), *peers)
    row("SegResNet, one scan of 96³", "mask 1", *found)
    row("SegResNet, five scans of five sizes", "mask 5", *found)
    if importlib.util.find_spec("deepbet") and importlib.util.find_spec("pydeface"):
        job = "extract_brain", "--output", folder, "--networks", folder
        run(*job)
        row("The brain extraction", "mask", *in_turns(rounds, job, (*job, "--in-pytorch")))
    else:
        print("| The brain extraction | It needs the data that its example names | | | |")
    print(f"\nSaving SegResNet took {saved.seconds - converted.seconds:.0f} s.")


def recurrent(folder, rounds):
    table = Table("from_torch and a call")
    for kind in ("GRU", "LSTM"):
        (short,), (long,) = waits(
            rounds, *(("convert_recurrent", kind, n) for n in ("100", "1600"))
        )
        table.print(kind, {"100 steps, s": f"{short:.1f}", "1,600 steps, s": f"{long:.1f}"})


def networks(folder, rounds):
    """Each wait is long, and so is timed once."""
    table, rows = Table("Through from_torch"), []
    columns = "First result, s", "A second shape, s", "First gradient, s"

    def row(name, seconds):
        table.print(name, {c: f"{s:.1f}" for c, s in zip(columns, seconds, strict=True)})

    for network in MIXED:
        jobs = (("convert_network", network.name, mode) for mode in ("inference", "training"))
        rows.append(np.concatenate(waits(1, *jobs)))
        row(network.name, rows[-1])
    row("Geometric mean", map(statistics.geometric_mean, zip(*rows, strict=True)))


def construction(folder, rounds):
    (ours,), (theirs,) = waits(rounds, ("construct", "layerkit"), ("construct", "Flax"))
    cells = {"Conv3D, BatchNorm, LSTM and NTM, s": ours, "Flax's first three, s": theirs}
    Table().print("Constructing", {name: f"{seconds:.2f}" for name, seconds in cells.items()})


def shapes(folder, rounds):
    net = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.ReLU(), torch.nn.Conv1d(4, 2, 3))
    save(from_torch(net, torch.ones(1, 2, 9)), path := f"{folder}/small.safetensors")
    stages = run("many_shapes", path)
    Table("Shapes").print("Peak, MiB", {n: f"{each.mebibytes:.0f}" for n, each in stages.items()})


def main(argv):
    tables = {f.__name__: f for f in (from_a_file, recurrent, networks, construction, shapes)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks startup", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help=f"run those of {list(tables)} that match"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each job takes")
    options = parser.parse_args(argv)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        for name, print_table in tables.items():
            if re.search(options.pattern, name):
                print_table(folder, options.rounds)
