"""A volume's relevance."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from layerkit._core import arguments
from layerkit.relevance.plots import planes, samples
from layerkit.relevance.plots.colours import (
    PERCENTILE,
    add_colour_bar,
    colour_scale,
    draw_relevance,
)

# It stands out from black, white, red and blue.
_OUTLINE = "#00c853"


def plot_slices(
    relevance: ArrayLike,
    scan: ArrayLike | None = None,
    *,
    affine: ArrayLike | None = None,
    radiological: bool = False,
    region: ArrayLike | None = None,
    channel_axis: int | None = None,
    center: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    limit: float | None = None,
    axes: Sequence[Axes] | None = None,
) -> Figure:
    """Draws three orthogonal slices of a volume's relevance, alone or over its scan.

    With an affine they are the sagittal, coronal and axial views, upright and with their sides
    marked, however the volume is stored. Without one, the earlier of a slice's axes runs to the
    right and the later one up.

    Args:
      relevance: `(D, H, W)`, or `(D, H, W, C)`, which is summed over the channels.
      scan: `(D, H, W)` or `(D, H, W, C)`, in any range of values.
      affine: the 4×4 matrix from the indices `(D, H, W)` to RAS+ space, as nibabel's
        `image.affine`. An oblique volume is interpolated linearly.
      radiological: show the subject's left on the right. It needs `affine`.
      region: `(D, H, W)`, a mask or a map of labels, whose borders are drawn.
      channel_axis: 0 for `(C, D, H, W)`.
      center: the indices of the voxel that the slices meet in. By default where the relevance is
        largest in size.
      spacing: in place of `affine`, a voxel's size along each axis.
      limit: by default the 99.5th percentile of the nonzero relevance's size in the slices.
      axes: three places to draw. By default in a new figure, all to one scale.

    Examples:
      >>> relevance = np.zeros((4, 5, 6))
      >>> relevance[1, 2, 3] = 1
      >>> figure = plot_slices(relevance, affine=np.diag([-2, 2, 2, 1]), region=relevance > 0)
      >>> [ax.get_title() for ax in figure.axes[:3]]
      ['x = −2', 'y = 4', 'z = 6']
      >>> plt.close(figure)
    """
    op = "plot_slices"
    scores, grey = samples.over_picture(op, "DHW", relevance, "scan", scan, channel_axis)
    labels = None if region is None else _checked_region(op, region, scores.shape)
    peak = np.unravel_index(np.abs(scores).argmax(), scores.shape)
    voxel = arguments.triple(op, "center", peak if center is None else center, minimum=0)
    if any(index >= size for index, size in zip(voxel, scores.shape, strict=True)):
        raise ValueError(f"{op}: center is {voxel}. Pass a voxel inside the size {scores.shape}.")
    views = _views(op, scores.shape, voxel, affine, spacing, radiological)
    slices = [view.cut(scores) for view in views]
    colours = colour_scale(op, np.concatenate(slices, axis=None), limit, PERCENTILE)
    if axes is None:
        axes = _new_axes(views)
    if np.shape(np.asarray(axes)) != (3,):
        raise ValueError(f"{op}: axes is {axes!r}. Pass three, as from plt.subplots(1, 3).")

    for ax, view, values in zip(axes, views, slices, strict=True):
        behind = None if grey is None else view.cut(grey)
        across, up = view.pixel
        draw_relevance(ax, values, behind, colours, origin="lower", aspect=up / across)
        if labels is not None:
            _draw_borders(ax, view.cut(labels, interpolate=False))
        _mark_sides(ax, view.sides)
        ax.set_title(view.title)
    return add_colour_bar(axes, colours)


def _views(
    op: str,
    shape: tuple[int, ...],
    center: tuple[int, ...],
    affine: Any,
    spacing: Any,
    radiological: Any,
) -> list[planes.Plane]:
    mirrored = arguments.flag(op, "radiological", radiological)
    if affine is not None:
        if spacing is not None:
            raise ValueError(
                f"{op}: got both spacing={spacing!r} and affine, which each give a voxel's size. "
                "Pass only affine."
            )
        return planes.along_body(shape, center, planes.checked_affine(op, affine), mirrored)
    if mirrored:
        raise ValueError(
            f"{op}: radiological is True, but nothing says which side is left. Pass affine too."
        )
    sizes = np.ones(3) if spacing is None else np.asarray(spacing)
    if sizes.shape != (3,) or not np.all((sizes > 0) & np.isfinite(sizes)):
        raise ValueError(f"{op}: spacing is {spacing!r}. Pass three positive sizes.")
    return planes.along_array(shape, center, sizes)


def _checked_region(op: str, region: Any, shape: tuple[int, ...]) -> np.ndarray:
    labels = samples.as_numbers(op, "region", region)
    if labels.shape not in (shape, (*shape, 1), (1, *shape)):
        raise ValueError(
            f"{op}: region has shape {labels.shape}, but the volume has the size {shape}. Pass one "
            "sample's mask, or its label for each voxel."
        )
    if (fractions := labels[labels != labels.round()]).size:
        raise ValueError(
            f"{op}: region holds {fractions[0]:.3g}, which is no label. Pass booleans or whole "
            "numbers: for probabilities, region > 0.5."
        )
    return labels.reshape(shape)


def _new_axes(views: Sequence[planes.Plane]) -> Sequence[Axes]:
    """Three axes whose widths give the views one scale, in a figure that the tallest fills."""
    widths = [view.width for view in views]
    tallest = max(view.height for view in views)
    inches = min(8.5 / sum(widths), 6 / tallest)
    size = 1.5 + inches * sum(widths), 0.6 + max(inches * tallest, 1.5)
    return plt.subplots(1, 3, figsize=size, width_ratios=widths, layout="constrained")[1]


def _draw_borders(ax: Axes, labels: np.ndarray) -> None:
    """Follows the pixels' own edges, where a contour would cut their corners."""
    padded = np.pad(labels, 1)
    upright = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])[:, ::-1] - 0.5
    level = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])[:, ::-1] - 0.5
    edges = [((x, y), (x, y + 1)) for x, y in upright] + [((x, y), (x + 1, y)) for x, y in level]
    lines = LineCollection(edges, colors=_OUTLINE, linewidths=1, capstyle="projecting")
    ax.add_collection(lines, autolim=False)


def _mark_sides(ax: Axes, sides: str) -> None:
    halo = [withStroke(linewidth=2.5, foreground="black")]
    for letter, (x, side) in zip(sides, ((0.02, "left"), (0.98, "right")), strict=False):
        style: dict[str, Any] = {"color": "white", "weight": "bold", "path_effects": halo}
        ax.text(x, 0.98, letter, transform=ax.transAxes, ha=side, va="top", **style)
