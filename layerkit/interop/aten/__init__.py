"""PyTorch's operations in JAX, one file for each subject. None of them imports torch.

Whatever is not here is split by PyTorch's own decompositions into operations that are.
"""

from layerkit.interop.aten import (
    activations,
    convolutions,
    creation,
    elementwise,
    indexing,
    norms,
    pools,
    products,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    spectra,
)
from layerkit.interop.aten.table import find, knows

__all__ = [
    "activations",
    "convolutions",
    "creation",
    "elementwise",
    "find",
    "indexing",
    "knows",
    "norms",
    "pools",
    "products",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "spectra",
]
