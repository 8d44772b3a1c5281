"""Any JAX function as a graph, and the layers in it.

`tracing` turns a jaxpr into a `graph`, and `evaluation` runs one. `operations` sorts JAX's
primitives, `axes` follows an axis through them, and `numbers` computes what needs no input. The
`layers` are written in the words of `matching`, and run on `views`.
"""
