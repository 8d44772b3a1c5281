"""Brings PyTorch's models and weights to JAX, and sends the weights back.

Only `from_torch` and the backend of `torch.compile` import torch, when they are called.
"""

from layerkit.interop.conversion import from_torch
from layerkit.interop.files import load, save
from layerkit.interop.loading import load_torch
from layerkit.interop.modules import Frozen
from layerkit.interop.saving import torch_state_dict

__all__ = ["Frozen", "from_torch", "load", "load_torch", "save", "torch_state_dict"]
