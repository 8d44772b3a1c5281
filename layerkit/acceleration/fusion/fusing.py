"""The pass that makes one layer of each chain, and the code that runs those."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import versions
from layerkit._graph.equations import CautiousWalker
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers import affine, dense
from layerkit._graph.layers.activation import Activation
from layerkit._graph.rows import backend
from layerkit._graph.views import View
from layerkit.acceleration.fusion import (
    borders,
    chains,
    directions,
    expansions,
    gradient,
    kernel_layout,
    means,
    separable,
    siblings,
)
from layerkit.acceleration.fusion.chains import Chain, Prologue
from layerkit.acceleration.fusion.definition import (
    ActivateSpec,
    Affine,
    FusedSpec,
    Join,
    Operands,
    activate,
)
from layerkit.conv3d.convolution import gradient as convolutions
from layerkit.conv3d.convolution.definition import conv, transpose
from layerkit.norm.definition import NormSpec, gain, normalize, train

Array = jax.Array
Arrays = Mapping[Value, Array]


def may_gain(graph: Graph, layers: Sequence[Node]) -> bool:
    has_link = any(
        node.layer and node.layer.run and node.layer.kind in (affine.KIND, dense.KIND)
        for node in layers
    ) or any(
        node.name == "conv_general_dilated" or chains.is_op(node, conv, transpose, normalize, train)
        for node in graph.nodes
    )
    has_link |= sum(map(directions.is_recurrence, graph.nodes)) > 1
    return has_link and backend().implementation != "xla"


def _stays_a_call(equation: Any) -> bool:
    """JAX differentiates a `jit` once for all calls of one shape, so few are opened."""
    if equation.primitive.name != "jit":
        return False
    inner = versions.open_jaxpr(equation.params["jaxpr"])[0].eqns
    return not any(
        each.params.get("op") in (conv, transpose, normalize, activate) for each in inner
    )


def fuse(jaxpr: Any) -> Graph:
    graph = CautiousWalker("meaning", accelerated="faster", keeps_whole=_stays_a_call).graph(jaxpr)
    borders.absorb(graph)
    kernel_layout.exchange_channels(graph)
    found = list(chains.ChainFinder(graph).chains())
    kernels = (kernel_layout.find(chain.convolution) for chain in found if chain.convolution)
    pairs = (
        _layer(*links, join=join)
        for kind in (expansions, separable)
        for join, *links in kind.pairs(graph, found)
    )
    others = (layer for kind in (directions, means, siblings) for layer in kind.find(graph))
    return graph.with_layers([*filter(None, kernels), *map(_layer, found), *pairs, *others])


def _inputs(chain: Chain) -> list[Value]:
    weighted = filter(None, (chain.convolution, chain.norm, *(part.norm for part in chain.parts)))
    inputs = [part.source for part in chain.parts] + [v for n in weighted for v in n.inputs[1:]]
    return [*inputs, *filter(None, [chain.residual, *(part.gate for part in chain.parts)])]


def _layer(*links: Chain, join: Join | None = None) -> Node:
    """Of one chain, or of two that `join` computes together."""
    first, last = links[0], links[-1]
    inputs = [*_inputs(first), *(_inputs(last)[1:] if links[1:] else ())]

    def run(*views: View) -> list[Array]:
        values = {value: view.array() for value, view in zip(inputs, views, strict=True)}
        if join:
            specs, operands = zip(*(_last_part(link, values) for link in links), strict=True)
            y = join(specs, *operands)
        else:
            y = (_convolve if last.convolution else _activate)(last, values)
        return [y.reshape(last.last.output.shape)]

    words = [word for link in links for word in _describe(link)]
    return (first.convolution or first.last).as_layer(
        f"fused: {' + '.join(words)}", run, inputs, last.last.outputs, is_listed=len(words) > 1
    )


def _describe(chain: Chain) -> list[str]:
    steps: list[tuple[Any, str]] = []
    for part in chain.parts:
        steps += [(part.norm, "norm"), (part.activation, str(_activation(part.activation)))]
        steps += [(part.gate, "gate")]
    steps += [(chain.parts[1:], "concatenation"), (chain.convolution, "convolution")]
    steps += [(chain.norm, "norm"), (chain.residual, "sum")]
    steps += [(chain.activation, str(_activation(chain.activation)))]
    return [word for step, word in steps if step]


def _activation(node: Node | None) -> Activation:
    return node.params["spec"].activation if node else Activation()


def _affine(norm: Node, values: Arrays, samples: int | None = None) -> Affine:
    statistics = (values[value] for value in norm.inputs[1:])
    shape = samples and (chains.matrix_shape(norm), samples)
    return _coefficients(norm.params["spec"], shape, *statistics)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _coefficients(
    spec: NormSpec, shape: Any, mean: Array, var: Array, scale: Array, bias: Array
) -> Affine:
    """`shape` is None, or that of the norm's matrix and the samples that it is repeated for."""
    affine = Affine(mean, gain(spec, var, scale), bias)
    if shape is None:
        return affine
    matrix, samples = shape
    return Affine(*(jnp.broadcast_to(a.reshape(matrix), (samples, matrix[1])) for a in affine))


