"""An image's relevance."""

import matplotlib.pyplot as plt
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerkit.relevance.plots import samples
from layerkit.relevance.plots.colours import (
    PERCENTILE,
    add_colour_bar,
    colour_scale,
    draw_relevance,
)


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
      >>> import numpy as np
      >>> figure = plot_heatmap(np.eye(8), np.ones((8, 8, 3)))
      >>> figure.axes[0].images[-1].get_array().shape[:2]
      (8, 8)
      >>> plt.close(figure)
    """
    op = "plot_heatmap"
    scores, grey = samples.over_picture(op, "HW", relevance, "image", image, channel_axis)
    colours = colour_scale(op, scores, limit, PERCENTILE)
    if ax is None:
        _, ax = plt.subplots(figsize=(5, 4), layout="constrained")
    draw_relevance(ax, scores, grey, colours)
    return add_colour_bar([ax], colours)
