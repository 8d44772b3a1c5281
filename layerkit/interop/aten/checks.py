"""Raises where PyTorch does, on values that are known only when the program runs."""

from typing import Any

import jax.numpy as jnp

from layerkit._core import failures
from layerkit.interop.aten.table import Array, is_integer


def indices_below(size: int, indices: Array, what: str, *, from_end: bool = False) -> Array:
    """`what` names one index, as in "an embedding's index". `from_end` allows negative ones."""
    low = -size if from_end else 0
    message = f"from_torch: {what} is {{}}, which is out of range. Pass {low} to {size - 1}."
    return failures.require_between(indices, low, size, message)


def require(holds: Array, complaint: str) -> Array:
    """A scalar that is true, if every entry of `holds` is. The caller's result must read it."""
    return failures.require(holds.all(), f"from_torch: {complaint}")


def provided(holds: Array, x: Array, complaint: str) -> Array:
    """`x`, provided that every entry of `holds` is true."""
    invalid = jnp.iinfo(x.dtype).max if is_integer(x) else jnp.nan
    return jnp.where(require(holds, complaint), x, invalid)


def probabilities(x: Array, what: str) -> Array:
    return provided(
        (x >= 0) & (x <= 1), x, f"{what} is NaN, or outside [0, 1]. Pass probabilities."
    )


def divisor(y: Any) -> Any:
    """Of an integer division."""
    complaint = "an integer is divided by zero. Mask the zeros, or divide floats."
    if isinstance(y, Array):
        return provided(y != 0, y, complaint)
    if y == 0:
        raise ValueError(f"from_torch: {complaint}")
    return y
