"""The engine behind `explain`. It reads primitives, so it needs no list of module types.

1. Trace: `model` makes one flat graph of the model, with `layerkit._graph`.
2. Group: `facts` tags each value, and `grouping` makes a `plan` of the equations that relevance
   reaches, with the help of `classification`, `elementwise` and `folding`. `assignment` gives its
   layers names and rules. `logits`, `channels` and `competition` find where relevance starts.
   `routes` cuts out the part that `start_at`, `through` and `stop_at` ask for.
3. Propagate: `forward` computes the values, and `propagation` passes relevance back, by the
   formulas in `treatments`. Where a norm's deviation is measured, `deletion` does so under both
   treatments, and keeps the better one for each sample.

`meshes` wraps the last step where the model's arrays have explicit mesh axes.
"""
