"""A time series' relevance."""

import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator

from layerkit._core import arguments
from layerkit.relevance.plots import samples
from layerkit.relevance.plots.colours import add_colour_bar, colour_scale, draw_relevance

# In points. A narrower column of colour could fall between two pixels.
_NARROWEST_COLUMN = 1.5
_SMALLEST_NAME = 6


def plot_series(
    relevance: ArrayLike,
    series: ArrayLike | None = None,
    *,
    sampling_rate: float | None = None,
    start_time: float = 0,
    channel_axis: int | None = None,
    feature_names: Sequence[str] | None = None,
    limit: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draws a time series' relevance, with a row for each channel and its values as a line.

    Where steps lie too close to be seen, a column shows the largest relevance in size among
    several. So a brief event keeps its colour. To see every step, plot a part of the series.

    Args:
      relevance: `(T,)` or `(T, F)`.
      series: shaped like `relevance`. Each channel is scaled to fill its row.
      sampling_rate: steps a second. The axis is then in seconds.
      start_time: where the first step lies on that axis.
      channel_axis: 0 for `(F, T)`.
      feature_names: the channels' names, one for each row.
      limit: by default the size of the largest relevance.
      ax: where to draw. By default in a new figure, whose size suits the series.

    Examples:
      >>> figure = plot_series(np.eye(5, 2), sampling_rate=10, feature_names=["Fz", "Cz"])
      >>> figure.axes[0].get_xlabel()
      'time (s)'
      >>> plt.close(figure)
    """
    op = "plot_series"
    scores = samples.as_numbers(op, "relevance", relevance)
    if scores.ndim not in (1, 2) or not scores.size:
        raise samples.shape_error(op, "relevance", scores, "(T,) or (T, F)")
    if series is not None and np.shape(series) != scores.shape:
        raise samples.shape_error(
            op, "series", np.asarray(series), f"the relevance's {scores.shape}"
        )
    axis = samples.checked_axis(op, channel_axis, 1)
    if axis is None and scores.ndim == 2:
        axis = samples.feature_axis(op, scores.shape, feature_names)

    def as_rows(array: np.ndarray) -> np.ndarray:
        return array[None] if array.ndim == 1 else array if axis == 0 else array.T

    rows = as_rows(scores)
    count, steps = rows.shape
    if feature_names is not None and len(feature_names) != count:
        raise ValueError(
            f"{op}: feature_names has {len(feature_names)} entries, but relevance has "
            f"{count} features. Pass one name for each."
        )
    start, period = _time_axis(op, start_time, sampling_rate)
    colours = colour_scale(op, scores, limit, 100)
    if ax is None:
        height = min(1.4 + 0.3 * count, max(9, 1 + 0.15 * count), 20)
        _, ax = plt.subplots(figsize=(7 if steps < 500 else 10, height), layout="constrained")
    width, height = 72 * np.array(ax.bbox.size) / ax.figure.dpi

    pooled = math.ceil(steps * _NARROWEST_COLUMN / width)
    columns = _largest_in_size(rows, pooled)
    left = start - period / 2
    extent = left, left + period * pooled * columns.shape[1], count - 0.5, -0.5
    draw_relevance(ax, columns, None, colours, aspect="auto", extent=extent)
    if series is not None:
        times = start + period * np.arange(steps)
        # The closer the steps, the fainter the line, or it would hide the colours.
        thickness = max(0.8 / math.sqrt(pooled), 0.25)
        for row, values in enumerate(as_rows(np.asarray(series, np.float64))):
            heights = row + 0.4 - 0.8 * samples.to_unit_range(values, 0)
            ax.plot(times, heights, color="black", linewidth=thickness, alpha=thickness**0.5)
    ax.set(xlim=(left, left + period * steps), ylim=extent[2:])

    in_steps = sampling_rate is None
    ax.set(xlabel="step" if in_steps else "time (s)", ylabel="feature" if in_steps else "channel")
    ax.xaxis.set_major_locator(
        MaxNLocator("auto", steps=[1, 2, 5], integer=in_steps, min_n_ticks=1)
    )
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if feature_names is not None:
        _name_rows(ax, list(feature_names), height / count)
    return add_colour_bar([ax], colours)


def _time_axis(op: str, start_time: float, sampling_rate: float | None) -> tuple[float, float]:
    """The first step's time, and that from one step to the next."""
    start = arguments.real(op, "start_time", start_time, minimum=-1e30, maximum=1e30)
    if sampling_rate is None:
        return start, 1
    rate = arguments.real(op, "sampling_rate", sampling_rate, minimum=0)
    if not 0 < rate < math.inf:
        raise ValueError(
            f"{op}: sampling_rate is {sampling_rate!r}. Pass the steps in a second, or None."
        )
    return start, 1 / rate


def _largest_in_size(rows: np.ndarray, count: int) -> np.ndarray:
    """Of each `count` steps. A mean would cancel the signs of an oscillation, and dim a spike."""
    groups = np.pad(rows, [(0, 0), (0, -rows.shape[1] % count)]).reshape(len(rows), -1, count)
    return np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)[..., 0]


def _name_rows(ax: Axes, names: Sequence[str], row_height: float) -> None:
    """Shrinks the names until they fit, and leaves some out rather than make them illegible."""
    usual = FontProperties(size=plt.rcParams["ytick.labelsize"]).get_size_in_points()
    size = min(usual, max(0.9 * row_height, _SMALLEST_NAME))
    every = math.ceil(size / row_height)
    ax.set_yticks(range(0, len(names), every), names[::every], fontsize=size)
