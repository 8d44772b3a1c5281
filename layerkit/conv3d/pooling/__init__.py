"""Max pooling, its inverse, and average pooling."""
