"""Runs any JAX function on layerkit's kernels, unedited."""

from layerkit.acceleration.freezing import freeze
from layerkit.acceleration.functions import accelerate
from layerkit.acceleration.reports import report

__all__ = ["accelerate", "freeze", "report"]
