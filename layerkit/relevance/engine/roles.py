"""The patterns that depend on what `facts` has found: weights, embeddings and norms."""

import jax.numpy as jnp

from layerkit._graph import matching
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import Node, Value
from layerkit._graph.layers import resize, softmax
from layerkit._graph.matching import source
from layerkit._graph.operations import BILINEAR, SUMS_OVER_DEVICES, VIEWS
from layerkit.conv3d.resizing.definition import resample


def is_marked_gate(node: Node) -> bool:
    return node.params.get("role") == "gate"


def softmax_axes(node: Node) -> set[int]:
    """The axes that it normalises, if it ends a softmax or a log-softmax."""
    match = node.dependents and (softmax.softmax(node) or softmax.log_softmax(node))
    return set(match.axes) if match else set()


def sums_of_squares(variance: Value) -> list[Node]:
    """The reductions that a variance is made by."""
    made = matching.history(variance, lambda node: node.output.facts.role == "variance")
    sums = (v.made_by("reduce_sum", *SUMS_OVER_DEVICES) for v in made if v.facts.role == "variance")
    return list(filter(None, sums))


def is_weighted(node: Node) -> bool:
    """Whether it is a convolution or a matrix product of the data with a kernel."""
    is_product = node.name in BILINEAR and len(node.dependents) == 1
    return is_product and not is_resize(node) and not node.output.has_type(jnp.complexfloating)


def is_resize(node: Node) -> bool:
    """Whether it is a linear `resize3d`, or a product with a matrix like `jax.image.resize`'s."""
    if node.name is resample:
        return True
    kernels = [value for value in node.inputs if not value.dependent and node.name in BILINEAR]
    computed = (each for each in kernels if each.facts.positional and not each.facts.stored)
    return any(resize.interpolates(node, weights) for weights in computed)


def looked_up_tokens(node: Node) -> list[Value]:
    """The integers of `x` by which it looks rows up in a constant table, or makes one-hot rows."""
    if node.name in ("gather", "dynamic_slice"):
        return [] if node.inputs[0].dependent else node.dependents
    equal = node.inputs[0].made_by("eq") if node.name == "convert_element_type" else None
    if equal and any(v.facts.positional and not v.facts.stored for v in equal.inputs):
        return [value for value in equal.dependents if value.has_type(jnp.integer)]
    return []


def adds_position_embedding(node: Node) -> bool:
    """Whether it adds a constant that differs by position and by feature, and ends no norm."""
    if node.name != "add" or len(node.dependents) != 1 or not node.output.has_type(jnp.floating):
        return False
    constant, signal = sorted(node.inputs, key=lambda value: value.dependent)
    # The batch axis is left out, so that the answer is the same for a batch of one.
    if len(varying_axes(constant) - ({0} if len(constant.shape) > 2 else set())) < 2:
        return False
    scaled = source(signal).made_by("mul")
    return not (scaled and all(value.shape for value in scaled.inputs))


def shifts_norm(node: Node) -> bool:
    """Whether it adds a constant to what has been divided by its standard deviation."""
    if node.name != "add" or len(node.dependents) != 1:
        return False
    scaled = source(node.dependents[0], VIEWS | {"mul"}).made_by("mul", "div")
    return bool(scaled and any(value.facts.role == "deviation" for value in scaled.inputs))
