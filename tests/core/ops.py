"""Every volume op as a function of float arrays, with small arguments."""

import functools

import numpy as np

from layerkit.conv3d import (
    avg_pool3d,
    conv3d,
    conv3d_kernel_grad,
    conv_transpose3d,
    max_pool3d,
    max_unpool3d,
)
from layerkit.norm import batch_norm_inference, batch_norm_train, group_norm

X, Y, KERNEL = (2, 3, 4, 3, 2), (2, 3, 2, 3, 4), (2, 3, 2, 1, 4)
CONV = {"strides": (1, 2, 1), "feature_group_count": 2}
INDICES = np.random.default_rng(0).integers(0, 27, X[1:])


def _max_pool(x, **options):
    return max_pool3d(x, 2, strides=1, padding=1, window_dilation=(1, 2, 1), **options)


def _train(x, scale, bias, **options):
    y, mean, var = batch_norm_train(x, scale, bias, **options)
    return y + (mean * var).reshape(1, 1, 1, 1, -1).astype(y.dtype)


def _inference(x, mean, deviation, scale, bias, **_):
    return batch_norm_inference(x, mean, 1 + deviation**2, scale, bias)


OPS = {
    "conv3d": (functools.partial(conv3d, **CONV), [X, KERNEL, (4,)]),
    "conv_transpose3d": (functools.partial(conv_transpose3d, **CONV), [Y, KERNEL, (2,)]),
    "conv3d_kernel_grad": (functools.partial(conv3d_kernel_grad, kernel_size=2, **CONV), [X, Y]),
    "max_pool3d": (_max_pool, [X]),
    "max_unpool3d": (lambda y, **_: max_unpool3d(y, np.broadcast_to(INDICES, y.shape), 3), [X]),
    "avg_pool3d": (lambda x, **_: avg_pool3d(x, 3, strides=2, padding=1, ceil_mode=True), [X]),
    "batch_norm_train": (_train, [X, (2,), (2,)]),
    "batch_norm_inference": (_inference, [X, (2,), (2,), (2,), (2,)]),
    "group_norm": (functools.partial(group_norm, num_groups=2), [Y, (4,), (4,)]),
}
