"""Types and values between PyTorch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def exact_type(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise NotImplementedError(
            f"from_torch: JAX has no type like {dtype}. Compute in a wider one, as after .float()."
        )
    return jnp.dtype(name)


def jax_type(dtype: torch.dtype) -> np.dtype:
    """64-bit types become 32-bit ones, unless `jax_enable_x64` is set."""
    return jax.dtypes.canonicalize_dtype(exact_type(dtype))


def torch_type(dtype: np.dtype) -> torch.dtype:
    """JAX's int32 is its default integer, as int64 is PyTorch's, and some ops take no other."""
    return torch.int64 if dtype == np.int32 else getattr(torch, dtype.name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, so that it does not follow a tensor that PyTorch goes on training."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    # NumPy cannot take PyTorch's bfloat16.
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.array((tensor.float() if is_narrow else tensor).numpy(), exact_type(tensor.dtype))
