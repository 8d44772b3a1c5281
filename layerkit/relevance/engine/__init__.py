"""The engine behind `explain`. It reads primitives, so it needs no list of module types.

1. Trace: `_core.capture` finds the model's arrays, and `tracing` inlines its jaxpr into a `graph`.
2. Group: `facts` tags each value, and `grouping` turns the equations that relevance reaches into
   `layers`, with the help of `folding` and `patterns`. `assignment` gives them names and rules.
3. Propagate: `forward` computes the values, and `propagation` passes relevance back, by the
   formulas in `treatments`. Both run convolutions and pools on `kernels`.

`meshes` wraps the last two steps where the model's arrays have explicit mesh axes.
"""