def _activate(chain: Chain, values: Arrays) -> Array:
    (part,), spec = chain.parts, chain.last.params["spec"]
    x = values[part.source]
    if part.norm is None:
        return gradient.activate(spec, x, None)
    spec = ActivateSpec(spec.activation, part.norm.params["spec"])
    return gradient.activate(spec, x, _affine(part.norm, values))


def _convolve(chain: Chain, values: Arrays) -> Array:
    node = chain.convolution
    assert node
    if len(_describe(chain)) == 1:
        layer = convolutions.transpose if node.name is transpose else convolutions.conv
        x, kernel, *bias = (values[value] for value in node.inputs)
        return layer(node.params["spec"], x, kernel, bias[0] if bias else None)
    spec, operands = _last_part(chain, values)
    if len(chain.parts) == 2:
        x, affine = _prologue(chain.parts[0], node, values)
        first, kernel = jnp.split(operands.kernel, x.shape[-1:], 4 if spec.transposed else 3)
        before = _activation(chain.parts[0].activation)
        partial = dataclasses.replace(spec, before=before, after=Activation(), is_partial=True)
        y = gradient.fused_conv(
            partial, operands._replace(x=x, affine=affine, kernel=first, bias=None)
        )
        operands = operands._replace(kernel=kernel, residual=y)
    return gradient.fused_conv(spec, operands)


def _last_part(chain: Chain, values: Arrays) -> tuple[FusedSpec, Operands]:
    """The chain as if its input were its last part alone."""
    node = chain.convolution
    assert node
    kernel, bias = values[node.inputs[1]], values[node.inputs[2]] if node.inputs[2:] else None
    scale = None
    if chain.norm:
        centre, scale, shift = (each[0] for each in _affine(chain.norm, values, 1))
        bias = shift + scale * (-centre if bias is None else bias - centre)
    residual = values[chain.residual].reshape(node.output.shape) if chain.residual else None
    before, after = map(_activation, (chain.parts[-1].activation, chain.activation))
    spec = FusedSpec(node.params["spec"], node.name is transpose, before, after)
    return spec, Operands(*_prologue(chain.parts[-1], node, values), kernel, scale, bias, residual)


def _prologue(part: Prologue, convolution: Node, values: Arrays) -> tuple[Any, Affine | None]:
    """A part's volume, or None if the chain before gives it, and its affine map."""
    if part.source not in values:
        return None, None
    x = values[part.source].reshape(*convolution.inputs[0].shape[:-1], -1)
    if part.gate:
        gain = values[part.gate].reshape(len(x), -1).astype(jnp.float32)
        return x, Affine(jnp.zeros_like(gain), gain, jnp.zeros_like(gain))
    return x, _affine(part.norm, values, len(x)) if part.norm else None
