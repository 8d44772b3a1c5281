"""Moves a padding before a convolution, or a crop after it, into the convolution's own padding."""

import dataclasses
from collections.abc import Sequence

from layerkit._graph import numbers
from layerkit._graph.graph import Graph, Node, Value, reshaped
from layerkit._graph.matching import following
from layerkit.acceleration.fusion import chains
from layerkit.conv3d.convolution.definition import conv
from layerkit.conv3d.geometry import Geometry

# What is added before and after each of the depth, the height and the width.
Margins = Sequence[tuple[int, int]]


def absorb(graph: Graph) -> None:
    """Rewrites the graph in place. Its convolutions can then run only as chains."""
    consumers = graph.sole_consumers()
    for node in [node for node in graph.nodes if chains.is_op(node, conv)]:
        _absorb_padding(graph, node)
        _, crop = following(node.output, consumers, chains.keeps_entries)
        if crop and crop.name == "slice" and max(crop.params["strides"] or [1]) == 1:
            _absorb_crop(graph, node, crop)
    graph.prune(keep_effects=True)


def _absorb_padding(graph: Graph, node: Node) -> None:
    pad = chains.origin(node.inputs[0]).made_by("pad")
    if pad is None or numbers.literal(pad.inputs[1]) != 0:
        return
    config = pad.params["padding_config"]
    margins = _along_volume(node.inputs[0], pad.output, [each[:2] for each in config])
    if not margins or any(each[2] or min(each) < 0 for each in config) or 0 in pad.inputs[0].shape:
        return
    axes = [
        axis._replace(size=axis.size - low - high, low=axis.low + low, high=axis.high + high)
        for axis, (low, high) in zip(node.params["spec"].geometry, margins, strict=True)
    ]
    samples, *_, channels = node.inputs[0].shape
    reshape = reshaped(pad, pad.inputs[0], (samples, *(axis.size for axis in axes), channels))
    graph.insert_before(node, [reshape])
    node.inputs[0] = reshape.output
    node.params["spec"] = dataclasses.replace(node.params["spec"], geometry=Geometry(tuple(axes)))


def _absorb_crop(graph: Graph, node: Node, crop: Node) -> None:
    """As at the end of a causal convolution. The outputs that go must be those of the padding."""
    bounds = crop.params["start_indices"], crop.params["limit_indices"], crop.inputs[0].shape
    cut = [(first, size - end) for first, end, size in zip(*bounds, strict=True)]
    if not (margins := _along_volume(node.output, crop.inputs[0], cut)):
        return
    axes = [
        axis._replace(
            output_size=axis.output_size - low - high,
            low=axis.low - low * axis.stride,
            high=axis.high - high * axis.stride,
        )
        for axis, (low, high) in zip(node.params["spec"].geometry, margins, strict=True)
    ]
    if any(min(axis.low, axis.high, axis.output_size - 1) < 0 for axis in axes):
        return
    node.params["spec"] = dataclasses.replace(node.params["spec"], geometry=Geometry(tuple(axes)))
    samples, *_, channels = node.output.shape
    shape = samples, *(axis.output_size for axis in axes), channels
    node.output.aval = node.output.aval.update(shape=shape)
    reshape = reshaped(crop, node.output, crop.output.shape)
    reshape.outputs, crop.output.producer = crop.outputs, reshape
    graph.nodes[graph.nodes.index(crop)] = reshape


def _along_volume(volume: Value, value: Value, margins: Margins) -> Margins | None:
    """The margins of `value`, if it is `volume` but for axes of size 1, and they are spatial."""
    own = [(size, each) for size, each in zip(value.shape, margins, strict=True) if size > 1]
    lost = any(any(each) for size, each in zip(value.shape, margins, strict=True) if size <= 1)
    if lost or [size for size, _ in own] != [size for size in volume.shape if size > 1]:
        return None
    each = (margin for _, margin in own)
    samples, *spatial, channels = (next(each) if size > 1 else (0, 0) for size in volume.shape)
    return None if any((*samples, *channels)) else spatial
