"""Any JAX function as a graph, and the layers that can be recognised in it.

`tracing` turns a jaxpr into a `graph`, and `evaluation` runs one. `operations` sorts JAX's
primitives, and `axes` follows an axis through them. `patterns` and `curves` recognise what several
equations compute together, and `numbers` what they compute without any input.
 `convolution`, `pooling` and `recurrence` run an equation on layerkit's
kernels, whichever library wrote it.
"""
