"""Whole networks under `layerkit.accelerate`, beside layerkit's own layers and the peers."""

from benchmarks.networks.command import main

__all__ = ["main"]
