"""Pictures of one sample's relevance. They need matplotlib, from the `plot` extra.

All use one colour map, centred on zero: red raised the explained output, and blue lowered it.
`limit` is the size of relevance that gets the full colour.

`channel_axis` is 0 for a channels-first sample, as from PyTorch or Equinox, and -1 for a
channels-last one. `None` means the last, unless the picture's size or `feature_names` shows that it
is the first. A shape that merely looks channels-first gets an error or a warning that asks.
"""

from layerkit.relevance.plots.heatmap import plot_heatmap
from layerkit.relevance.plots.series import plot_series
from layerkit.relevance.plots.slices import plot_slices
from layerkit.relevance.plots.tokens import tokens_html

__all__ = ["plot_heatmap", "plot_series", "plot_slices", "tokens_html"]
