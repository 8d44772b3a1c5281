"""Cuts three orthogonal planes out of a volume: along its own axes, or along the body's."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from scipy import ndimage  # type: ignore[import-untyped]

from layerkit.relevance.plots import samples

# The sides at which the first two coordinates of RAS+ space are least and greatest.
_SIDES = ("LR", "PA")
# An affine is stored in float32, so a voxel's centre is met only to within rounding.
_DECIMALS = 4


@dataclasses.dataclass(frozen=True)
class Plane:
    """A grid of pixels that lies in a volume.

    Attributes:
      voxels: `(3, rows, columns)`, each pixel's place as indices, which may be fractions. The first
        row is the lowest.
      pixel: a pixel's width and height.
      sides: the letters for its left and right edges, if they are known.
    """

    voxels: np.ndarray
    pixel: tuple[float, float]
    title: str
    sides: str = ""

    @property
    def width(self) -> float:
        return self.voxels.shape[2] * self.pixel[0]

    @property
    def height(self) -> float:
        return self.voxels.shape[1] * self.pixel[1]

    def cut(self, volume: np.ndarray, *, interpolate: bool = True) -> np.ndarray:
        """The volume's values at the pixels, and zero where those lie outside it."""
        values = ndimage.map_coordinates(volume, self.voxels, order=+interpolate, mode="nearest")
        ends = np.reshape(volume.shape, (3, 1, 1)) - 0.5
        return np.where(((self.voxels >= -0.5) & (self.voxels <= ends)).all(0), values, 0)


def along_array(shape: tuple[int, ...], center: tuple[int, ...], spacing: Any) -> list[Plane]:
    planes = _planes(shape, center, np.diag(np.asarray(spacing, float)))
    return [
        dataclasses.replace(plane, title=f"{name} = {index}")
        for plane, name, index in zip(planes, "DHW", center, strict=True)
    ]


def along_body(
    shape: tuple[int, ...], center: tuple[int, ...], affine: np.ndarray, radiological: bool
) -> list[Plane]:
    """The sagittal, coronal and axial planes. An oblique volume is cut obliquely."""
    linear = affine[:3, :3]
    place = linear @ center + affine[:3, 3]
    # To a tenth of a voxel, in whatever unit the affine has.
    decimals = max(0, math.ceil(1 - math.log10(np.linalg.norm(linear, axis=0).min()) - 1e-4))
    planes = []
    for axis, plane in enumerate(_planes(shape, center, linear)):
        number = np.format_float_positional(round(place[axis], decimals) + 0.0, trim="-")
        title = f"{'xyz'[axis]} = {number}".replace("-", "−")
        voxels, sides = plane.voxels, _SIDES[1 if axis == 0 else 0]
        if radiological and axis:
            voxels, sides = voxels[..., ::-1], sides[::-1]
        planes.append(Plane(voxels, plane.pixel, title, sides))
    return planes


def checked_affine(op: str, affine: Any) -> np.ndarray:
    samples.as_numbers(op, "affine", affine)
    matrix = np.asarray(affine, np.float64)
    remedy = "Pass the 4×4 matrix from voxel indices to RAS+ space, as nibabel's image.affine."
    if matrix.shape != (4, 4):
        raise ValueError(f"{op}: affine has shape {matrix.shape}. {remedy}")
    if not np.isfinite(matrix).all() or not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise ValueError(
            f"{op}: affine is {matrix.tolist()}, but must be finite and end in the row "
            f"[0, 0, 0, 1]. {remedy}"
        )
    linear = matrix[:3, :3]
    # The voxel's volume, against that of a box with the same edges.
    if abs(np.linalg.det(linear)) <= 0.01 * np.linalg.norm(linear, axis=0).prod():
        raise ValueError(f"{op}: affine is {matrix.tolist()}, which is singular. {remedy}")
    return matrix


def _planes(shape: tuple[int, ...], center: tuple[int, ...], linear: np.ndarray) -> list[Plane]:
    """Planes of a space in which a step from voxel to voxel is a column of `linear`.

    A pixel is one voxel long and `center` is the middle of one. So where the volume's axes are
    those of the space, in any order and direction, the pixels are the voxels themselves.
    """
    inverse = np.linalg.inv(linear)
    sizes = 1 / np.linalg.norm(inverse, axis=0)
    steps = inverse * sizes
    corners = np.array(list(itertools.product(*((-0.5, n - 0.5) for n in shape)))) - center
    reach = corners @ linear.T / sizes
    ranges = [np.arange(math.ceil(each.min()), math.floor(each.max()) + 1) for each in reach.T]
    planes = []
    for across, up in ((1, 2), (0, 2), (0, 1)):
        offsets = np.tensordot(steps[:, [across, up]], np.meshgrid(ranges[across], ranges[up]), 1)
        voxels = (np.reshape(center, (3, 1, 1)) + offsets).round(_DECIMALS)
        planes.append(Plane(voxels, (sizes[across], sizes[up]), title=""))
    return planes
