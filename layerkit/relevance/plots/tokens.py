"""A text's relevance."""

import html
from collections.abc import Sequence

from jax.typing import ArrayLike
from matplotlib.colors import to_hex

from layerkit.relevance.plots import samples
from layerkit.relevance.plots.colours import colour_scale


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
      >>> "&lt;s&gt;</span>" in tokens_html(["<s>", "fine"], [0.0, 2.0])
      True
    """
    op = "tokens_html"
    array = samples.with_axes(op, "relevance", relevance, "T")
    axis = samples.checked_axis(op, channel_axis, 1)
    # `(F, T)` is not guessed from the count of tokens, since a batch has that shape too.
    if axis is None and array.ndim == 2 and len(array) != len(tokens) == array.shape[1]:
        raise samples.shape_error(op, "relevance", array, "(T,) or (T, F)")
    scores = array if array.ndim == 1 else array.sum(-1 if axis is None else axis)
    if isinstance(tokens, str) or len(tokens) != len(scores):
        raise ValueError(
            f"{op}: relevance has {len(scores)} entries, but tokens is {tokens!r}. "
            "Pass a list with one string for each, special tokens included."
        )
    # Black text stays readable on 70% of the full colour.
    backgrounds = 0.3 + 0.7 * colour_scale(op, scores, limit, 100).to_rgba(scores)[:, :3]
    spans = (
        f'<span title="{score:.3g}" style="background:{to_hex(colour)};color:#000;'
        f'padding:2px;white-space:pre-wrap">{html.escape(str(token))}</span>'
        for token, score, colour in zip(tokens, scores, backgrounds, strict=True)
    )
    return _Html(f'<p style="line-height:1.8">{" ".join(spans)}</p>')


class _Html(str):
    def _repr_html_(self) -> str:
        return str(self)
