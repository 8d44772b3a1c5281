"""Where the patches lie, and what each of their voxels weighs.

A sample's channels count as one more axis, which a patch spans whole. So the same plan serves
volumes, images and signals, with their channels first or last.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_PATCHES = 1_000_000
# MONAI raises its Gaussian to this wherever it is lower.
_MONAI_LEAST_WEIGHT = 1e-3


class Batch(NamedTuple):
    """Each patch's sample and first voxel, and whether it counts or only fills the last batch."""

    corners: Any
    counts: Any


class Weights(NamedTuple):
    """A patch weighs `max(least, Π profile / total)`, with a factor for each axis.

    A profile spans the patch. Its total spans the sample, and is the sum of the profiles of all the
    patches there, so that the weights of a voxel sum to one. A product that is raised to `least`
    has no such totals: they are ones, and the blend must be divided by the sum of its weights.
    """

    least: Any
    profiles: tuple[Any, ...]
    totals: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The checked options. `window` is None for the channels, which have an overlap of zero."""

    window: tuple[int | None, ...]
    overlap: tuple[float, ...]
    gaussian: bool
    as_monai: bool

    @property
    def clamps(self) -> bool:
        return self.gaussian and self.as_monai

    def patch_shape(self, sample: Sequence[int]) -> tuple[int, ...]:
        return tuple(length or size for length, size in zip(self.window, sample, strict=True))

    def starts(self, samples: int, sample: Sequence[int]) -> list[np.ndarray]:
        """For the batch and each axis of a sample, where the patches start."""
        # MONAI truncates 10 · (1 − 0.9) to zero.
        slack = 0 if self.as_monai else 1e-9
        window = self.patch_shape(sample)
        rooms = [max(size - length, 0) for size, length in zip(sample, window, strict=True)]
        strides = [
            max(math.floor(length * (1 - overlap) + slack), 1)
            for length, overlap in zip(window, self.overlap, strict=True)
        ]
        counts = [-(-room // stride) + 1 for room, stride in zip(rooms, strides, strict=True)]
        if (total := samples * math.prod(counts)) > _MOST_PATCHES:
            raise ValueError(
                f"sliding_window: this window and overlap need {total:,} patches, but the limit is "
                f"{_MOST_PATCHES:,}. Pass less overlap, a larger window, or fewer samples at once."
            )
        return [np.arange(samples)] + [
            np.minimum(np.arange(count) * stride, room)
            if self.as_monai
            else np.rint(np.linspace(0, room, count)).astype(int)
            for room, stride, count in zip(rooms, strides, counts, strict=True)
        ]

    def weights(self, sample: Sequence[int], starts: Sequence[np.ndarray]) -> Weights:
        """`starts` has an entry for each axis of the sample."""
        profiles, totals = [], []
        for size, length, firsts in zip(sample, self.window, starts, strict=True):
            profile = self._profile(size, length) if length else np.ones(1)
            total = np.ones(size if length else 1)
            if not self.clamps:
                total[:] = 0
                for first in firsts:
                    total[first : first + len(profile)] += profile
            profiles.append(profile)
            totals.append(total)
        return Weights(_MONAI_LEAST_WEIGHT * self.clamps, tuple(profiles), tuple(totals))

    def _profile(self, size: int, length: int) -> np.ndarray:
        """The weights along the part of a patch that is no padding."""
        offsets = margin(length, size)[0] + np.arange(min(size, length))
        deviations = (offsets - (length - 1) / 2) / (length / 8)
        return np.exp(-(deviations**2) / 2) if self.gaussian else np.ones(len(offsets))


def batches(starts: Sequence[np.ndarray], batch_size: int) -> Batch:
    """Every combination of the axes' starts, in stacked batches. Repeats fill the last."""
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, len(starts))
    slots = np.arange(-(-len(corners) // batch_size) * batch_size).reshape(-1, batch_size)
    return Batch(corners[np.minimum(slots, len(corners) - 1)], slots < len(corners))


def margin(length: int, size: int) -> tuple[int, int]:
    """The padding that centres `size` voxels in a window that may be longer."""
    lacking = max(length - size, 0)
    return lacking // 2, lacking - lacking // 2
