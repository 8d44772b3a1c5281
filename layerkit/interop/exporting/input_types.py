"""The type in which PyTorch gets each argument."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from layerkit.interop import trees
from layerkit.interop.calls import is_array
from layerkit.interop.exporting.tensors import jax_type, torch_type


def type_now(original: torch.dtype, dtype: np.dtype) -> torch.dtype:
    """`original`, if that is an integer type which JAX holds as `dtype`."""
    is_kept = (
        not (original.is_floating_point or original.is_complex) and jax_type(original) == dtype
    )
    return original if is_kept else torch_type(jax.dtypes.canonicalize_dtype(dtype))


class InputTypes:
    """PyTorch's layers promote nothing, so a scan of any type takes that of the weights."""

    def __init__(self, example: Any) -> None:
        arrays = trees.outline(example, is_array)[1]
        self._examples = {
            slot: value.dtype if isinstance(value, torch.Tensor) else torch_type(value.dtype)
            for slot, value in arrays.items()
            if isinstance(value, torch.Tensor) or jnp.issubdtype(value.dtype, jnp.floating)
        }
        self._from_numpy = {slot for slot, x in arrays.items() if not isinstance(x, torch.Tensor)}

    def of(
        self,
        slot: trees.Slot,
        dtype: np.dtype,
        weights: Iterable[tuple[torch.dtype, torch.dtype]],
        *,
        casts_booleans: bool,
    ) -> torch.dtype:
        """`weights` gives each one's type in the source, and its type now."""
        example = self._examples.get(slot)
        own = torch_type(jax.dtypes.canonicalize_dtype(dtype))
        if own.is_complex or (own == torch.bool and not casts_booleans):
            return own
        if not (own.is_floating_point or (example and example.is_floating_point)):
            return type_now(example, dtype) if example else own
        floats = (pair for pair in weights if pair[0].is_floating_point)
        before, after = next(floats, (None, own if own.is_floating_point else torch.float32))
        if example is None or example == before or slot in self._from_numpy or before is None:
            return after
        return type_now(example, dtype) if example.is_floating_point else own
