"""Joins a convolution, a norm, an activation and a residual sum, so that they pass memory once.

It works on a program whose layers have been replaced, and so sees only layerkit's ops, in the
kernels' layout. A model that was written in those ops gains as much as any other.
"""
