"""Benchmarks of layerkit against its peers. Run them with `make bench`."""
