"""Replaces the two steps of a norm that pass over the whole volume, however it is written.

`moments` sums `x` and its squares, and `scaling` scales and shifts `x` by small arrays. Each is
replaced by an expression that is equal to it, with all its derivatives. What lies between them
works on the statistics alone, and stays as the function has it: its `ε`, its divisor, a
`stop_gradient`, a mean over devices, an update of running statistics.

Their work is jitted, so that JAX traces and differentiates it once for all norms of one shape.
"""
