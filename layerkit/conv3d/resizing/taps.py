"""Which voxels each output reads along one axis, and with what weights: PyTorch's choices."""

from typing import NamedTuple

import numpy as np


class Taps(NamedTuple):
    """`y[o] = Σₜ weights[o, t] · x[indices[o, t]]`, for an `x` of length `size`.

    An output with fewer taps than the others fills its row with the index `size`, which reads zero.
    """

    size: int
    indices: np.ndarray
    weights: np.ndarray

    def transposed(self) -> "Taps":
        """The taps of the gradient: for each input, the outputs that read it."""
        outputs, columns = np.nonzero(self.indices < self.size)
        order = np.argsort(self.indices[outputs, columns], kind="stable")
        outputs, columns = outputs[order], columns[order]
        inputs = self.indices[outputs, columns]
        ranks = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
        indices = np.full((self.size, ranks.max() + 1), len(self.indices))
        weights = np.zeros(indices.shape)
        indices[inputs, ranks], weights[inputs, ranks] = outputs, self.weights[outputs, columns]
        return Taps(len(self.indices), indices, weights)


def linear(size: int, output_size: int, align_corners: bool) -> Taps:
    if align_corners:
        positions = np.linspace(0, size - 1, output_size)
    else:
        positions = np.clip((np.arange(output_size) + 0.5) * size / output_size - 0.5, 0, size - 1)
    below, fraction = np.divmod(positions, 1)
    indices = np.minimum(below.astype(int)[:, None] + [0, 1], size - 1)
    return Taps(size, indices, np.stack([1 - fraction, fraction], 1))


def nearest(size: int, output_size: int, offset: float) -> Taps:
    """Output `o` copies the voxel that holds its point `o + offset`."""
    # PyTorch rounds the ratio to float32, which decides the points that fall on a boundary.
    ratio = np.float32(size) / np.float32(output_size)
    positions = (np.arange(output_size) + offset).astype(np.float32) * ratio
    indices = np.minimum(positions.astype(int), size - 1)[:, None]
    return Taps(size, indices, np.ones(indices.shape))


def average(size: int, output_size: int) -> Taps:
    """Output `o` is the mean of every voxel that it touches, so neighbours may share one."""
    edges = np.arange(output_size + 1)[:, None] * size
    starts, ends = edges[:-1] // output_size, -(-edges[1:] // output_size)
    indices = starts + np.arange((ends - starts).max())
    return Taps(size, np.where(indices < ends, indices, size), (indices < ends) / (ends - starts))
