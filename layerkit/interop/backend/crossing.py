"""Tensors as arrays and back, without copies, whatever the order of their axes in memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from layerkit.interop import widths

# The axes from the slowest in memory to the fastest, or None if that is their own order.
Order = tuple[int, ...] | None


def memory_order(x: torch.Tensor) -> Order:
    if x.is_contiguous():
        return None
    return tuple(sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True))


def is_dense(x: torch.Tensor) -> bool:
    return as_stored(x.detach(), memory_order(x)).is_contiguous()


def as_stored(x: Any, order: Order) -> Any:
    """A tensor or an array, with its axes in the order of memory."""
    if order is None:
        return x
    return x.permute(order) if isinstance(x, torch.Tensor) else x.transpose(order)


def as_meant(x: Any, order: Order) -> Any:
    """The inverse of `as_stored`."""
    return as_stored(x, order and tuple(np.argsort(order).tolist()))


def lend(x: torch.Tensor, order: Order) -> np.ndarray:
    """JAX reads a NumPy array in place too, and takes one far sooner than it takes DLPack."""
    x = as_stored(x.detach(), order).resolve_neg().contiguous()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(jnp.bfloat16)
    if x.dtype == torch.int64 and not widths.has_x64():
        return widths.as_type("an input", x.numpy(), np.dtype(np.int32))
    return x.numpy()


def adopt(arrays: Sequence[jax.Array], others: Sequence[Any]) -> list[torch.Tensor]:
    """Tensors that PyTorch may write to: none shares memory with another, or with one of `others`.

    JAX hands the same buffer on where a value is returned unchanged, or twice.
    """
    taken = {
        x.ctypes.data if isinstance(x, np.ndarray) else x.unsafe_buffer_pointer() for x in others
    }
    tensors = []
    for array in arrays:
        tensor = torch.from_dlpack(array)
        tensors.append(tensor.clone() if tensor.data_ptr() in taken else tensor)
        taken.add(tensor.data_ptr())
    return tensors
