"""The memory that XLA plans for `explain` on a SegResNet, beside that for the input's gradient.

Nothing runs, so any size can be asked for: `python -m benchmarks.explain_memory [--size 128]`.
"""

import argparse

import jax
import numpy as np
import torch
from flax import nnx

import layerkit
from benchmarks.networks import catalogue, kits
from benchmarks.networks.segresnet import SegResNet
from layerkit.interop import from_torch
from layerkit.relevance import explain

CHANNELS = 4
KINDS = ("layerkit's layers", "Flax, accelerated", "from_torch")
JOBS = {
    "Gradient": lambda model, x: jax.grad(lambda x: model(x).sum())(x),
    "`.relevance`": lambda model, x: explain(model, x, target=1).relevance,
    '`account="sums"`': lambda model, x: explain(model, x, target=1, account="sums"),
    "All": lambda model, x: explain(model, x, target=1),
}


def network(kind, size, width):
    """The model, and the shape of its input."""
    if kind == "from_torch":
        source = catalogue.segresnet(CHANNELS, width).eval()
        return from_torch(source, torch.zeros(1, CHANNELS, 8, 8, 8)), (1, CHANNELS, *[size] * 3)
    is_stock = kind == "Flax, accelerated"
    kit = kits.Stock if is_stock else kits.Layerkit
    model = nnx.eval_shape(lambda: SegResNet(kit(3), CHANNELS, width))
    return layerkit.accelerate(model) if is_stock else model, (1, *[size] * 3, CHANNELS)


def planned_bytes(job, model, shape):
    """Temporaries and results. The arguments are the same for every job."""
    compiled = jax.jit(job).lower(model, jax.ShapeDtypeStruct(shape, np.float32)).compile()
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--width", type=int, default=16)
    options = parser.parse_args()
    print(f"| GB | {' | '.join(JOBS)} |\n|---|{'---:|' * len(JOBS)}")
    for kind in KINDS:
        model, shape = network(kind, options.size, options.width)
        sizes = [f"{planned_bytes(job, model, shape) / 1e9:.2f}" for job in JOBS.values()]
        print(f"| {kind} | {' | '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    main()
