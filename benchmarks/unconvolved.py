"""Networks that are only dense or only recurrent, trained here on small real data sets."""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import layerkit
from benchmarks.pretrained import Task
from examples import speakers

TRAINING_DIGITS, UPDATES, BATCH = 1400, 600, 64


def speakers_lstm(seed: int = 0) -> Task:
    training, test = speakers.load_utterances()
    spoken = np.arange(test.frames.shape[1]) < test.lengths[:, None]
    options = {"removable": spoken, "patch_size": (1, 1)}
    return Task(speakers.train(training, seed=seed), (test.frames, test.lengths), options)


def digits_mlp(seed: int = 0) -> Task:
    rngs = nnx.Rngs(seed)
    hidden = (each for _ in range(3) for each in (nnx.Linear(64, 64, rngs=rngs), nnx.relu))
    layers = lambda x: x.reshape(-1, 64), *hidden, nnx.Linear(64, 10, rngs=rngs)
    return _on_digits(nnx.Sequential(*layers), seed)


def digits_gru(seed: int = 0) -> Task:
    """It reads a digit row by row."""
    rngs = nnx.Rngs(seed)
    layers = layerkit.GRU(8, 64, rngs=rngs), lambda _, state: state, nnx.Linear(64, 10, rngs=rngs)
    return _on_digits(nnx.Sequential(*layers), seed)


def _on_digits(model: nnx.Module, seed: int) -> Task:
    """scikit-learn's 8×8 handwritten digits (Alpaydin and Kaynak 1998), with the mean taken off."""
    digits, rng = load_digits(), np.random.default_rng(seed)
    x = np.float32(digits.images - digits.images[:TRAINING_DIGITS].mean(0)) / 8
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    @nnx.jit
    def update(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
        def loss_of(model: nnx.Module) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        optimizer.update(model, nnx.grad(loss_of)(model))

    for batch in rng.integers(TRAINING_DIGITS, size=(UPDATES, BATCH)):
        update(model, optimizer, x[batch], digits.target[batch])
    model.eval()
    return Task(model, (x[TRAINING_DIGITS:],), {"patch_size": (1, 1)})


TASKS = {"speakers": speakers_lstm, "mlp": digits_mlp, "gru": digits_gru}
