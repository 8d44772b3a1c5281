"""Loads weights that PyTorch saved. It never imports torch."""

from layerkit.interop.loading import load_torch

__all__ = ["load_torch"]
