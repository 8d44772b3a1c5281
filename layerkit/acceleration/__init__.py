"""Runs any JAX function on layerkit's kernels, unedited."""

from layerkit.acceleration.functions import accelerate
from layerkit.acceleration.reports import report

__all__ = ["accelerate", "report"]
