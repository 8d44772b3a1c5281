"""Normalisation layers as pure functions."""

from layerkit.norm.functions import batch_norm_inference, batch_norm_train, group_norm

__all__ = ["batch_norm_inference", "batch_norm_train", "group_norm"]
