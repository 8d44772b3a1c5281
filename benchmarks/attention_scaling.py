"""The time and memory of causal attention's gradient, at the usual length and at ten times that.

Each figure comes from a process of its own, and the memory is the resident peak that a step adds.
"""

import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks.scaling import peak_gibibytes
from benchmarks.torch_peer import jax_step, normal
from layerkit import accelerate

HEADS, WIDTH = 4, 64


def measure(tokens, is_accelerated):
    *inputs, cotangent = normal(*[(1, tokens, HEADS, WIDTH)] * 4)
    function = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    step = jax_step(accelerate(function) if is_accelerated else function, inputs, cotangent)
    peak, start = peak_gibibytes(step.run), time.perf_counter()
    step.run()
    return f"{1e3 * (time.perf_counter() - start):.0f} | {1024 * peak:.0f}"


def in_own_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *args).result()


if __name__ == "__main__":
    print("| Tokens | Accelerated, ms | MiB | Stock JAX, ms | MiB |\n|---:|---:|---:|---:|---:|")
    for tokens in (1_000, 10_000):
        print(f"| {tokens:,} | {in_own_process(tokens, True)} | {in_own_process(tokens, False)} |")
