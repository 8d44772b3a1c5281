"""Noisy scans with a planted ball, and a grid of small networks that learn to find it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerkit

SIZE, RADIUS, WIDTH = 12, 2.5, 8
STEPS, BATCH = 150, 8
ADAM = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))
# What the ball adds to noise of deviation 1. The stripes are one voxel wide.
EVIDENCE = {"faint": 1.5, "strong": 4.0, "dark": -2.0, "striped": 2.0 * (-1) ** np.arange(SIZE)}
NORMS = ("no norm", "batch norm", "1 group", "2 groups", "4 groups", "8 groups")
HEADS = ("mean", "pools", "convolutional")


def draw_scans(
    rng: np.random.Generator, has_blob: np.ndarray, evidence: str = "faint"
) -> tuple[np.ndarray, np.ndarray]:
    """Noise, with a ball that fills 4% of the scan, and the ball's mask."""
    centres = rng.uniform(RADIUS, SIZE - 1 - RADIUS, (len(has_blob), 1, 1, 1, 3))
    distances = np.linalg.norm(np.moveaxis(np.indices((SIZE,) * 3), 0, -1) - centres, axis=-1)
    blobs = (distances <= RADIUS) & np.reshape(has_blob, (-1, 1, 1, 1))
    return np.float32(rng.normal(size=blobs.shape) + EVIDENCE[evidence] * blobs)[..., None], blobs


def mean_over_scan(x: jax.Array) -> jax.Array:
    return x.mean((1, 2, 3))


class Architecture(NamedTuple):
    """Three convolutions, each with a norm and a ReLU, and a mean over the scan.

    With `"pools"`, a max pool follows each of the first two. With `"convolutional"`, the logits
    come from a fourth convolution before the mean, and not from a dense layer after it.
    """

    norm: str
    head: str

    def __call__(self, rngs: nnx.Rngs) -> nnx.Module:
        layers: list[Callable] = []
        for index, inputs in enumerate((1, WIDTH, WIDTH)):
            conv = layerkit.Conv3D(inputs, WIDTH, 3, rngs=rngs)
            layers += [conv, *_norm(self.norm, WIDTH, rngs), nnx.relu]
            if self.head == "pools" and index < 2:
                layers.append(layerkit.MaxPool3D(2))
        if self.head == "convolutional":
            return nnx.Sequential(*layers, layerkit.Conv3D(WIDTH, 2, 3, rngs=rngs), mean_over_scan)
        return nnx.Sequential(*layers, mean_over_scan, nnx.Linear(WIDTH, 2, rngs=rngs))


class Concatenated(nnx.Sequential):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x, super().__call__(x)], -1)


class UNet(NamedTuple):
    """Two levels, with leaky ReLUs."""

    norm: str

    def __call__(self, rngs: nnx.Rngs) -> nnx.Module:
        def block(inputs: int, outputs: int, stride: int = 1) -> nnx.Module:
            conv = layerkit.Conv3D(inputs, outputs, 3, stride, rngs=rngs)
            return nnx.Sequential(conv, *_norm(self.norm, outputs, rngs), nnx.leaky_relu)

        up = layerkit.ConvTranspose3D(2 * WIDTH, WIDTH, 2, strides=2, rngs=rngs)
        return nnx.Sequential(
            block(1, WIDTH),
            Concatenated(block(WIDTH, 2 * WIDTH, stride=2), up),
            block(2 * WIDTH, WIDTH),
            layerkit.Conv3D(WIDTH, 2, 1, rngs=rngs),
        )


def _norm(kind: str, width: int, rngs: nnx.Rngs) -> list[nnx.Module]:
    if kind == "no norm":
        return []
    if kind == "batch norm":
        return [layerkit.BatchNorm(width, momentum=0.9, rngs=rngs)]
    if kind == "instance norm":
        return [layerkit.InstanceNorm(width, rngs=rngs)]
    return [layerkit.GroupNorm(width, int(kind.split()[0]), rngs=rngs)]


def architectures() -> Iterator[Architecture]:
    return itertools.starmap(Architecture, itertools.product(NORMS, HEADS))


@functools.partial(jax.jit, static_argnums=0)
def _update(graph, weights, statistics, moments, x, labels):
    """Networks with equal graphs share one compilation."""

    def loss_of(weights):
        model = nnx.merge(graph, weights, statistics, copy=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    gradients, statistics = jax.grad(loss_of, has_aux=True)(weights)
    updates, moments = ADAM.update(gradients, moments)
    return optax.apply_updates(weights, updates), statistics, moments


def train(
    build: Callable[[nnx.Rngs], nnx.Module],
    seed: int = 0,
    evidence: str = "faint",
    *,
    segments: bool = False,
) -> nnx.Module:
    """It learns whether a scan has a ball, or if it `segments`, which voxels are in the ball."""
    model, rng = build(nnx.Rngs(seed)), np.random.default_rng(seed)
    graph, weights, statistics = nnx.split(model, nnx.Param, ...)
    state = weights, statistics, ADAM.init(weights)
    has_blob = (np.arange(BATCH) % 2 == 1) | segments
    for _ in range(STEPS):
        x, blobs = draw_scans(rng, has_blob, evidence)
        state = _update(graph, *state, x, np.int32(blobs if segments else has_blob))
    nnx.update(model, *state[:2])
    model.eval()
    return model
