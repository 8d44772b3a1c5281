"""How time, memory and compile time grow with the steps: python -m benchmarks.sequence_scaling"""

import functools
import time
import timeit

import jax
import numpy as np
from flax import nnx

import layerkit

BATCH, FEATURES, HIDDEN = 8, 32, 64
STEPS = 1_000, 10_000
LAYERS = {
    "LSTM": layerkit.LSTM,
    "LSTM, xla": functools.partial(layerkit.LSTM, implementation="xla"),
    "GRU": layerkit.GRU,
    "RNN": layerkit.RNN,
    "NTM": functools.partial(layerkit.NTM, memory_shape=(16, 8)),
}


def measure(model, steps):
    """Returns the milliseconds of a gradient, the megabytes it takes, and seconds to compile."""

    def loss(model, x, lengths):
        return model(x, lengths=lengths)[0].sum()

    x = np.random.default_rng(0).standard_normal((BATCH, steps, FEATURES), np.float32)
    inputs = jax.device_put((model, x, steps - np.arange(BATCH)))
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs).compile()
    compiling = time.perf_counter() - start
    memory = compiled.memory_analysis()
    times = timeit.repeat(lambda: jax.block_until_ready(compiled(*inputs)), number=1, repeat=3)
    return (
        1e3 * min(times),
        (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6,
        compiling,
    )


def main():
    print("| Layer | Steps | Time, ms | Memory, MB | Compiling, s |\n|---|---:|---:|---:|---:|")
    for name, layer in LAYERS.items():
        model = layer(FEATURES, HIDDEN, rngs=nnx.Rngs(0))
        for steps in STEPS:
            figures = "{:.0f} | {:.0f} | {:.2f}".format(*measure(model, steps))
            print(f"| {name} | {steps:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
