"""Tells nine speakers apart by how they say /ae/, with a bidirectional LSTM.

The data is JapaneseVowels (Kudo, Toyama and Shimbo 1999), which ships inside sktime:
270 utterances to train on and 370 to test, each 7 to 29 frames of 12 LPC cepstral coefficients.

    python examples/speakers.py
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
from sktime.datasets import load_japanese_vowels
from tqdm import trange

import layerkit

SPEAKERS = 9
COEFFICIENTS = 12


class Utterances(NamedTuple):
    frames: np.ndarray  # (N, T, 12), zero past each length
    lengths: np.ndarray  # (N,)
    speakers: np.ndarray  # (N,), from 0 to 8


def load_utterances() -> tuple[Utterances, Utterances]:
    """The training and test sets, standardised by the training set's frames."""
    splits = [load_japanese_vowels(split, return_type="df-list") for split in ("train", "test")]
    training_frames = np.concatenate(splits[0][0])
    mean, deviation = training_frames.mean(axis=0), training_frames.std(axis=0)
    longest = max(len(table) for tables, _ in splits for table in tables)

    def padded(tables, labels) -> Utterances:
        frames = np.zeros((len(tables), longest, COEFFICIENTS), np.float32)
        for row, table in zip(frames, tables, strict=True):
            row[: len(table)] = (table.to_numpy() - mean) / deviation
        lengths = np.array([len(table) for table in tables])
        return Utterances(frames, lengths, labels.astype(int) - 1)

    return padded(*splits[0]), padded(*splits[1])


class SpeakerModel(nnx.Module):
    def __init__(self, hidden: int = 64, *, rngs: nnx.Rngs):
        self.lstm = layerkit.LSTM(
            COEFFICIENTS, hidden, bidirectional=True, recurrent_dropout_rate=0.2, rngs=rngs
        )
        self.classify = nnx.Linear(2 * hidden, SPEAKERS, rngs=rngs)

    def __call__(self, frames: jax.Array, lengths: jax.Array) -> jax.Array:
        outputs, _ = self.lstm(frames, lengths=lengths)
        # Outputs past the end are zero, so this is the mean over the real frames.
        return self.classify(outputs.sum(axis=1) / lengths[:, None])


def train(data: Utterances, *, steps: int = 1500, seed: int = 0) -> SpeakerModel:
    """Returns a trained model, in eval mode."""
    model = SpeakerModel(rngs=nnx.Rngs(seed))
    schedule = optax.cosine_decay_schedule(5e-3, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer, frames, lengths, speakers):
        def loss_of(model):
            targets = optax.smooth_labels(jax.nn.one_hot(speakers, SPEAKERS), 0.1)
            return optax.softmax_cross_entropy(model(frames, lengths), targets).mean()

        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return loss

    random = np.random.default_rng(seed)
    progress = trange(steps, desc="training")
    for _ in progress:
        batch = random.choice(len(data.frames), 32, replace=False)
        frames = data.frames[batch]
        # With 30 utterances for each speaker, the model would learn them by heart without noise.
        noisy = frames + 0.4 * random.standard_normal(frames.shape, np.float32)
        noisy += 0.3 * random.standard_normal((len(batch), 1, COEFFICIENTS), np.float32)
        loss = update(model, optimizer, noisy, data.lengths[batch], data.speakers[batch])
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    model.eval()
    return model


def predict(model: SpeakerModel, data: Utterances) -> np.ndarray:
    return np.asarray(jnp.argmax(model(data.frames, data.lengths), axis=-1))


def draw(data: Utterances, predicted: np.ndarray, path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
    left.hist(data.lengths, bins=np.arange(data.lengths.min(), data.lengths.max() + 2) - 0.5)
    left.set(title="Test utterances differ in length", xlabel="frames", ylabel="utterances")

    counts = np.zeros((SPEAKERS, SPEAKERS), int)
    np.add.at(counts, (data.speakers, predicted), 1)
    shares = counts / counts.sum(axis=1, keepdims=True)
    right.imshow(shares, cmap="Blues", extent=(0.5, SPEAKERS + 0.5, SPEAKERS + 0.5, 0.5))
    for true, guess in np.argwhere(counts):
        colour = "white" if shares[true, guess] > 0.5 else "black"
        right.text(guess + 1, true + 1, counts[true, guess], color=colour, ha="center", va="center")
    ticks = range(1, SPEAKERS + 1)
    right.set(xticks=ticks, yticks=ticks, xlabel="predicted speaker", ylabel="true speaker")
    right.set_title(f"Accuracy {np.mean(predicted == data.speakers):.1%}")
    figure.savefig(path, dpi=90)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("speakers.png"))
    options = parser.parse_args()

    training, test = load_utterances()
    predicted = predict(train(training, steps=options.steps, seed=options.seed), test)
    draw(test, predicted, options.output)
    print(f"Test accuracy {np.mean(predicted == test.speakers):.1%}. Wrote {options.output}.")


if __name__ == "__main__":
    main()
