"""Checks each layer's values and speed against Flax's on the default device, and prints a report.

If you have a GPU or a TPU, please run this and send us what it prints. The exit status is 1 if a
layer fails or its values differ.
"""

import argparse
import importlib.metadata
import platform
import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import layerkit
from benchmarks.flax_pairs import Pair, all_pairs, as_function, with_gradients

# Relative to the largest entry of each result. Sums over a whole volume round this far apart.
TOLERANCE = 1e-3
ROUNDS = 5
CALLS = 5


def describe_machine() -> str:
    device = jax.devices()[0]
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax"))
    return (
        f"layerkit {layerkit.__version__}, {', '.join(versions)}, "
        f"Python {platform.python_version()}, {platform.platform()}\n"
        f"Device: {device.device_kind}, {' '.join(device.client.platform_version.split())}"
    )


def difference(pair: Pair, x: jax.Array, dy: jax.Array) -> float:
    """The largest relative difference in the output or in a gradient, with float32 products."""

    def results(layer: Callable[..., Any], order: Callable[[Any], Any]) -> list[jax.Array]:
        forward, weights = as_function(layer)
        with jax.default_matmul_precision("highest"):
            y, dweights, dx = jax.jit(with_gradients(forward))(weights, x, dy)
        return [y, dx, *order(dweights)]

    ours, theirs = results(pair.ours, pair.in_flax_order), results(pair.flax, jax.tree.leaves)
    return np.max([abs(a - b).max() / abs(b).max() for a, b in zip(ours, theirs, strict=True)])


def milliseconds(pair: Pair, *arrays: jax.Array, gradients: bool) -> np.ndarray:
    """The least times of our layer and of Flax's, which take turns."""

    def timer(layer: Callable[..., Any]) -> timeit.Timer:
        function, weights = as_function(layer)
        jitted = jax.jit(with_gradients(function) if gradients else function)
        compiled = jitted.lower(weights, *arrays).compile()
        return timeit.Timer(lambda: jax.block_until_ready(compiled(weights, *arrays)))

    timers = timer(pair.ours), timer(pair.flax)
    rounds = [[min(each.repeat(CALLS, number=1)) for each in timers] for _ in range(ROUNDS)]
    return 1e3 * np.min(rounds, axis=0)


def check(pair: Pair) -> tuple[list[str], bool]:
    """Returns a row's cells, and whether the values agree."""
    rng, (forward, weights) = np.random.default_rng(0), as_function(pair.flax)
    # Distinct values, since Flax promises no winner among equal maxima.
    size = np.prod(pair.shape)
    x = jax.device_put(np.float32(4 * rng.permutation(size) / size - 2).reshape(pair.shape))
    dy = jax.device_put(rng.standard_normal(jax.eval_shape(forward, weights, x).shape, np.float32))
    error = difference(pair, x, dy)
    agrees = bool(error <= TOLERANCE)
    times = milliseconds(pair, x, gradients=False), milliseconds(pair, x, dy, gradients=True)
    speeds = [f"{ours:.3f} / {theirs:.3f} = {ours / theirs:.2f}" for ours, theirs in times]
    return [f"{error:.0e}{'' if agrees else ' WRONG'}", *speeds], agrees


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_report", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="check the layers whose name matches"
    )
    parser.add_argument("--small", action="store_true", help="use tiny sizes, as a trial on a CPU")
    options = parser.parse_args(argv)

    print(f"{describe_machine()}\n\nTimes are in ms, layerkit / Flax.\n")
    print("| Layer | Input | Difference | Forward | With gradients |\n|---|---|---:|---:|---:|")
    failed = []
    for pair in all_pairs(options.pattern, small=options.small):
        try:
            cells, agrees = check(pair)
        except jax.errors.JaxRuntimeError as error:
            # The other layers' rows are still worth sending.
            cells, agrees = [f"FAILED: {' '.join(str(error).split())[:300]}", "", ""], False
        print(f"| {pair.name} | {pair.shape} | {' | '.join(cells)} |", flush=True)
        if not agrees:
            failed.append(pair.name)
    if failed:
        sys.exit(f"\nThese fail, or differ from Flax's by over {TOLERANCE}: {'; '.join(failed)}")
    print(f"\nAll values agree with Flax's within {TOLERANCE}.")


if __name__ == "__main__":
    main()
