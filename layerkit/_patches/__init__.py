"""Runs a model over a large volume in overlapping patches, and blends the results."""

from layerkit._patches.functions import sliding_window

__all__ = ["sliding_window"]
