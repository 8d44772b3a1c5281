"""The half of `from_torch` that imports torch: from a source to a `Program` for each call."""
