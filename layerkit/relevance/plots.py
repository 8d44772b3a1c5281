"""Pictures of one sample's relevance. They need matplotlib, from the `plot` extra.

All use one colour map, centred on zero: red raised the explained output, and blue lowered it.
`limit` is the size of relevance that gets the full colour.

`channel_axis` is 0 for a channels-first sample, as from PyTorch or Equinox, and -1 for a
channels-last one. `None` means the last, unless the picture's size or `feature_names` shows that it
is the first. A shape that merely looks channels-first gets an error or a warning that asks.
"""

import html
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from layerkit._core import arguments

__all__ = ["plot_heatmap", "plot_series", "plot_slices", "tokens_html"]

_COLOURS = mpl.colormaps["bwr"]
# A few pixels hold far more relevance than the rest, and would leave those white.
_PERCENTILE = 99.5
# Grey, RGB and RGBA. An axis this short is taken for channels, and hardly for a side of a picture.
_FEW_CHANNELS = 4
_ASK = "Pass channel_axis=0 if the channels come first, or channel_axis=-1 if they come last."


def plot_heatmap(
    relevance: ArrayLike,
    image: ArrayLike | None = None,
    *,
    channel_axis: int | None = None,
    limit: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draws an image's relevance, alone or over the image in grey.

    Args:
      relevance: `(H, W)`, or `(H, W, C)`, which is summed over the channels.
      image: `(H, W)` or `(H, W, C)`, in any range of values.
      channel_axis: 0 for `(C, H, W)`.
      limit: by default the 99.5th percentile of the nonzero relevance's size.
      ax: where to draw. By default in a new figure.

    Examples:
      >>> figure = plot_heatmap(np.eye(8), np.ones((8, 8, 3)))
      >>> figure.axes[0].images[-1].get_array().shape[:2]
      (8, 8)
      >>> plt.close(figure)
    """
    op = "plot_heatmap"
    scores, grey = _over_picture(op, "HW", relevance, "image", image, channel_axis)
    colours = _colours(op, scores, limit, _PERCENTILE)
    if ax is None:
        _, ax = plt.subplots(figsize=(5, 4), layout="constrained")
    _overlay(ax, scores, grey, colours)
    return _finish([ax], colours)


def plot_slices(
    relevance: ArrayLike,
    scan: ArrayLike | None = None,
    *,
    channel_axis: int | None = None,
    center: Sequence[int] | None = None,
    spacing: Sequence[float] = (1, 1, 1),
    limit: float | None = None,
    axes: Sequence[Axes] | None = None,
) -> Figure:
    """Draws three orthogonal slices of a volume's relevance, alone or over its scan.

    In each, the earlier of the remaining axes runs to the right and the later one up. So a scan in
    RAS orientation shows its sagittal, coronal and axial views upright.

    Args:
      relevance: `(D, H, W)`, or `(D, H, W, C)`, which is summed over the channels.
      scan: `(D, H, W)` or `(D, H, W, C)`, in any range of values.
      channel_axis: 0 for `(C, D, H, W)`.
      center: the voxel that the slices meet in. By default where the relevance is largest in size.
      spacing: a voxel's size along each axis.
      limit: by default the 99.5th percentile of the nonzero relevance's size in the slices.
      axes: three places to draw. By default in a new figure.

    Examples:
      >>> relevance = np.zeros((4, 5, 6))
      >>> relevance[1, 2, 3] = 1
      >>> figure = plot_slices(relevance)
      >>> [ax.get_title() for ax in figure.axes[:3]]
      ['D = 1', 'H = 2', 'W = 3']
      >>> plt.close(figure)
    """
    op = "plot_slices"
    scores, grey = _over_picture(op, "DHW", relevance, "scan", scan, channel_axis)
    peak = np.unravel_index(np.abs(scores).argmax(), scores.shape)
    voxel = arguments.triple(op, "center", peak if center is None else center, minimum=0)
    if any(index >= size for index, size in zip(voxel, scores.shape, strict=True)):
        raise ValueError(f"{op}: center is {voxel}. Pass a voxel inside the size {scores.shape}.")
    if np.shape(spacing) != (3,) or not np.all(np.asarray(spacing) > 0):
        raise ValueError(f"{op}: spacing is {spacing!r}. Pass three positive sizes.")
    if axes is None:
        _, axes = plt.subplots(1, 3, figsize=(10, 3.4), layout="constrained")
    if np.shape(np.asarray(axes)) != (3,):
        raise ValueError(f"{op}: axes is {axes!r}. Pass three, as from plt.subplots(1, 3).")

    slices = [scores.take(index, axis).T for axis, index in enumerate(voxel)]
    colours = _colours(op, np.concatenate(slices, axis=None), limit, _PERCENTILE)
    for axis, (ax, index) in enumerate(zip(axes, voxel, strict=True)):
        across, up = np.delete(spacing, axis)
        behind = None if grey is None else grey.take(index, axis).T
        _overlay(ax, slices[axis], behind, colours, origin="lower", aspect=up / across)
        ax.set_title(f"{'DHW'[axis]} = {index}")
    return _finish(axes, colours)


def plot_series(
    relevance: ArrayLike,
    series: ArrayLike | None = None,
    *,
    channel_axis: int | None = None,
    feature_names: Sequence[str] | None = None,
    limit: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draws a time series' relevance, with a row for each feature and its values as a line.

    Args:
      relevance: `(T,)` or `(T, F)`.
      series: shaped like `relevance`. Each feature is scaled to fill its row.
      channel_axis: 0 for `(F, T)`.
      feature_names: one for each row.
      limit: by default the size of the largest relevance.
      ax: where to draw. By default in a new figure.

    Examples:
      >>> figure = plot_series(np.eye(5, 2), np.eye(5, 2), feature_names=["pitch", "energy"])
      >>> len(figure.axes[0].lines)
      2
      >>> plt.close(figure)
    """
    op = "plot_series"
    scores = _numbers(op, "relevance", relevance)
    if scores.ndim not in (1, 2) or not scores.size:
        raise _shape_error(op, "relevance", scores, "(T,) or (T, F)")
    if series is not None and np.shape(series) != scores.shape:
        raise _shape_error(op, "series", np.asarray(series), f"the relevance's {scores.shape}")
    axis = _checked_axis(op, channel_axis, 1)
    if axis is None and scores.ndim == 2:
        axis = _feature_axis(op, scores.shape, feature_names)

    def as_rows(array: np.ndarray) -> np.ndarray:
        return array[None] if array.ndim == 1 else array if axis == 0 else array.T

    rows = as_rows(scores)
    if feature_names is not None and len(feature_names) != len(rows):
        raise ValueError(
            f"{op}: feature_names has {len(feature_names)} entries, but relevance has "
            f"{len(rows)} features. Pass one name for each."
        )
    colours = _colours(op, scores, limit, 100)
    if ax is None:
        _, ax = plt.subplots(figsize=(7, min(1.4 + 0.3 * len(rows), 9)), layout="constrained")
    _overlay(ax, rows, None, colours, aspect="auto")
    if series is not None:
        for row, values in enumerate(as_rows(np.asarray(series, np.float64))):
            ax.plot(row + 0.4 - 0.8 * _to_unit_range(values, 0), color="black", linewidth=0.8)
    ax.set(xlabel="step", ylabel="feature")
    for side in (ax.xaxis, ax.yaxis):
        side.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if feature_names is not None:
        ax.set_yticks(range(len(rows)), feature_names)
    return _finish([ax], colours)


def tokens_html(
    tokens: Sequence[str],
    relevance: ArrayLike,
    *,
    channel_axis: int | None = None,
    limit: float | None = None,
) -> str:
    """Returns HTML in which each token stays text, on its colour. A notebook displays it.

    Args:
      tokens: the tokens as strings. They are escaped.
      relevance: `(T,)`, or `(T, F)`, which is summed over the features.
      channel_axis: 0 for `(F, T)`.
      limit: by default the size of the largest relevance.

    Examples:
      >>> "&lt;s&gt;</span>" in tokens_html(["<s>", "fine"], np.array([0.0, 2.0]))
      True
    """
    op = "tokens_html"
    array = _sample(op, "relevance", relevance, "T")
    axis = _checked_axis(op, channel_axis, 1)
    # `(F, T)` is not guessed from the count of tokens, since a batch has that shape too.
    if axis is None and array.ndim == 2 and len(array) != len(tokens) == array.shape[1]:
        raise _shape_error(op, "relevance", array, "(T,) or (T, F)")
    scores = array if array.ndim == 1 else array.sum(-1 if axis is None else axis)
    if isinstance(tokens, str) or len(tokens) != len(scores):
        raise ValueError(
            f"{op}: relevance has {len(scores)} entries, but tokens is {tokens!r}. "
            "Pass a list with one string for each, special tokens included."
        )
    # Black text stays readable on 70% of the full colour.
    backgrounds = 0.3 + 0.7 * _colours(op, scores, limit, 100).to_rgba(scores)[:, :3]
    spans = (
        f'<span title="{score:.3g}" style="background:{to_hex(colour)};color:#000;'
        f'padding:2px;white-space:pre-wrap">{html.escape(str(token))}</span>'
        for token, score, colour in zip(tokens, scores, backgrounds, strict=True)
    )
    return _Html(f'<p style="line-height:1.8">{" ".join(spans)}</p>')


class _Html(str):
    def _repr_html_(self) -> str:
        return str(self)


def _numbers(op: str, name: str, value: Any) -> np.ndarray:
    array = np.asarray(arguments.as_array(op, name, value), np.float64)
    if name == "relevance" and not np.isfinite(array).all():
        raise ValueError(
            f"{op}: relevance has {np.sum(~np.isfinite(array))} entries that are not finite. "
            "Check the model's input and output for NaN."
        )
    return array


def _shape_error(op: str, name: str, array: np.ndarray, wanted: str) -> ValueError:
    return ValueError(
        f"{op}: {name} has shape {array.shape}, but must have {wanted}. "
        f"A plot shows one sample: of a batch, pass {name}[0]. If the channels come first, "
        "pass channel_axis=0."
    )


def _sample(op: str, name: str, value: Any, layout: str) -> np.ndarray:
    """An array with the axes in `layout`, and perhaps channels."""
    array = _numbers(op, name, value)
    if array.ndim not in (len(layout), len(layout) + 1) or not array.size:
        axes = ", ".join(layout)
        raise _shape_error(op, name, array, f"({axes}) or ({axes}, C)")
    return array


def _checked_axis(op: str, channel_axis: Any, rank: int) -> int | None:
    """0, -1 or None, for a sample with `rank` axes beside its channels."""
    if channel_axis is None:
        return None
    axis = arguments.integer(op, "channel_axis", channel_axis, minimum=None)
    if axis not in (0, -rank - 1, -1, rank):
        raise ValueError(f"{op}: channel_axis is {axis}, but a plot has no batch axis. {_ASK}")
    return 0 if axis in (0, -rank - 1) else -1


def _over_picture(
    op: str, layout: str, relevance: Any, name: str, picture: Any, channel_axis: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """The relevance summed over its channels, and the picture in grey, of the same size."""
    rank = len(layout)
    axis = _checked_axis(op, channel_axis, rank)
    array = _sample(op, "relevance", relevance, layout)
    behind = None if picture is None else _sample(op, name, picture, layout)

    def sums(each: np.ndarray, axes: Sequence[int]) -> list[np.ndarray]:
        return [each] if each.ndim == rank else [each.sum(axis) for axis in axes]

    readings = sums(array, [-1, 0] if axis is None else [axis])
    greys = [] if behind is None else sums(behind, [0, -1] if axis == 0 else [-1, 0])
    fitting = [each for each in readings if any(each.shape == grey.shape for grey in greys)]
    if behind is not None and not fitting:
        raise _shape_error(op, name, behind, f"the relevance's size {readings[0].shape}")
    scores, *others = fitting or readings
    if others:
        _check_channels_last(op, array, layout)
    grey = next((grey for grey in greys if grey.shape == scores.shape), None)
    return scores, None if grey is None else np.nan_to_num(_to_unit_range(grey, 0.5))


def _check_channels_last(op: str, relevance: np.ndarray, layout: str) -> None:
    """Raises if the first axis is surely the channels, and warns if it is the likelier one."""
    first, *middle, last = shape = relevance.shape
    if first == 1 < last or first <= _FEW_CHANNELS < min(*middle, last):
        raise ValueError(
            f"{op}: relevance has shape {shape}, which looks like a batch or like "
            f"(C, {', '.join(layout)}). Of a batch, pass relevance[0]. {_ASK}"
        )
    as_last, as_first = (max(size) / min(size) for size in (shape[:-1], shape[1:]))
    if last > _FEW_CHANNELS and as_first < as_last:
        _warn_of_guess(op, shape, stacklevel=5)


def _feature_axis(op: str, shape: tuple[int, ...], names: Sequence[str] | None) -> int:
    first, last = shape
    if names is not None:
        return 0 if len(names) == first != last else -1
    if last > 4 * first:
        _warn_of_guess(op, shape, stacklevel=4)
    return -1


def _warn_of_guess(op: str, shape: tuple[int, ...], stacklevel: int) -> None:
    message = f"{op}: relevance has shape {shape}, and is read as {shape[-1]} channels. {_ASK}"
    warnings.warn(message, stacklevel=stacklevel)


def _to_unit_range(values: np.ndarray, clipped_percent: float) -> np.ndarray:
    finite = values[np.isfinite(values)]
    for percent in (clipped_percent, 0) if finite.size else ():
        low, high = np.percentile(finite, [percent, 100 - percent])
        if high > low:
            return np.clip((values - low) / (high - low), 0, 1)
    return np.full_like(values, 0.5)


def _colours(op: str, scores: np.ndarray, limit: float | None, percentile: float) -> ScalarMappable:
    if limit is None:
        sizes = np.abs(scores[scores != 0])
        limit = float(np.percentile(sizes, percentile)) if sizes.size else 1.0
    elif not 0 < arguments.real(op, "limit", limit, minimum=0) < math.inf:
        raise ValueError(f"{op}: limit is {limit!r}. Pass a positive, finite number, or None.")
    return ScalarMappable(CenteredNorm(halfrange=float(limit)), _COLOURS)


def _overlay(
    ax: Axes, scores: np.ndarray, grey: np.ndarray | None, colours: ScalarMappable, **layout: Any
) -> None:
    layout["interpolation"] = "nearest"
    limit = colours.get_clim()[1]
    if grey is None:
        ax.imshow(scores, cmap=_COLOURS, vmin=-limit, vmax=limit, **layout)
    else:
        # On white, the full colour at this opacity is the colour map itself.
        overlay = _COLOURS((scores > 0).astype(float))
        overlay[..., 3] = np.minimum(np.abs(scores) / limit, 1)
        ax.imshow(grey, cmap="gray", vmin=0, vmax=1, **layout)
        ax.imshow(overlay, **layout)
    ax.set(xticks=[], yticks=[])


def _finish(axes: Sequence[Axes], colours: ScalarMappable) -> Figure:
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    axes[0].figure.colorbar(colours, ax=list(axes), label="relevance", shrink=0.8)
    return figure
