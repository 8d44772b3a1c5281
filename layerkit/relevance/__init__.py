"""Layer-wise Relevance Propagation for any JAX model.

The plots are in `layerkit.relevance.plots`, which needs matplotlib.
"""

from layerkit.relevance.composites import (
    Composite,
    epsilon_alpha2_beta1,
    epsilon_alpha2_beta1_flat,
    epsilon_gamma_box,
    epsilon_plus,
    epsilon_plus_flat,
)
from layerkit.relevance.explanation import Explanation, LayerRelevance
from layerkit.relevance.functions import explain
from layerkit.relevance.marks import as_activation, as_constant, as_gate, with_rule
from layerkit.relevance.metrics import (
    Ranking,
    perturbation_area,
    perturbation_curve,
    pointing_game,
    rank_rules,
    relevance_mass,
)
from layerkit.relevance.rules import AlphaBeta, Epsilon, Flat, Gamma, WSquare, ZBox, ZPlus

__all__ = [
    "AlphaBeta",
    "Composite",
    "Epsilon",
    "Explanation",
    "Flat",
    "Gamma",
    "LayerRelevance",
    "Ranking",
    "WSquare",
    "ZBox",
    "ZPlus",
    "as_activation",
    "as_constant",
    "as_gate",
    "epsilon_alpha2_beta1",
    "epsilon_alpha2_beta1_flat",
    "epsilon_gamma_box",
    "epsilon_plus",
    "epsilon_plus_flat",
    "explain",
    "perturbation_area",
    "perturbation_curve",
    "pointing_game",
    "rank_rules",
    "relevance_mass",
    "with_rule",
]
