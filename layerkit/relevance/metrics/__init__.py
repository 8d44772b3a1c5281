"""Scores for an explanation. Each takes a batch, and returns a result for each sample.

`localisation` compares a map with a known mask. `perturbation` and `ranking` need none: they remove
patches of the input, and watch what the `explained` output does.
"""

from layerkit.relevance.metrics.localisation import pointing_game, relevance_mass
from layerkit.relevance.metrics.perturbation import perturbation_area, perturbation_curve
from layerkit.relevance.metrics.ranking import rank_rules
from layerkit.relevance.metrics.results import Ranking

__all__ = [
    "Ranking",
    "perturbation_area",
    "perturbation_curve",
    "pointing_game",
    "rank_rules",
    "relevance_mass",
]
