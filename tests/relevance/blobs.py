"""Noisy scans with a planted blob, and small networks that learn to find it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerkit

SIZE, RADIUS, CONTRAST, WIDTH = 12, 2.5, 1.5, 8
STEPS, BATCH = 150, 8


def draw_scans(rng, has_blob):
    """Noise of deviation 1, with a brighter ball that fills 4% of the scan, and the ball's mask."""
    centres = rng.uniform(RADIUS, SIZE - 1 - RADIUS, (len(has_blob), 1, 1, 1, 3))
    distances = np.linalg.norm(np.moveaxis(np.indices((SIZE,) * 3), 0, -1) - centres, axis=-1)
    blobs = (distances <= RADIUS) & np.reshape(has_blob, (-1, 1, 1, 1))
    return np.float32(rng.normal(size=blobs.shape) + CONTRAST * blobs)[..., None], blobs


def conv(inputs, outputs, rngs, stride=1):
    return layerkit.Conv3D(inputs, outputs, 3, stride, rngs=rngs)


def batch_norm(width, rngs):
    return layerkit.BatchNorm(width, momentum=0.9, rngs=rngs)


def classifier(*layers, width, rngs):
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2, 3)), nnx.Linear(width, 2, rngs=rngs))


def preactivated(inputs, outputs, rngs):
    return nnx.Sequential(batch_norm(inputs, rngs), nnx.relu, conv(inputs, outputs, rngs))


class Concatenated(nnx.Sequential):
    def __call__(self, x):
        return jnp.concatenate([x, super().__call__(x)], -1)


class Residual(nnx.Sequential):
    def __call__(self, x):
        return x + super().__call__(x)


def densenet(rngs):
    layers = [Concatenated(preactivated(n * WIDTH, WIDTH, rngs)) for n in (1, 2)]
    end = batch_norm(3 * WIDTH, rngs), nnx.relu
    return classifier(conv(1, WIDTH, rngs), *layers, *end, width=3 * WIDTH, rngs=rngs)


def preactivation_resnet(rngs):
    block = Residual(preactivated(WIDTH, WIDTH, rngs), preactivated(WIDTH, WIDTH, rngs))
    end = batch_norm(WIDTH, rngs), nnx.relu
    return classifier(conv(1, WIDTH, rngs), block, *end, width=WIDTH, rngs=rngs)


def plain_network(after_conv, rngs):
    layers = [each for n in (1, WIDTH, WIDTH) for each in (conv(n, WIDTH, rngs), *after_conv())]
    return classifier(*layers, width=WIDTH, rngs=rngs)


def batch_norm_after_relu(rngs):
    return plain_network(lambda: (nnx.relu, batch_norm(WIDTH, rngs)), rngs)


def instance_norm(rngs):
    return plain_network(lambda: (layerkit.InstanceNorm(WIDTH, rngs=rngs), nnx.relu), rngs)


def group_norm(rngs):
    return plain_network(lambda: (layerkit.GroupNorm(WIDTH, 2, rngs=rngs), nnx.relu), rngs)


def instance_norm_with_pools(rngs):
    """Its logits come from a pointwise convolution before the mean, as SqueezeNet's do."""

    def block(inputs):
        norm = nnx.InstanceNorm(WIDTH, rngs=rngs)
        return conv(inputs, WIDTH, rngs), norm, nnx.gelu, layerkit.MaxPool3D(2)

    layers = *block(1), *block(WIDTH), layerkit.Conv3D(WIDTH, 2, 1, rngs=rngs)
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2, 3)))


CLASSIFIERS = [
    *(densenet, preactivation_resnet, batch_norm_after_relu),
    *(instance_norm, instance_norm_with_pools, group_norm),
]


def unet(rngs):
    def block(inputs, outputs, stride=1):
        norm = layerkit.InstanceNorm(outputs, rngs=rngs)
        return nnx.Sequential(conv(inputs, outputs, rngs, stride), norm, nnx.leaky_relu)

    up = layerkit.ConvTranspose3D(2 * WIDTH, WIDTH, 2, strides=2, rngs=rngs)
    return nnx.Sequential(
        block(1, WIDTH),
        Concatenated(block(WIDTH, 2 * WIDTH, stride=2), up),
        block(2 * WIDTH, WIDTH),
        layerkit.Conv3D(WIDTH, 2, 1, rngs=rngs),
    )


def train(build, seed=0):
    """A classifier learns whether a scan has a blob, and the U-Net which voxels are in it."""
    model, rng = build(nnx.Rngs(seed)), np.random.default_rng(seed)
    graph, weights, statistics = nnx.split(model, nnx.Param, ...)
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))

    def loss_of(weights, statistics, x, labels):
        model = nnx.merge(graph, weights, statistics, copy=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    @jax.jit
    def step(weights, statistics, moments, x, labels):
        gradients, statistics = jax.grad(loss_of, has_aux=True)(weights, statistics, x, labels)
        updates, moments = adam.update(gradients, moments)
        return optax.apply_updates(weights, updates), statistics, moments

    state = weights, statistics, adam.init(weights)
    has_blob = np.arange(BATCH) % 2 == 1
    for _ in range(STEPS):
        x, blobs = draw_scans(rng, has_blob)
        state = step(*state, x, np.int32(blobs if build is unet else has_blob))
    nnx.update(model, *state[:2])
    model.eval()
    return model
