"""3D convolution, its transpose and its kernel gradient."""
