"""The colours that every plot gives to relevance, and their bar."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from layerkit._core import arguments

_COLOURS = mpl.colormaps["bwr"]
# A few pixels hold far more relevance than the rest, and would leave those white.
PERCENTILE = 99.5


def colour_scale(
    op: str, scores: np.ndarray, limit: float | None, percentile: float
) -> ScalarMappable:
    if limit is None:
        sizes = np.abs(scores[scores != 0])
        limit = float(np.percentile(sizes, percentile)) if sizes.size else 1.0
    elif not 0 < arguments.real(op, "limit", limit, minimum=0) < math.inf:
        raise ValueError(f"{op}: limit is {limit!r}. Pass a positive, finite number, or None.")
    return ScalarMappable(CenteredNorm(halfrange=float(limit)), _COLOURS)


def draw_relevance(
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


def add_colour_bar(axes: Sequence[Axes], colours: ScalarMappable) -> Figure:
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    # Beside a tall plot, a bar of the usual proportions would be an inch wide.
    thinness = max(20, 5 * axes[0].bbox.height / figure.dpi)
    axes[0].figure.colorbar(colours, ax=list(axes), label="relevance", shrink=0.8, aspect=thinness)
    return figure
