"""Keras's own `fit` and `predict` on a 3D U-Net, with `accelerate` and without it."""

import functools
import os

import numpy as np

from benchmarks.timing import Contender, Row, measure
from layerkit import accelerate

SAMPLES, BATCH, SIZE, WIDTHS, CLASSES = 4, 2, 32, (16, 32, 64), 3


def unet():
    """Each level has two convolutions, each with a batch norm and a ReLU."""
    # Keras reads this when it is imported, which the other benchmarks need not wait for.
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    def level(x, width):
        for _ in range(2):
            x = layers.Conv3D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((SIZE, SIZE, SIZE, 1))
    skips = []
    for width in WIDTHS[:-1]:
        skips.append(level(x, width))
        x = layers.MaxPooling3D()(skips[-1])
    x = level(x, WIDTHS[-1])
    for width in WIDTHS[-2::-1]:
        x = layers.Conv3DTranspose(width, 2, strides=2)(x)
        x = level(layers.Concatenate()([x, skips.pop()]), width)
    model = keras.Model(inputs, layers.Conv3D(CLASSES, 1)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss)
    return model


def fit(model, x, y):
    """One epoch. Its loss and all weights afterwards are what must agree."""

    def results(history):
        weights = np.concatenate([each.ravel() for each in model.get_weights()])
        return np.array(history.history["loss"]), weights

    return Contender(lambda: model.fit(x, y, BATCH, shuffle=False, verbose=0), results)


def predict(model, x, _):
    return Contender(lambda: model.predict(x, BATCH, verbose=0))


def against_keras(contender):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SAMPLES, SIZE, SIZE, SIZE, 1), np.float32)
    y = rng.integers(CLASSES, size=x.shape[:-1], dtype=np.int32)
    return contender(accelerate(unet()), x, y), {"Keras": contender(unet(), x, y)}


ROWS = [
    Row(f"Keras {each.__name__}", functools.partial(against_keras, each), tolerance=1e-4)
    for each in (fit, predict)
]


def main():
    print("| Row | Accelerated, ms | Keras alone, ms | Ratio |\n|---|---:|---:|---:|")
    for row in ROWS:
        timing = measure(row)
        times = f"{1e3 * timing.ours:.0f} | {1e3 * timing.peers['Keras']:.0f}"
        print(f"| {row.name} | {times} | {timing.ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
