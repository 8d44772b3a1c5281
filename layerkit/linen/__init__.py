"""layerkit's modules for Flax Linen, with the parameter names of the NNX ones."""

from layerkit.linen.conv3d import AvgPool3D, Conv3D, ConvTranspose3D, MaxPool3D
from layerkit.linen.norm import BatchNorm, GroupNorm, InstanceNorm
from layerkit.linen.recurrent import GRU, LSTM, NTM, RNN
from layerkit.linen.relevance import LRP

__all__ = [
    "GRU",
    "LRP",
    "LSTM",
    "NTM",
    "RNN",
    "AvgPool3D",
    "BatchNorm",
    "Conv3D",
    "ConvTranspose3D",
    "GroupNorm",
    "InstanceNorm",
    "MaxPool3D",
]
