"""Thirty convolutions as real networks have them, drawn by a seed, at odd sizes and a batch of one.

They show whether the kernels are fast beyond the table that they were tuned on.
"""

import itertools
import math
import os

import numpy as np

from benchmarks.convolutions import convolution_row

SEED = int(os.environ.get("SWEEP_SEED", "0"))
LAYERS_PER_NETWORK = 6
SPATIAL, TEMPORAL, HALVE_FRAMES = (1, 3, 3), (3, 1, 1), (1, 2, 2)


def layer(size, inputs, outputs, window=3, strides=1, **options):
    return {
        "size": size,
        "inputs": inputs,
        "outputs": outputs,
        "window": window,
        "strides": strides,
    } | options


def shrunk(size, factors):
    return tuple(math.ceil(n / f) for n, f in zip(size, np.broadcast_to(factors, 3), strict=True))


def up(size, inputs, outputs):
    return layer(size, inputs, outputs, 2, 2, transposed=True, padding=0)


def unet_3d():
    """Çiçek et al. 2016."""
    size = (44, 48, 48)
    yield from (layer(size, 3, 32), layer(size, 32, 64), layer(size, 64, 3, 1))
    for width in (64, 128, 256):
        yield layer(size, 3 * width, width)
        size = shrunk(size, 2)
        yield from (layer(size, width, width), layer(size, width, 2 * width))
        yield up(size, 2 * width, 2 * width)


def nnunet():
    """Isensee et al. 2021."""
    size = (64, 64, 64)
    yield from (layer(size, 1, 32), layer(size, 32, 3, 1))
    for narrow, wide in itertools.pairwise((32, 64, 128, 256, 320)):
        yield from (layer(size, narrow, narrow), layer(size, 2 * narrow, narrow))
        yield layer(size, narrow, wide, 3, 2)
        size = shrunk(size, 2)
        yield up(size, wide, narrow)
    yield layer(size, 320, 320)


def r3d_18():
    """Tran et al. 2018."""
    size = (16, 56, 56)
    yield from (layer((16, 112, 112), 3, 64, (3, 7, 7), HALVE_FRAMES), layer(size, 64, 64))
    for width in (64, 128, 256):
        yield from (layer(size, width, 2 * width, window, 2) for window in (3, 1))
        size = shrunk(size, 2)
        yield layer(size, 2 * width, 2 * width)


def r2plus1d():
    """Tran et al. 2018."""
    size = (16, 56, 56)
    yield from (
        layer((16, 112, 112), 3, 45, (1, 7, 7), HALVE_FRAMES),
        layer(size, 45, 64, TEMPORAL),
    )
    for width, middle in ((64, 144), (128, 288), (256, 576), (512, 1152)):
        yield from (layer(size, width, middle, SPATIAL), layer(size, middle, width, TEMPORAL))
        if width < 512:
            yield layer(size, width, 230 * width // 64, SPATIAL, HALVE_FRAMES)
        size = shrunk(size, 2)


def x3d():
    """Feichtenhofer 2020."""
    size = (13, 80, 80)
    yield layer((13, 160, 160), 3, 24, SPATIAL, HALVE_FRAMES)
    yield layer(size, 24, 24, (5, 1, 1), depthwise=True)
    for width, middle in ((24, 54), (48, 108), (96, 216), (192, 432)):
        yield layer(size, middle, middle, 3, HALVE_FRAMES, depthwise=True)
        size = shrunk(size, HALVE_FRAMES)
        yield from (layer(size, width, middle, 1), layer(size, middle, width, 1))
        yield layer(size, middle, middle, depthwise=True)


def draw_rows():
    rng = np.random.default_rng(SEED)
    for network in (unet_3d, nnunet, r3d_18, r2plus1d, x3d):
        layers = list(network())
        for index in sorted(rng.choice(len(layers), LAYERS_PER_NETWORK, replace=False)):
            size = tuple(max(round(n * rng.uniform(0.8, 1.1)), 2) for n in layers[index]["size"])
            yield convolution_row(
                1,
                **layers[index] | {"size": size},
                prefix=f"sweep, {network.__name__}, ",
                groups=("Sweep",),
                with_stock_jax=False,
            )


ROWS = list(draw_rows())
