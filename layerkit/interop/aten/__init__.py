"""PyTorch's operations in JAX, one file for each subject. None of them imports torch.

Whatever is not here is split by PyTorch's own decompositions into operations that are.
"""

from layerkit.interop.aten import (
    activations,
    convolutions,
    creation,
    elementwise,
    embeddings,
    indexing,
    losses,
    matrices,
    norms,
    pools,
    products,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    spectra,
    transcendental,
)
from layerkit.interop.aten.rounding import is_stepwise, with_exact_steps
from layerkit.interop.aten.table import entry, find

__all__ = [
    "activations",
    "convolutions",
    "creation",
    "elementwise",
    "embeddings",
    "entry",
    "find",
    "indexing",
    "is_stepwise",
    "losses",
    "matrices",
    "norms",
    "pools",
    "products",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "spectra",
    "transcendental",
    "with_exact_steps",
]
