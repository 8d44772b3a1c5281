"""Says which layer ends at an equation, and so which treatment it gets."""

from collections.abc import Container, Sequence
from functools import partial

import jax.numpy as jnp

from layerkit._graph import matching, operations
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers import norm, softmax
from layerkit._graph.operations import BILINEAR, ELEMENTWISE, MOVES, SUMS
from layerkit.conv3d.pooling.definition import max_pool
from layerkit.relevance.composites import Composite
from layerkit.relevance.engine import (
    complex_maps,
    deviations,
    elementwise,
    errors,
    folding,
    normalizers,
    products,
    prototypes,
    roles,
    treatments,
)
from layerkit.relevance.engine.facts import GATES
from layerkit.relevance.engine.plan import Backward, Layer
from layerkit.relevance.marks import mark_p

_KINDS = {
    **dict.fromkeys(("reduce_window_max", max_pool), "max_pool"),
    **dict.fromkeys(("reduce_max", "max", "scatter-max"), "max"),
    **dict.fromkeys(("reduce_min", "min", "reduce_window_min", "scatter-min"), "min"),
    "reduce_window_sum": "avg_pool",
    "select_n": "where",
}


class Classifier:
    """Knows a graph's weighted layers, means and activations, which take a forward pass to find."""

    def __init__(self, graph: Graph, composite: Composite, over_positions: Container[Node]) -> None:
        self.composite, self.over_positions = composite, over_positions
        self.folded: dict[Value, folding.FoldedLayer] = {}
        self.means: dict[Value, list[Node]] = {}
        self.functions = elementwise.Functions()
        self.nodes = graph.nodes
        self.max_subtractions = {
            normalizers.max_subtraction(v) for node in graph.nodes for v in node.outputs
        }
        self.similarities, self.terms = prototypes.similarities(graph)
        consumers = folding.foldable_consumers(graph)
        for value in self.similarities:
            # A prototype is no bias of the layer before it.
            consumers.pop(self.terms[value].features, None)
        for node in graph.nodes:
            if not node.outputs or node.output in self.folded or node.output in self.means:
                continue
            if roles.is_weighted(node):
                folded = folding.folded_layer(node, consumers, self.functions)
                self.folded[folded.output] = folded
            elif node.name in ("reduce_sum", "reduce_window_sum") and node.output.dependent:
                if mean := norm.mean_from(node, consumers):
                    self.means[mean[-1].output] = mean
            elif node.name in ELEMENTWISE and node.output not in self.similarities:
                self.functions.add(node)

    def layer(self, node: Node) -> Layer:
        output = node.output
        backward: Backward
        if complex_maps.computes_with_complex(node):
            whole = complex_maps.ending_at(node, self.nodes)
            backward = partial(complex_maps.share, whole)
            return Layer("complex", "share", whole.inputs, whole.outputs, backward, node)
        if output in self.similarities:
            backward = partial(prototypes.share, self.terms, output)
            return _layer("similarity", "match", node, [self.terms[output].features], backward)
        if folded := self.folded.get(output):
            kind = "dense" if folded.product.name == "dot_general" else "conv"
            # `assignment` gives it its rule, once all layers have their names.
            return Layer(kind, "", [folded.input], [output], treatments.absorb, node, folded)
        if mean := self.means.get(output):
            return _share(_KINDS.get(mean[0].name, "mean"), mean, mean[0].dependents)
        if match := softmax.softmax(node):
            backward = partial(treatments.softmax, match)
            return _layer("softmax", "attn_lrp", node, [match.logits], backward)
        if tokens := roles.looked_up_tokens(node):
            backward = partial(treatments.embedding, node, tokens)
            return _layer("embedding", "sum", node, tokens, backward)
        if affine := self.functions.shift(output):
            return self._shift(node, affine)
        if output in self.functions:
            root, name = self.functions.activation(output)
            return _pass(name if output.has_type(jnp.floating) else None, "pass", node, [root])
        if node.primitive is mark_p and node.name != "copy":
            return _marked(node)
        if node.name in MOVES or node.name in operations.SELECTIONS:
            return _move(node)
        if centring := norm.centring(node):
            return _share("center", centring[1], [centring[0]])
        if node in self.max_subtractions or normalizers.subtracts_minimum(node):
            return _pass("offset", "signal", node, node.inputs[:1])
        if layer := _log_sum_exp(node):
            return layer
        if node.name in SUMS or roles.is_resize(node):
            kind = _KINDS.get(node.name, "sum") if node.name in SUMS else "resize"
            return _share(kind, [node], operations.signals(node))
        if node.name in BILINEAR:
            return self._matrix_product(node)
        if node.name in ("mul", "div"):
            return self._product(node)
        raise _refusal(node)

    def _shift(self, node: Node, affine: elementwise.ScaleAndShift) -> Layer:
        # A batch norm's shift is a bias, and rules that leave a bias nothing leave it nothing.
        rules = self.composite.conv, self.composite.dense
        conserving = all(getattr(rule, "bias", "absorb") != "absorb" for rule in rules)
        is_norm = any(map(roles.shifts_norm, affine.nodes))
        if conserving and not is_norm:
            return _pass("shift", "pass", node, [affine.source])
        return _layer("shift", "absorb", node, [affine.source], partial(treatments.shift, affine))

    def _product(self, node: Node) -> Layer:
        if pair := norm.hypotenuse(node):
            return _layer("hypot", "share", node, pair, partial(treatments.by_squares, pair))
        kind, signals = products.signals(node)
        treatment = self.composite.deviation
        may_pass = kind == "norm" and treatment != "constant"
        if may_pass and (found := deviations.deviation(node, signals[0], self.over_positions)):
            backward = partial(deviations.share, node, signals[0], found)
            return _layer(kind, treatment, node, [*signals, *found.sources], backward)
        return _pass(kind, "signal" if len(signals) == 1 else "half", node, signals)

    def _matrix_product(self, node: Node) -> Layer:
        if normalizers.normalizer(node):
            return _share("normalize", [node], products.signals(node).values, "signal")
        given = [value.facts.role for value in node.inputs]
        kind = "attention" if "softmax" in given else "matmul"
        fixed = GATES if self.composite.attention == "cp_lrp" else ("gate",)
        signals = [value for value in node.inputs if value.facts.role not in fixed]
        if len(signals) == 1:
            return _share(kind, [node], signals, "cp_lrp" if kind == "attention" else "signal")
        inputs = operations.signals(node)
        backward = partial(treatments.share, [node], inputs, 2)
        return _layer(kind, "attn_lrp" if kind == "attention" else "half", node, inputs, backward)


