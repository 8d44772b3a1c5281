"""A pointwise convolution in the kernel of its reader, so that its wide volume is never stored."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit._graph.graph import Graph, Node
from layerkit._graph.matching import following
from layerkit.acceleration.fusion import chains, definition, gradient, native
from layerkit.acceleration.fusion.chains import Chain
from layerkit.acceleration.fusion.definition import Join, Operands, Specs
from layerkit.conv3d.convolution.definition import conv

Array = jax.Array

# A smaller volume stays in the last cache. The others are limits of `csrc/conv/expansion.h`.
_FEWEST_ENTRIES, _MOST_INPUTS, _LINE_FLOATS = 1 << 18, 128, 16
# Limits of `csrc/conv/direct/depthwise.cc`.
_MOST_TAPS, _MOST_STRIDE, _FEWEST_OUTPUTS = 7, 2, 5


def pairs(graph: Graph, found: Sequence[Chain]) -> Iterator[tuple[Join, Chain, Chain]]:
    """Each chain that widens a large volume, with the one that alone reads it."""
    consumers = graph.sole_consumers()
    plain = {chain.convolution: chain for chain in found if chains.is_plain(chain)}
    for first in plain.values():
        if not (first.convolution and chains.is_pointwise(first.convolution)):
            continue
        inputs, wide = first.convolution.inputs[0].shape[-1], first.convolution.output.shape
        suits = inputs <= min(_MOST_INPUTS, wide[-1] // 2) and wide[-1] % _LINE_FLOATS == 0
        if first.residual or not suits or math.prod(wide) < _FEWEST_ENTRIES:
            continue
        steps, reader = following(
            first.last.output,
            consumers,
            lambda node: chains.keeps_entries(node) or chains.is_op(node, definition.activate),
        )
        if (second := plain.get(reader)) is None or reader is None:
            continue
        (part,), activations = second.parts, [n for n in steps if not chains.keeps_entries(n)]
        is_next = chains.origin(part.source) is first.last.output and not (part.norm or part.gate)
        has_one_activation = len(activations) + bool(first.activation) <= 1
        fits = reader.inputs[0].shape == wide and (_narrows(reader) or _passes_by_lines(reader))
        if is_next and has_one_activation and fits:
            yield both, first, second


def _narrows(reader: Node) -> bool:
    is_narrower = reader.output.shape[-1] < reader.inputs[0].shape[-1]
    return is_narrower and chains.is_pointwise(reader) and chains.reads_once(reader)


def _passes_by_lines(reader: Node) -> bool:
    """Whether it is depthwise, and its kernel keeps each line of input while it is read."""
    spec = reader.params["spec"]
    depth, height, width = spec.geometry
    return (
        reader.name is conv
        and spec.groups == reader.inputs[0].shape[-1] == reader.output.shape[-1]
        and depth.window == height.dilation == width.dilation == 1
        and width.window <= _MOST_TAPS
        and width.stride <= _MOST_STRIDE
        and width.output_size >= _FEWEST_OUTPUTS
    )


def _chained(layer: Any, specs: Specs, first: Operands, second: Operands) -> Array:
    return layer(specs[1], second._replace(x=layer(specs[0], first)))


def expand_and_project(specs: Specs, first: Operands, second: Operands) -> Array:
    return _chained(definition.fused_conv, specs, first, second)


def _native(library: Any, specs: Specs, first: Operands, second: Operands) -> Array:
    kernel = first.kernel[0, 0, 0].T if specs[0].transposed else first.kernel[0, 0, 0]
    kernel = kernel if first.scale is None else kernel * first.scale[None]
    spec = dataclasses.replace(specs[1], before=specs[0].before)
    expansion = native.Expansion(kernel, first.bias, specs[0].after or specs[1].before)
    return native.fused_conv(
        library, spec, second._replace(x=first.x, affine=first.affine), expansion
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _both(specs: Specs, first: Operands, second: Operands) -> Array:
    """The gradients need the wide volume. So where they are taken, the two run apart."""
    forms, backend = (expand_and_project, _native), specs[0].conv.backend
    return dispatch.run(backend, *forms, specs, first, second, samples=len(first.x))


both = differentiable(_both, expand_and_project)

_both.defvjp(
    lambda specs, *inputs: jax.vjp(
        functools.partial(_chained, gradient.fused_conv, specs), *inputs
    ),
    lambda _, pullback, dy: pullback(dy),
)
