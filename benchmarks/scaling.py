"""How speed scales with threads and with the volume, and how much memory a large step takes.

Each figure comes from a process of its own, since XLA's threads and the peak of memory are fixed
for the life of one. It reads the peak from /proc, so it needs Linux.
"""

import functools
import json
import os
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks import bench_volumes, unet
from benchmarks.timing import ROUNDS, Contender
from benchmarks.torch_peer import FORMATS, VOLUME, jax_step, normal, torch_steps


def least_seconds(contender: Contender, seconds: float) -> float:
    contender.run()
    least, deadline = float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        contender.run()
        least = min(least, time.perf_counter() - start)
    return least


def convolutions() -> dict[str, float]:
    rows = [row for row in bench_volumes.ROWS if row.groups == bench_volumes.DENSE]
    return {row.name: least_seconds(row.build()[0], 0.4) for row in rows}


def gibibytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 2**20


def peak_gibibytes(run: Callable[[], object]) -> float:
    """The most that `run` adds to the resident memory."""
    before = gibibytes("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    run()
    return gibibytes("VmHWM") - before


def unet_step(who: str, size: str) -> dict[str, float]:
    volume = (1, *[int(size)] * 3)
    weights, layouts = unet.parameters(width=16)
    x, cotangent = normal((*volume, 1), (*volume, 16), seed=1)
    if who == "layerkit":
        step = jax_step(functools.partial(unet.forward, unet.LAYERKIT), [x, *weights], cotangent)
    else:
        model = functools.partial(unet.forward, unet.TORCH)
        step = torch_steps(model, [x, *weights], [VOLUME, *layouts], cotangent)[who]
    peak = peak_gibibytes(step.run)
    return {"seconds": least_seconds(step, 4.0), "step": peak, "process": gibibytes("VmHWM")}


def in_new_process(*args: str, **environment: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scaling", *args]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def main() -> None:
    print("| Row | One thread, ms | Two threads, ms | Speed-up |\n|---|---:|---:|---:|")
    rounds = [
        [in_new_process("convolutions", PJRT_NPROC=threads) for threads in "12"]
        for _ in range(ROUNDS)
    ]
    for name in rounds[0][0]:
        one, two = (min(times[name] for times in each) for each in zip(*rounds, strict=True))
        print(f"| {name} | {1e3 * one:.1f} | {1e3 * two:.1f} | {one / two:.2f} |", flush=True)

    print("\n| U-Net step on one volume | ms | ns for each voxel | Step, GiB | Process, GiB |")
    print("|---|---:|---:|---:|---:|")
    for who, size in [("layerkit", 48), *((who, 128) for who in ("layerkit", *FORMATS))]:
        seconds, step, process = in_new_process("unet_step", who, str(size)).values()
        cells = f"{1e3 * seconds:.0f} | {1e9 * seconds / size**3:.0f} | {step:.2f} | {process:.2f}"
        print(f"| {who}, {size}³ | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        job = {"convolutions": convolutions, "unet_step": unet_step}[sys.argv[1]]
        print(json.dumps(job(*sys.argv[2:])))
