"""Each bad argument gets an error with its name, its value and the remedy."""

import jax
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit.conv3d import (
    avg_pool3d,
    conv3d,
    conv3d_kernel_grad,
    conv_transpose3d,
    max_pool3d,
    max_unpool3d,
)

X, KERNEL = np.ones((2, 4, 5, 6, 2), np.float32), np.ones((3, 3, 3, 2, 2), np.float32)
CHANNELS_FIRST = np.moveaxis(X, -1, 1)


def up(**options):
    return layerkit.ConvTranspose3D(2, 2, 3, 2, **options, rngs=nnx.Rngs(0))


VALUE_ERRORS = {
    r"2 input channels but x has 6.*channels-last": lambda: conv3d(CHANNELS_FIRST, KERNEL),
    r"maps 2 channels.*x has 6.*channels-last": lambda: conv_transpose3d(CHANNELS_FIRST, KERNEL),
    r"got shape \(4, 5, 6\).*x\[..., None\]": lambda: conv3d(X[0, ..., 0], KERNEL),
    r"kernel must be.*\(3, 3, 2, 2\)": lambda: conv3d(X, KERNEL[0]),
    r"bias has shape \(3,\).*\(2,\)": lambda: conv3d(X, KERNEL, np.ones(3)),
    r"strides must be at least 1, got 0": lambda: conv3d(X, KERNEL, strides=0),
    r"strides has 2 entries.*or three": lambda: conv3d(X, KERNEL, strides=(1, 2)),
    r"padding 'CAUSAL'.*'REFLECT'": lambda: conv3d(X, KERNEL, padding="CAUSAL"),
    r"padding \(1, 1\).*three ints": lambda: conv3d(X, KERNEL, padding=(1, 1)),
    r"padding must be at least 0, got -1": lambda: conv3d(X, KERNEL, padding=-1),
    r"padding 'CIRCULAR'.*'FULL'": lambda: conv_transpose3d(X, KERNEL, padding="CIRCULAR"),
    r"multiple of feature_group_count, 3": lambda: conv3d(X, KERNEL, feature_group_count=3),
    r"precision 'best'.*'highest'": lambda: conv3d(X, KERNEL, precision="best"),
    r"implementation 'cudnn'.*'native'": lambda: conv3d(X, KERNEL, implementation="cudnn"),
    r"spans 5, but the padded input only 4": lambda: conv3d(
        X, KERNEL, padding=0, kernel_dilation=2
    ),
    r"size \(0, 5, 6\).*Only batch axes": lambda: conv3d(X[:, :0], KERNEL),
    r"\(9, 9, 9\).*D in \[7, 8\], H in \[9, 10\]": lambda: conv_transpose3d(
        X, KERNEL, strides=2, output_size=9
    ),
    r"leaves no output.*less padding": lambda: conv_transpose3d(X, KERNEL, padding=3),
    r"dy has shape.*to \(2, 2, 3, 4, 2\)": lambda: conv3d_kernel_grad(X, X, 3, padding="VALID"),
    r"window \(5, 5, 5\).*size \(4, 5, 6\)": lambda: max_pool3d(X, 5),
    r"padding \(2, 2\).*spans 2.*at most 1": lambda: avg_pool3d(X, 2, padding=2),
    r"steps over the whole input": lambda: max_pool3d(X, 2, window_dilation=5, padding=1),
    r"cannot hold int32.*None": lambda: max_pool3d(np.int32(X), 2, implementation="native"),
    r"indices has shape \(4, 5, 6, 2\)": lambda: max_unpool3d(X, np.int32(X[0]), 8),
    r"output_size has 8589934592 voxels": lambda: max_unpool3d(X, np.int32(X), 2048),
    r"padding 'CIRCULAR'": lambda: up(padding="CIRCULAR"),
    r"output_padding is \(2, 2, 2\).*less than": lambda: up(padding=1, output_padding=2),
    r"output_padding.*'SAME' already fixes": lambda: up(output_padding=1),
    r"mask has shape \(3,\).*\(3, 3, 3, 2, 2\)": lambda: up(mask=np.ones(3)),
}
TYPE_ERRORS = {
    r"strides must be static": lambda: jax.jit(lambda s: conv3d(X, KERNEL, strides=s))(2),
    r"strides must be static.*static_argnames": lambda: jax.jit(
        lambda s: max_pool3d(X, 2, strides=(1, s, 1))
    )(2),
    r"window must be an integer, got 2.0": lambda: max_pool3d(X, 2.0),
    r"flip must be True or False, got 'yes'": lambda: conv3d(X, KERNEL, flip="yes"),
    r"x must be real, got dtype complex64": lambda: conv3d(X * 1j, KERNEL),
    r"kernel must be an array.*got NoneType": lambda: conv3d(X, None),
    r"indices must be integers.*return_indices": lambda: max_unpool3d(X, X, 8),
}


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_value_errors(message):
    with pytest.raises(ValueError, match=message):
        VALUE_ERRORS[message]()


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_type_errors(message):
    with pytest.raises(TypeError, match=message):
        TYPE_ERRORS[message]()
