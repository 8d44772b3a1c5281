"""Trains one 3D network in several processes, with batch norm across all of them.

Each process stands for a machine, and holds its own part of every batch. The task is synthetic:
tell along which axis a noisy volume is striped. At the end the first process repeats the run on
its own device alone, and compares the losses.

    python examples/data_parallel.py [--processes 2]
"""

import argparse
import multiprocessing
import socket
import sys
from multiprocessing.connection import wait
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import layerkit

BATCH, SIZE = 24, 12


def network(axis_name: str | None) -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        layerkit.Conv3D(1, 8, 3, use_bias=False, rngs=rngs),
        layerkit.BatchNorm(8, axis_name=axis_name, rngs=rngs),
        nnx.relu,
        lambda x: x.mean(axis=(1, 2, 3)),
        nnx.Linear(8, 3, rngs=rngs),
    )


def draw_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(step)
    labels = rng.integers(3, size=BATCH)
    stripes = np.sin(np.indices((SIZE,) * 3)[labels] + rng.uniform(0, 7, (BATCH, 1, 1, 1)))
    return np.float32(stripes + rng.normal(size=stripes.shape))[..., None], labels


def train(steps: int, mesh: jax.sharding.Mesh | None) -> list[float]:
    """Returns the losses. Without a mesh, it runs on one device."""
    model = network("data" if mesh else None)
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)))

    def train_step(state: nnx.State, x: jax.Array, labels: jax.Array):
        def loss_of(model: nnx.Module) -> jax.Array:
            loss = optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()
            # Differentiating this mean also sums the gradients over the devices.
            return jax.lax.pmean(loss, "data") if mesh else loss

        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    def own_part(array: np.ndarray) -> jax.Array:
        """A real loader would read only this process's samples."""
        part = np.split(array, jax.process_count())[jax.process_index()]
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), part)

    if mesh:
        # Inside shard_map, each device runs layerkit's kernels on its own part.
        specs = jax.P(), jax.P("data"), jax.P("data")
        train_step = jax.shard_map(train_step, mesh=mesh, in_specs=specs, out_specs=jax.P())
        state = jax.device_put(jax.device_get(state), jax.NamedSharding(mesh, jax.P()))
    train_step, losses = jax.jit(train_step), []
    for step in trange(
        steps, desc="Together" if mesh else "Alone", disable=jax.process_index() > 0
    ):
        batch = draw_batch(step)
        state, loss = train_step(state, *(map(own_part, batch) if mesh else batch))
        losses.append(loss.item())
    return losses


def work(address: str, index: int, options: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, options.processes, index, coordinator_bind_address=address)
    together = train(options.steps, jax.sharding.Mesh(jax.devices(), "data"))
    if index == 0:
        alone = train(options.steps, None)
        print(f"The loss fell from {together[0]:.3f} to {together[-1]:.3f}.")
        print(
            f"Largest difference from one device: {np.abs(np.subtract(together, alone)).max():.1e}"
        )
        figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
        axes.plot(together, label=f"{options.processes} processes")
        axes.plot(alone, ".", label="one device")
        axes.set(xlabel="step", ylabel="loss")
        axes.legend()
        figure.savefig(options.output, dpi=80)
        print(f"Wrote {options.output}.")
    jax.distributed.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2, choices=[1, 2, 3, 4, 6, 8])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("data_parallel.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}. Pass 1 or more")

    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    # JAX's threads do not survive a fork. Daemons end with this process, should one of them fail.
    spawn = multiprocessing.get_context("spawn")
    running = {}
    for index in range(options.processes):
        process = spawn.Process(target=work, args=(address, index, options), daemon=True)
        process.start()
        running[process.sentinel] = process
    while running:
        process = running.pop(wait(list(running))[0])
        process.join()
        if process.exitcode:
            sys.exit(f"{process.name} failed.")


if __name__ == "__main__":
    main()
