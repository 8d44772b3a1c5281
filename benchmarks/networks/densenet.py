"""MONAI's 3D `DenseNet`, with blocks of 6 and 8 layers. Its width is the growth rate."""

import jax.numpy as jnp
from flax import nnx
from monai.networks import nets

from benchmarks.networks.kits import Named, global_mean

BLOCKS, BOTTLENECK, CLASSES = (6, 8), 4, 2


def in_torch(channels, growth):
    return nets.DenseNet(3, channels, CLASSES, 2 * growth, growth, BLOCKS, BOTTLENECK)


class DenseLayer(nnx.Module):
    def __init__(self, kit, features, growth):
        inner = BOTTLENECK * growth
        self.layers = Named(
            norm1=kit.batch_norm(features),
            relu1=nnx.relu,
            conv1=kit.conv(features, inner, 1, bias=False),
            norm2=kit.batch_norm(inner),
            relu2=nnx.relu,
            conv2=kit.conv(inner, growth, 3, bias=False),
        )

    def __call__(self, x):
        return jnp.concatenate([x, self.layers(x)], -1)


def in_jax(kit, channels, growth):
    def block(features, depth):
        layers = (DenseLayer(kit, features + n * growth, growth) for n in range(depth))
        return Named(**{f"denselayer{n}": layer for n, layer in enumerate(layers, 1)})

    stem = 2 * growth
    middle = stem + BLOCKS[0] * growth
    last = middle // 2 + BLOCKS[1] * growth
    features = Named(
        conv0=kit.conv(channels, stem, 7, 2, bias=False),
        norm0=kit.batch_norm(stem),
        relu0=nnx.relu,
        pool0=kit.max_pool(3, 2, padding=1),
        denseblock1=block(stem, BLOCKS[0]),
        transition1=Named(
            norm=kit.batch_norm(middle),
            relu=nnx.relu,
            conv=kit.conv(middle, middle // 2, 1, bias=False),
            pool=kit.avg_pool(2),
        ),
        denseblock2=block(middle // 2, BLOCKS[1]),
        norm5=kit.batch_norm(last),
    )
    head = Named(relu=nnx.relu, pool=global_mean, out=nnx.Linear(last, CLASSES, rngs=kit.rngs))
    return Named(features=features, class_layers=head)
