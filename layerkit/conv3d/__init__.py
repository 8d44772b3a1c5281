"""Convolution, pooling and resizing over volumes of shape `(*batch, D, H, W, C)`."""

from layerkit._patches import sliding_window
from layerkit.conv3d.convolution.functions import conv3d, conv3d_kernel_grad, conv_transpose3d
from layerkit.conv3d.pooling.functions import avg_pool3d, max_pool3d, max_unpool3d
from layerkit.conv3d.resizing.functions import adaptive_avg_pool3d, resize3d

__all__ = [
    "adaptive_avg_pool3d",
    "avg_pool3d",
    "conv3d",
    "conv3d_kernel_grad",
    "conv_transpose3d",
    "max_pool3d",
    "max_unpool3d",
    "resize3d",
    "sliding_window",
]
