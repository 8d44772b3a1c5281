"""Brings PyTorch's models and weights to JAX, and sends the weights back.

Only `from_torch` imports torch, when it is called.
"""

from layerkit.interop.conversion import from_torch
from layerkit.interop.loading import load_torch
from layerkit.interop.modules import Frozen
from layerkit.interop.saving import torch_state_dict

__all__ = ["Frozen", "from_torch", "load_torch", "torch_state_dict"]
