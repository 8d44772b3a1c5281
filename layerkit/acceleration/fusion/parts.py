"""Writes activations and layerkit's own norms as the ops that chains are made of."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np

from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers import activation
from layerkit._graph.rows import backend, keep_shape, without
from layerkit._graph.views import View
from layerkit.acceleration.fusion import chains, gradient
from layerkit.acceleration.fusion.definition import ActivateSpec
from layerkit.norm import gradient as norms
from layerkit.norm.definition import NormSpec, train


def find(graph: Graph) -> Iterator[Node]:
    consumers, readers = graph.sole_consumers(), graph.readers()
    for node in graph.nodes:
        if chains.is_op(node, train):
            run = functools.partial(_norm_in_two_steps, node.params["spec"])
            yield node.as_layer("norm", run, is_listed=False)
        elif (
            node.outputs
            and _is_volume(node.output)
            and (
                match := activation.rectifier(node)
                or activation.gated(node, consumers)
                or activation.piecewise(node, readers)
            )
        ):
            function, x = match
            run = functools.partial(_activate, function)
            if x.aval == node.output.aval:
                yield node.as_layer(str(function), run, [x], is_listed=False)


def _is_volume(x: Value) -> bool:
    has_entries = len(x.shape) > 1 and all(x.shape)
    return has_entries and x.dtype in (np.float32, np.float16, jax.dtypes.bfloat16)


def _activate(function: activation.Activation, x: View) -> list[View]:
    x, spec = x.expanded(), ActivateSpec(function, NormSpec((), 0.0, backend()))
    return [View(gradient.activate(spec, x.memory, None), x.layout)]


def _norm_in_two_steps(spec: NormSpec, x: View, scale: View, bias: View) -> list[View]:
    """The output, the mean and the variance. The second step can be fused."""
    shape, axes = x.shape, spec.axes
    if x.is_in_order and axes and axes == tuple(range(axes[0], axes[-1] + 1)):
        # XLA computes a volume again for each shape that it is read in.
        own_shape, own_axes = keep_shape(x.memory.shape, shape, axes)
        if own_axes and own_shape[-1] == shape[-1] and own_axes[-1] + 1 < len(own_shape):
            shape, axes = own_shape, own_axes
    spec, data = dataclasses.replace(spec, axes=axes), x.reshape(shape).array()
    mean, var = norms.moments(spec, data, None)
    weights = (each.array().reshape(without(shape, axes)) for each in (scale, bias))
    y = norms.normalize(spec, data, mean, var, *weights, None)
    return [View.of(y).reshape(x.shape), *(View.of(s).reshape(scale.shape) for s in (mean, var))]
