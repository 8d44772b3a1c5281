"""Three of MONAI's MedNeXt blocks, between MedNeXt's pointwise stem and head."""

from flax import nnx
from monai.networks.blocks import MedNeXtBlock
from torch import nn

BLOCKS, EXPANSION, CLASSES = 3, 4, 3


def in_torch(channels, width):
    blocks = (MedNeXtBlock(width, width, EXPANSION, kernel_size=3) for _ in range(BLOCKS))
    return nn.Sequential(nn.Conv3d(channels, width, 1), *blocks, nn.Conv3d(width, CLASSES, 1))


class Block(nnx.Module):
    def __init__(self, kit, width):
        self.conv1 = kit.conv(width, width, 3, groups=width)
        self.norm = kit.group_norm(width, width)
        self.conv2 = kit.conv(width, EXPANSION * width, 1)
        self.conv3 = kit.conv(EXPANSION * width, width, 1)

    def __call__(self, x):
        return x + self.conv3(nnx.gelu(self.conv2(self.norm(self.conv1(x))), approximate=False))


def in_jax(kit, channels, width):
    blocks = (Block(kit, width) for _ in range(BLOCKS))
    return nnx.Sequential(kit.conv(channels, width, 1), *blocks, kit.conv(width, CLASSES, 1))
