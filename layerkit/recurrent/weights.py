"""The names, shapes and initialisers of a module's parameters, the same for NNX and Linen."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.nn.initializers import Initializer

from layerkit._core import initializers
from layerkit.recurrent import checks
from layerkit.recurrent.cells import CellParams

default_kernel_init = initializers.lecun_normal
default_bias_init = jax.nn.initializers.zeros


def orthogonal_gates(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    """A hidden kernel `(H, gates·H)` in which each gate is orthogonal, as in Flax's cells."""
    size, width = shape
    return initializers.orthogonal(key, size, width // size).astype(dtype or float)


class Weight(NamedTuple):
    """One parameter, before it exists."""

    initializer: Initializer
    shape: tuple[int, ...]


# Nested as the parameters are.
WeightTree = Mapping[str, "Weight | WeightTree"]


class Initializers(NamedTuple):
    """A module's initialisers. Each is called once for a parameter, with its whole shape."""

    kernel: Initializer
    recurrent_kernel: Initializer
    bias: Initializer | None  # `None`: no biases.


def cell_weights(
    kind: type[CellParams], features: int, size: int, init: Initializers, peepholes: bool = False
) -> dict[str, Weight]:
    """The fields of `kind` that the cell uses."""
    of_name = {
        "input_kernel": init.kernel,
        "hidden_kernel": init.recurrent_kernel,
        "bias": init.bias,
        "hidden_bias": init.bias,
        "peephole": jax.nn.initializers.zeros if peepholes else None,
    }
    return {
        name: Weight(initializer, shape)
        for name, shape in checks.parameter_shapes(kind, features, size).items()
        if (initializer := of_name[name]) is not None
    }


def as_params(kind: type[CellParams], values: Mapping[str, Array]) -> CellParams:
    """The cell's parameters, from arrays that may also hold its initial state."""
    return kind(**{name: values[name] for name in kind._fields if name in values})


def flattened(initializer: Initializer) -> Initializer:
    """Initialises a kernel `(H, heads, P)` as the matrix that it is, for the right fan-in."""

    def init(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
        return initializer(key, (shape[0], math.prod(shape[1:])), dtype).reshape(shape)

    return init
