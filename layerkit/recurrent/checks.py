"""Checks and type promotion of a layer's input and parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit.recurrent.cells import (
    CellParams,
    DenseParams,
    GRUParams,
    LSTMParams,
    LSTMState,
    RNNParams,
)

GATE_COUNTS: dict[type, int] = {LSTMParams: 4, GRUParams: 3, RNNParams: 1, DenseParams: 1}
_FEATURES_LAST = "If x is (N, F, T), as EEG often is, use x.swapaxes(-1, -2)."


def as_sequences(caller: str, x: ArrayLike) -> Array:
    """Returns `x` as an array `(*batch, T, F)`."""
    x = arguments.as_array(caller, "x", x)
    if x.ndim < 2:
        raise ValueError(
            f"{caller}: x has shape {x.shape}, but (*batch, T, F) is needed. "
            "Use x[:, None] for a series of scalars, or x[None] for a single step."
        )
    return x


def check_type(caller: str, name: str, value: object, *kinds: type) -> None:
    """Raises unless `value` is one of the named tuples `kinds`."""
    if not isinstance(value, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(
            f"{caller}: {name} must be a layerkit.recurrent.{names}, "
            f"but is a {type(value).__name__}."
        )


def parameter_shapes(kind: type[CellParams], features: int, size: int) -> dict[str, tuple]:
    """The shape of each field of `kind`, for `features` inputs and `size` hidden units."""
    width = GATE_COUNTS[kind] * size
    shapes = {
        "input_kernel": (features, width),
        "hidden_kernel": (size, width),
        "bias": (width,),
        "hidden_bias": (width,),
        "peephole": (3, size),
    }
    return {name: shapes[name] for name in kind._fields}


def check_cell(caller: str, name: str, params: CellParams, features: int, source: str) -> int:
    """Checks every shape in `params`, and returns the number of hidden units.

    `source` tells the reader of an error where the count of `features` comes from.
    """
    kind = next(kind for kind in GATE_COUNTS if isinstance(params, kind))
    dense, gates = kind is DenseParams, GATE_COUNTS[kind]
    defining = "input_kernel" if dense else "hidden_kernel"
    shape = shape_of(getattr(params, defining))
    if len(shape) != 2 or shape[1] == 0 or not (dense or shape[1] == gates * shape[0]):
        layout = "(F, H)" if dense else f"(H, {gates if gates > 1 else ''}H)"
        raise ValueError(
            f"{caller}: {name}.{defining} has shape {shape}, but {layout} is needed, with H > 0. "
            "PyTorch stores the transpose."
        )
    size = shape[1] // gates
    for field, needed in parameter_shapes(kind, features, size).items():
        value = getattr(params, field)
        if shape_of(value) != needed and (value is not None or field == "input_kernel"):
            inputs = f" and {source}. {_FEATURES_LAST}" if field == "input_kernel" else "."
            raise ValueError(
                f"{caller}: {name}.{field} has shape {shape_of(value)}, but {needed} is needed "
                f"for {size} hidden units{inputs}"
            )
    return size


def zero_state(kind: type, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """The default state of the cell that has parameters of type `kind`."""
    if issubclass(kind, LSTMParams):
        return LSTMState(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
    return jnp.zeros(shape, dtype)


def batch_shape(caller: str, shape: Any) -> tuple[Any, ...]:
    """Returns the sizes of the batch axes, from one int or several. They may be symbolic."""
    sizes = shape if arguments.is_sequence(shape) else [shape]
    return tuple(
        size
        if jax.export.is_symbolic_dim(size)
        else arguments.integer(caller, "batch_shape", size, minimum=0)
        for size in sizes
    )


def result_and_working_types(caller: str, *trees: Any) -> tuple[jnp.dtype, jnp.dtype]:
    """The promoted type of all the leaves, and the type to compute in: float32 at least."""
    leaves = jax.tree.leaves(trees)
    result = arguments.float_type(
        *(arguments.as_array(caller, "params and state", a) for a in leaves)
    )
    return result, arguments.accumulator_type(result)


def cast(tree: Any, dtype: DTypeLike | None) -> Any:
    """Every leaf of `tree` as an array of `dtype`."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def shape_of(value: ArrayLike | None) -> tuple[int, ...]:
    """The shape of a parameter, which may be missing."""
    return () if value is None else jnp.shape(value)
