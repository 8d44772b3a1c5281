"""Neural layers for volumes and sequences in JAX, and the means to explain them."""

from layerkit.acceleration import accelerate, freeze
from layerkit.conv3d.modules import AvgPool3D, Conv3D, ConvTranspose3D, MaxPool3D
from layerkit.norm.modules import BatchNorm, GroupNorm, InstanceNorm
from layerkit.recurrent.modules import GRU, LSTM, NTM, RNN
from layerkit.relevance.modules import LRP

__version__ = "0.1.0"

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
    "accelerate",
    "freeze",
]
