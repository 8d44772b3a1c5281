"""Runs a program of layerkit's ops with its chains fused."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import versions
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Node
from layerkit.acceleration.equations import CautiousWalker
from layerkit.acceleration.fusion import chains, gradient, kernel_layout
from layerkit.acceleration.fusion.chains import Chain, Reading
from layerkit.acceleration.fusion.definition import (
    ActivateSpec,
    Activation,
    Affine,
    FusedSpec,
    Operands,
)
from layerkit.conv3d.convolution import gradient as convolutions
from layerkit.norm.definition import NormSpec, gain

Array = jax.Array
_FUSED = {name.removeprefix("layerkit_") for name in (*chains.CONVOLUTIONS, chains.NORM)}


def _stays_a_call(equation: Any) -> bool:
    """JAX differentiates a `jit` once for all calls of one shape, so few are opened."""
    if equation.primitive.name != "jit":
        return False
    inner = versions.open_jaxpr(equation.params["jaxpr"])[0].eqns
    ops = {each.params["op"].__name__ for each in inner if each.primitive.name == "layerkit_op"}
    return ops.isdisjoint({*_FUSED, "activate"})


_WALKER = CautiousWalker("meaning", accelerated="faster", keeps_whole=_stays_a_call)


def run(function: Callable[..., Any], inputs: Any, note: Callable[[str, Node], None]) -> Any:
    """Computes `function(inputs)`, on pytrees. `note(description, node)` learns of each fusion."""
    leaves, tree = jax.tree.flatten(inputs)
    jaxpr, results = jax.make_jaxpr(
        lambda *leaves: function(jax.tree.unflatten(tree, leaves)), return_shape=True
    )(*leaves)
    graph = _WALKER.graph(jaxpr)
    found = {chain.last: chain for chain in chains.Finder(graph).chains()}
    layers = filter(None, (chain.convolution for chain in found.values()))
    backends = {chains.origin(n.inputs[1]).producer: n.params["spec"].backend for n in layers}

    def compute(node: Node, values: Evaluation) -> Sequence[Any]:
        chain = found.get(node)
        subject = (chain and chain.convolution) or node
        with subject.context():
            if (
                node in backends
                and node.name == "transpose"
                and (shape := kernel_layout.as_reversal(node))
            ):
                kernel = values[node.inputs[0]].reshape(shape)
                return [
                    kernel_layout.reverse_axes(backends[node], kernel).reshape(node.output.shape)
                ]
            if chain is None:
                return node.bind([values[value] for value in node.inputs])
            if len(words := _describe(chain)) > 1:
                note(" + ".join(words), subject)
            y = (_convolve if chain.convolution else _activate)(chain, values)
            return [y.reshape(node.output.shape)]

    covered = {node for chain in found.values() for node in chain.covers}
    outputs = Evaluation(compute).evaluate(graph, leaves, covered)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _describe(chain: Chain) -> list[str]:
    steps: list[tuple[Any, str]] = []
    for part in chain.parts:
        steps += [(part.norm, "norm"), (part.activation, str(_activation(part.activation)))]
    steps += [(chain.parts[1:], "concatenation"), (chain.convolution, "convolution")]
    steps += [(chain.norm, "norm"), (chain.residual, "sum")]
    steps += [(chain.activation, str(_activation(chain.activation)))]
    return [word for step, word in steps if step]


def _activation(node: Node | None) -> Activation:
    return node.params["spec"].activation if node else Activation()


def _affine(norm: Node, values: Evaluation, samples: int | None = None) -> Affine:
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


def _activate(chain: Chain, values: Evaluation) -> Array:
    (reading,), spec = chain.parts, chain.last.params["spec"]
    x = values[reading.source]
    if reading.norm is None:
        return gradient.activate(spec, x, None)
    spec = ActivateSpec(spec.activation, reading.norm.params["spec"])
    return gradient.activate(spec, x, _affine(reading.norm, values))


def _convolve(chain: Chain, values: Evaluation) -> Array:
    assert chain.convolution is not None
    node, transposed = chain.convolution, chain.convolution.name == "layerkit_transpose"
    kernel, bias = values[node.inputs[1]], values[node.inputs[2]] if node.inputs[2:] else None
    if not chain.covers:
        layer = convolutions.transpose if transposed else convolutions.conv
        return layer(node.params["spec"], values[node.inputs[0]], kernel, bias)
    scale = None
    if chain.norm:
        centre, scale, shift = (each[0] for each in _affine(chain.norm, values, 1))
        bias = shift + scale * (-centre if bias is None else bias - centre)
    y = values[chain.residual].reshape(node.output.shape) if chain.residual else None

    def add_part(part: Reading, kernel: Array, is_last: bool) -> Array:
        x = values[part.source].reshape(*node.inputs[0].shape[:-1], -1)
        after = _activation(chain.activation if is_last else None)
        before = _activation(part.activation)
        spec = FusedSpec(node.params["spec"], transposed, before, after, is_partial=not is_last)
        affine = _affine(part.norm, values, len(x)) if part.norm else None
        operands = Operands(x, affine, kernel, scale, bias if is_last else None, y)
        return gradient.fused_conv(spec, operands)

    if len(chain.parts) == 2:
        channels = values[chain.parts[0].source].size * kernel.shape[3] // node.inputs[0].aval.size
        first, kernel = jnp.split(kernel, [channels], 3)
        y = add_part(chain.parts[0], first, False)
    return add_part(chain.parts[-1], kernel, True)
