"""Tells the matrix of a resize, which only moves data, from the kernel of a layer."""

import weakref

import numpy as np

from layerkit._graph import numbers
from layerkit._graph.graph import Node, Value

# The engine asks about each product many times.
_ANSWERS: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


def interpolates(product: Node, weights: Value) -> bool:
    """Whether a product changes an axis's length, and makes each entry a mean around its place."""
    if product.name != "dot_general" or len(weights.shape) != 2:
        return False
    contracted = product.params["dimension_numbers"][0][product.inputs.index(weights)]
    if len(contracted) != 1 or weights.shape[0] == weights.shape[1]:
        return False
    if not all(isinstance(size, int) for size in weights.shape):
        # An export may leave the size of an image open, but not that of a kernel.
        return True
    if product not in _ANSWERS:
        matrix = numbers.array(weights)
        _ANSWERS[product] = matrix is not None and _is_even_mean(matrix, contracted[0])
    return _ANSWERS[product]


def _is_even_mean(matrix: np.ndarray, input_axis: int) -> bool:
    matrix = np.moveaxis(matrix, input_axis, 0)
    inputs, outputs = matrix.shape
    step = inputs / max(outputs, 1)
    offsets = (np.arange(inputs) + 0.5) @ matrix - (np.arange(outputs) + 0.5) * step
    return np.allclose(matrix.sum(0), 1, atol=1e-3) and bool(np.all(abs(offsets) <= max(step, 1)))
