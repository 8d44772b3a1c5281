"""Small networks for the scans of `benchmarks.blobs`, one for each place and kind of norm."""

from flax import nnx

import layerkit
from benchmarks.blobs import WIDTH, Concatenated


def conv(inputs, outputs, rngs, stride=1):
    return layerkit.Conv3D(inputs, outputs, 3, stride, rngs=rngs)


def batch_norm(width, rngs):
    return layerkit.BatchNorm(width, momentum=0.9, rngs=rngs)


def classifier(*layers, width, rngs):
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2, 3)), nnx.Linear(width, 2, rngs=rngs))


def preactivated(inputs, outputs, rngs):
    return nnx.Sequential(batch_norm(inputs, rngs), nnx.relu, conv(inputs, outputs, rngs))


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
