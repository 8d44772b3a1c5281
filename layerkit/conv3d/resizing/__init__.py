"""Resizing and adaptive average pooling."""