def _layer(
    kind: str | None,
    rule: str,
    node: Node,
    inputs: Sequence[Value],
    backward: Backward,
    conserves: bool = False,
) -> Layer:
    outputs = [value for value in node.outputs if value.dependent]
    return Layer(kind, rule, inputs, outputs, backward, node, conserves=conserves)


def _pass(kind: str | None, rule: str, node: Node, inputs: Sequence[Value]) -> Layer:
    return _layer(
        kind, rule, node, inputs, partial(treatments.pass_through, inputs), conserves=True
    )


def _share(kind: str, nodes: list[Node], inputs: Sequence[Value], rule: str = "share") -> Layer:
    return _layer(kind, rule, nodes[-1], inputs, partial(treatments.share, nodes, inputs, 1))


def _marked(node: Node) -> Layer:
    inputs = [value for value in node.inputs[1:] if value.dependent]
    if not inputs:
        raise errors.no_rule(node, "a marked function that gets x other than as an argument")
    if node.name == "mark_activation":
        return _pass("activation", "pass", node, inputs)
    rule = getattr(node.params["rule"], "__name__", "custom")
    return _layer("custom", rule, node, inputs, partial(treatments.custom, node))


def _log_sum_exp(node: Node) -> Layer | None:
    """With its maximum held constant, it is a sum of exponentials, shared by their softmax."""
    if logarithm := normalizers.restored_logarithm(node):
        return _pass("logsumexp", "softmax", node, [logarithm])
    if pair := softmax.log_add_exp(node):
        backward = partial(treatments.logaddexp, pair)
        return _layer("logsumexp", "softmax", node, pair, backward, conserves=True)
    if softmax.log_softmax(node):
        total = matching.source(node.inputs[1], operations.VIEWS)
        is_restored = total.producer and normalizers.restored_logarithm(total.producer)
        if is_restored or normalizers.is_shifted_logarithm(total):
            raise errors.no_rule(node, "a log-softmax that is not the last layer")
    return None


def _move(node: Node) -> Layer:
    kind = _KINDS.get(node.name, node.name)
    if node.name in ("scatter-max", "scatter-min"):
        inputs = [value for value in operations.data(node) if value.dependent]
        return _layer(kind, "winner", node, inputs, partial(treatments.first_in_segment, node))
    if node.name in ("max", "min"):
        inputs, backward = node.inputs, partial(treatments.first_of_two, node)
    elif node.name in ("reduce_max", "reduce_min"):
        inputs, backward = node.inputs, partial(treatments.first_of_many, node)
    else:
        inputs = operations.signals(node)
        backward = partial(treatments.follow, node, inputs)
    if node.name not in MOVES:
        return _layer(kind, "winner", node, inputs, backward, conserves=True)
    # A move is listed only if some of its entries are constants, which absorb their relevance.
    fills = node.name == "gather" and node.params["mode"].name == "FILL_OR_DROP"
    absorbs = fills or not all(value.dependent for value in operations.data(node))
    return _layer(kind if absorbs else None, "follow", node, inputs, backward)


def _refusal(node: Node) -> ValueError:
    remedy = (
        "The number of its steps is not known beforehand, so their values cannot be kept. Write it "
        "as lax.scan or lax.fori_loop over a fixed number of steps, and hold the state with "
        "jnp.where once it is done. Or mark it.\n"
    )
    return (
        errors.no_rule(node, "a while_loop", remedy)
        if node.name == "while"
        else errors.no_rule(node)
    )
