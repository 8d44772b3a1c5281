"""Teaches a Neural Turing Machine to copy sequences, then tries it on ones twice as long.

The task is that of Graves et al. 2014: random 8-bit words, a delimiter, then silence in which
the machine must repeat the words. It trains on 1 to 10 words, and is tested on 20.

    python examples/copy_task.py
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import layerkit

BITS = 8
LONGEST_IN_TRAINING = 10
TEST_LENGTH = 20


class Batch(NamedTuple):
    inputs: np.ndarray  # (N, T, 9): the words, and a channel for the delimiter
    targets: np.ndarray  # (N, T, 8)
    scored: np.ndarray  # (N, T): the steps at which the answer is due


def make_batch(random: np.random.Generator, lengths: np.ndarray, longest: int) -> Batch:
    """Pads to the size for `longest` words, so that all batches share one compilation."""
    shape = len(lengths), 2 * longest + 1
    inputs, targets = np.zeros((*shape, BITS + 1), np.float32), np.zeros((*shape, BITS), np.float32)
    scored = np.zeros(shape, bool)
    for row, length in enumerate(lengths):
        answer = slice(length + 1, 2 * length + 1)
        inputs[row, :length, :BITS] = targets[row, answer] = random.integers(2, size=(length, BITS))
        inputs[row, length, BITS] = scored[row, answer] = 1
    return Batch(inputs, targets, scored)


class Copier(nnx.Module):
    def __init__(self, hidden: int = 100, *, rngs: nnx.Rngs):
        # A dense controller remembers nothing, so it has to learn to use the memory.
        self.machine = layerkit.NTM(
            BITS + 1, hidden, memory_shape=(32, 20), controller="dense", rngs=rngs
        )
        self.readout = nnx.Linear(hidden, BITS, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        outputs, _ = self.machine(inputs)
        return self.readout(outputs)


def train(*, steps: int, seed: int) -> Copier:
    model = Copier(rngs=nnx.Rngs(seed))
    schedule = optax.cosine_decay_schedule(3e-3, steps, alpha=0.1)
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer, batch):
        def loss_of(model):
            losses = optax.sigmoid_binary_cross_entropy(model(batch.inputs), batch.targets)
            return jnp.mean(losses, where=batch.scored[..., None])

        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return loss

    random = np.random.default_rng(seed)
    progress = trange(steps, desc="training")
    for _ in progress:
        lengths = random.integers(1, LONGEST_IN_TRAINING + 1, size=16)
        loss = update(model, optimizer, make_batch(random, lengths, LONGEST_IN_TRAINING))
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return model


def share_of_wrong_bits(model: Copier, batch: Batch) -> float:
    wrong = (np.asarray(model(batch.inputs)) > 0) != batch.targets
    return float(wrong[batch.scored].mean())


def draw(model: Copier, inputs: np.ndarray, path: Path) -> None:
    outputs, _, states = model.machine(inputs, return_states=True)
    panels = {
        ("Input", "channel"): inputs,
        ("Output", "bit"): jax.nn.sigmoid(model.readout(outputs)),
        ("Write weights", "memory row"): states.write_weights[:, 0],
        ("Read weights", "memory row"): states.read_weights[:, 0],
    }
    figure, axes = plt.subplots(
        2, 2, figsize=(8, 4.2), height_ratios=(1, 3), sharex=True, layout="constrained"
    )
    for axis, ((title, label), values) in zip(axes.flat, panels.items(), strict=True):
        image = axis.imshow(values.T, cmap="Greys", vmin=0, vmax=1, aspect="auto")
        axis.axvline(TEST_LENGTH + 0.5, color="tab:red")
        axis.set(title=title, ylabel=label)
    figure.supxlabel("step (the answer is due after the red line)", fontsize="medium")
    figure.colorbar(image, ax=axes, shrink=0.6)
    figure.savefig(path, dpi=90)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("copy_task.png"))
    options = parser.parse_args()

    model = train(steps=options.steps, seed=options.seed)
    random = np.random.default_rng([options.seed, 1])
    for length in (LONGEST_IN_TRAINING, TEST_LENGTH):
        batch = make_batch(random, np.full(200, length), length)
        print(f"Length {length}: {share_of_wrong_bits(model, batch):.2%} of bits wrong.")
    draw(model, batch.inputs[0], options.output)
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
