"""nnU-Net's `PlainConvUNet`: four stages of two convolutions, without deep supervision."""

import itertools

import jax.numpy as jnp
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from flax import nnx
from torch import nn

from benchmarks.networks.kits import Named

STRIDES, CLASSES = (1, 2, 2, 2), 3


def in_torch(channels, width):
    return PlainConvUNet(
        channels,
        n_stages=len(STRIDES),
        features_per_stage=[width << stage for stage in range(len(STRIDES))],
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=STRIDES,
        n_conv_per_stage=2,
        num_classes=CLASSES,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def _stage(kit, inputs, outputs, stride=1):
    def unit(inputs, stride):
        conv = kit.conv(inputs, outputs, 3, stride)
        return Named(conv=conv, norm=kit.instance_norm(outputs), nonlin=nnx.leaky_relu)

    return Named(convs=nnx.Sequential(unit(inputs, stride), unit(outputs, 1)))


class Encoder(nnx.Module):
    def __init__(self, kit, widths):
        steps = zip(itertools.pairwise(widths), STRIDES, strict=True)
        self.stages = nnx.List(nnx.Sequential(_stage(kit, *pair, stride)) for pair, stride in steps)

    def __call__(self, x):
        return [x := stage(x) for stage in self.stages]


class Decoder(nnx.Module):
    def __init__(self, kit, widths):
        self.transpconvs = nnx.List(kit.up_conv(2 * width, width) for width in widths)
        self.stages = nnx.List(_stage(kit, 2 * width, width) for width in widths)
        # nnU-Net keeps a head for each stage, even where it uses only the last.
        self.seg_layers = nnx.List(kit.conv(width, CLASSES, 1) for width in widths)

    def __call__(self, skips):
        x, *skips = reversed(skips)
        for up, stage, skip in zip(self.transpconvs, self.stages, skips, strict=True):
            x = stage(jnp.concatenate([up(x), skip], -1))
        return self.seg_layers[-1](x)


def in_jax(kit, channels, width):
    widths = [width << stage for stage in range(len(STRIDES))]
    return Named(encoder=Encoder(kit, [channels, *widths]), decoder=Decoder(kit, widths[-2::-1]))
