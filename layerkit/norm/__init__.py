"""Normalisation layers as pure functions."""

from layerkit.norm.functions import batch_norm_inference, batch_norm_train

__all__ = ["batch_norm_inference", "batch_norm_train"]
