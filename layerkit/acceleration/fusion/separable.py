"""Two convolutions along different axes, with no activation between them, in a cheaper order.

Most networks for EEG begin so: each electrode is filtered in time, and then the electrodes are
mixed. That makes a large volume only to sum it away. By linearity the two can be *merged* into one
convolution, or, where the second takes each filter apart, *swapped*.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from layerkit._graph.graph import Graph, Node
from layerkit._graph.matching import following
from layerkit.acceleration.fusion import chains, gradient
from layerkit.acceleration.fusion.chains import Chain
from layerkit.acceleration.fusion.definition import FusedSpec, Join, Operands, Specs
from layerkit.conv3d.convolution.definition import conv
from layerkit.conv3d.geometry import Axis, Geometry

Array = jax.Array

# The two as written may suit Winograd's method better, so a small saving is not taken.
_LEAST_SAVING = 2


def pairs(graph: Graph, found: Sequence[Chain]) -> Iterator[tuple[Join, Chain, Chain]]:
    consumers = graph.sole_consumers()
    plain = {chain.convolution: chain for chain in found if chains.is_plain(chain)}
    for node, first in plain.items():
        reader = following(first.last.output, consumers, chains.keeps_entries)[1]
        if not (node and reader and reader in plain) or first.activation or first.residual:
            continue
        second = plain[reader]
        is_next = chains.origin(second.parts[0].source) is first.last.output
        if is_next and _commute(node, reader) and (join := _cheapest(node, reader)):
            yield join, first, second


def _is_idle(axis: Axis) -> bool:
    return axis.window == axis.stride == 1 and axis.low == axis.high == 0


def _commute(first: Node, second: Node) -> bool:
    """The second's padding would hold zeros, and not the first's bias."""
    specs = first.params["spec"], second.params["spec"]
    axes = zip(*(spec.geometry for spec in specs), strict=True)
    return (
        first.name is second.name is conv
        and not any(spec.is_exact for spec in specs)
        and first.output.shape == second.inputs[0].shape
        and specs[0].groups == 1
        and all((_is_idle(a) or _is_idle(b)) and b.low == b.high == 0 for a, b in axes)
    )


def _cheapest(first: Node, second: Node) -> Join | None:
    """Counts multiplications."""
    (*early, inputs, _), (*late, per_group, outputs) = (
        node.inputs[1].shape for node in (first, second)
    )
    early_taps, late_taps = math.prod(early), math.prod(late)
    results = math.prod(second.output.shape)
    as_written = (
        math.prod(first.output.shape) * early_taps * inputs + results * late_taps * per_group
    )
    costs: dict[Join, float] = {
        _merged: early_taps * late_taps * inputs * (results + per_group * outputs)
    }
    if inputs == per_group == 1:
        sizes = _mixing(first.params["spec"].geometry, second.params["spec"].geometry).output_size
        mixed = first.output.shape[0] * math.prod(sizes) * outputs
        costs[_swapped] = mixed * late_taps + results * early_taps
    best = min(costs, key=costs.__getitem__)
    return best if _LEAST_SAVING * costs[best] <= as_written else None


def _idle(size: int) -> Axis:
    return Axis(size, size, 1, 1, 1, 0, 0)


def _mixing(first: Geometry, second: Geometry) -> Geometry:
    """The second's window over the first's input."""
    axes = zip(first, second, strict=True)
    return Geometry(tuple(b if _is_idle(a) else _idle(a.size) for a, b in axes))


def _merged(specs: Specs, first: Operands, second: Operands) -> Array:
    groups = specs[1].conv.groups
    early, late = _in_groups(_scaled(first), groups), _in_groups(second.kernel, groups)
    kernel = jnp.einsum("...igf,...fgo->...igo", early, late, precision="highest")
    axes = zip(specs[0].conv.geometry, specs[1].conv.geometry, strict=True)
    geometry = Geometry(tuple(b if _is_idle(a) else a for a, b in axes))
    spec = dataclasses.replace(_with(specs[1], geometry, 1), before=specs[0].before)
    kernel, bias = kernel.reshape(*kernel.shape[:-2], -1), _bias(first, second, groups)
    return gradient.fused_conv(
        spec, second._replace(x=first.x, affine=first.affine, kernel=kernel, bias=bias)
    )


def _swapped(specs: Specs, first: Operands, second: Operands) -> Array:
    groups, outputs = specs[1].conv.groups, second.kernel.shape[-1]
    mixing = _mixing(specs[0].conv.geometry, specs[1].conv.geometry)
    mixed = gradient.fused_conv(
        _with(specs[0], mixing, 1), first._replace(kernel=second.kernel, scale=None, bias=None)
    )
    axes = zip(specs[0].conv.geometry, mixing.output_size, strict=True)
    filtering = Geometry(tuple(_idle(size) if _is_idle(a) else a for a, size in axes))
    kernel = jnp.repeat(_scaled(first), outputs // groups, -1)
    return gradient.fused_conv(
        _with(specs[1], filtering, outputs),
        second._replace(x=mixed, kernel=kernel, bias=_bias(first, second, groups)),
    )


def _with(spec: FusedSpec, geometry: Geometry, groups: int) -> FusedSpec:
    convolution = dataclasses.replace(spec.conv, geometry=geometry, groups=groups)
    return dataclasses.replace(spec, conv=convolution)


def _in_groups(array: Array, groups: int) -> Array:
    return array.reshape(*array.shape[:-1], groups, -1)


def _scaled(first: Operands) -> Array:
    return (
        first.kernel if first.scale is None else first.kernel * first.scale.reshape(1, 1, 1, 1, -1)
    )


def _bias(first: Operands, second: Operands, groups: int) -> Array | None:
    """The second's own, and what it makes of the first's."""
    if first.bias is None:
        return second.bias
    early, late = _in_groups(first.bias, groups), _in_groups(second.kernel, groups)
    passed = jnp.einsum("gf,dhwfgo->go", early, late, precision="highest").ravel()
    passed = passed if second.scale is None else passed * second.scale
    return passed if second.bias is None else passed + second.bias
