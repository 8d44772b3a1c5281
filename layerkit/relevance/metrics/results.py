"""What `rank_rules` returns, and how it prints."""

import dataclasses

import numpy as np

from layerkit._core.tables import table
from layerkit.relevance.composites import Composite


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ranking:
    """The result of `rank_rules`. It prints as a table, best first.

    Attributes:
      scores: for each candidate and each reference by name, best first, every sample's
        faithfulness. It is NaN where a map is not finite, and such a method comes last.
      candidates: each candidate's composite by name, best first.
      default: the composite that `explain` takes for this model if it is given no rules.
      patch_size: a patch's size along each axis of a sample.
    """

    scores: dict[str, np.ndarray]
    candidates: dict[str, Composite]
    default: Composite
    patch_size: tuple[int, ...]

    @property
    def best(self) -> Composite:
        """The most faithful candidate, to pass to `explain` as `rules`."""
        return next(iter(self.candidates.values()))

    def __repr__(self) -> str:
        best = self.scores[next(iter(self.candidates))]
        rows = [("method", "faithfulness", "against the best", "")]
        for name, scores in self.scores.items():
            # Samples differ more than methods do, so a difference has a smaller error than a score.
            gap = "best" if scores is best else mean_and_error(scores - best)
            note = "the default" if self.candidates.get(name) == self.default else ""
            rows.append((name, mean_and_error(scores), gap, note))
        samples = f"{len(best)} sample{'s' * (len(best) > 1)}"
        patch = "×".join(map(str, self.patch_size))
        text = f"{table(rows, '<>><')}\nMean ± standard error of {samples}, in patches of {patch}."
        if len(best) > 1 and "random order" in self.scores:
            lead = best - self.scores["random order"]
            if lead.mean() <= 2 * _standard_error(lead):
                text += (
                    "\nNo candidate clearly beats a random order. Try more samples, or another "
                    "patch_size or baseline."
                )
        return text


def mean_and_error(values: np.ndarray) -> str:
    """With two decimals, or as many as show two digits of the error."""
    if not np.isfinite(values).all():
        return "not finite"
    if len(values) == 1:
        return f"{values[0]:.3g}"
    error = _standard_error(values)
    decimals = int(np.clip(1 - np.floor(np.log10(error)), 2, 8)) if error else 2
    return f"{values.mean():.{decimals}f} ± {error:.{decimals}f}"


def _standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / np.sqrt(len(values))
