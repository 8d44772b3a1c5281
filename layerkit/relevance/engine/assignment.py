"""Gives each layer its name and its layout, and each weighted layer its rule."""

import collections
import fnmatch
import functools
from collections.abc import Mapping

from layerkit._graph import sources
from layerkit._graph.graph import Value
from layerkit._graph.layers import activation
from layerkit._graph.operations import is_layout
from layerkit.relevance.composites import Composite, default_composite
from layerkit.relevance.engine import roles, treatments
from layerkit.relevance.engine.plan import Block, Layer, Plan
from layerkit.relevance.rules import Rule, tolerates_inexact_zeros

# The usual names of a module's main array, which add nothing to the module's own.
_KERNEL_NAMES = ("kernel", "weight", "embedding")


def name_layers(plan: Plan, fullest: Plan) -> None:
    """Numbers the layers as in `fullest`, so that a name does not depend on the composite."""
    counts: collections.Counter[str | None] = collections.Counter()
    names = {}
    for layer in fullest.layers():
        names[layer.kind, layer.outputs[0]] = _name(layer, counts[layer.kind])
        counts[layer.kind] += 1
    for layer in plan.layers():
        layer.name = names[layer.kind, layer.outputs[0]]


def find_views(plan: Plan) -> None:
    """`from_torch` computes channels-last, and ends each operation in PyTorch's layout again."""
    consumers = plan.graph.sole_consumers()
    for step in plan.steps:
        if isinstance(step, Block):
            for inner in step.plans:
                find_views(inner)
        elif step.kind and step.node and (operation := sources.torch_operation(step.node)):
            while (move := consumers.get(step.result)) and is_layout(move):
                if sources.torch_operation(move) != operation:
                    break
                step.view += (move,)


def with_slashes(name: str) -> str:
    """A name as the account spells it, from one with PyTorch's dots."""
    return name.replace(".", "/")


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, each) for each in (pattern, with_slashes(pattern)))


def assign(plan: Plan, given: Composite | None, *, starts_inside: bool = False) -> set[Value]:
    """Gives out the rules. Returns the values whose convolutions must not use Winograd's method.

    That leaves rounding noise in place of zeros, which some rules divide by, and breaks the ties
    of a maximum over a flat background.
    """
    layers = list(plan.layers())
    composite = given or default_composite()
    weighted = [layer for layer in layers if layer.folded]
    inner = plan.graph.feeders(roles.is_weighted) if composite.last else set()
    last = [layer for layer in weighted if layer.outputs[0] not in inner]
    if given:
        _check_used(given, weighted, last)
    rules = {layer: _choose(composite, layer, layer.outputs[0] not in inner) for layer in weighted}
    rectified = set() if starts_inside else _rectified(plan, rules)
    for layer, rule in rules.items():
        assert layer.folded
        layer.rule = getattr(rule, "__name__", type(rule).__name__)
        is_rectified = layer.outputs[0] in rectified
        layer.backward = functools.partial(treatments.weighted, layer.folded, rule, is_rectified)
    exact = not all(map(tolerates_inexact_zeros, rules.values()))
    maxima = {layer.node for layer in layers if layer.rule == "winner"}
    return plan.graph.feeders(maxima.__contains__, plan.graph.outputs if exact else ())


def _rectified(plan: Plan, rules: Mapping[Layer, Rule]) -> set[Value]:
    """The values that get relevance through ReLUs alone, and so only where they are positive."""
    # The values whose zeros may get relevance, and those whose negative entries may.
    at_zero, below_zero = set(plan.outputs), set(plan.outputs)
    for step in reversed(plan.steps):
        is_relu = spares_zeros = False
        if isinstance(step, Layer) and step in rules:
            spares_zeros = tolerates_inexact_zeros(rules[step])
        elif isinstance(step, Layer) and step.node:
            function, x = activation.rectifier(step.node) or (None, None)
            is_relu = str(function) == "relu" and [x] == list(step.inputs)
            hands_on = is_relu or step.rule in ("winner", "follow")
            spares_zeros = step.rule == "share" or (hands_on and at_zero.isdisjoint(step.outputs))
        at_zero.update(() if spares_zeros else step.inputs)
        below_zero.update(() if is_relu and spares_zeros else step.inputs)
    return plan.reached - below_zero


def _choose(composite: Composite, layer: Layer, is_last: bool) -> Rule:
    for pattern, rule in (composite.by_name or {}).items():
        if _matches(layer.name, pattern):
            return rule
    if composite.last is not None and is_last:
        return composite.last
    if composite.after_attention is not None and layer.inputs[0].facts.attended:
        return composite.after_attention
    if composite.first is not None and _is_first(layer):
        return composite.first
    return composite.conv if layer.kind == "conv" else composite.dense


def _is_first(layer: Layer) -> bool:
    return not layer.inputs[0].facts.weighted


def _check_used(composite: Composite, weighted: list[Layer], last: list[Layer]) -> None:
    names = list(dict.fromkeys(layer.name for layer in weighted))
    for pattern in composite.by_name or ():
        if not any(_matches(name, pattern) for name in names):
            raise ValueError(
                f"explain: the by_name pattern {pattern!r} matches no weighted layer. "
                f"Match one of {names}."
            )
    if composite.first is not None and weighted and not any(map(_is_first, weighted)):
        raise ValueError(
            f"explain: no layer can take the rule first={composite.first!r}, since the first "
            "layer is also a later step of a scan. Use a composite without first."
        )
    if composite.last is not None and weighted and not last:
        raise ValueError(
            f"explain: no layer can take the rule last={composite.last!r}, since each feeds "
            "another, or itself in a scan. Use a composite without last."
        )


def _name(layer: Layer, index: int) -> str:
    numbered = f"{layer.kind}_{index}"
    if layer.node is None:
        return numbered
    if layer.folded is None and layer.kind != "embedding":
        return "/".join([*sources.scopes(layer.node), numbered])
    node = layer.folded.product if layer.folded else layer.node
    kernel = layer.folded.kernel if layer.folded else node.inputs[0]
    parts = (kernel.facts.path or "").split("/")
    for redundant in (("value",), _KERNEL_NAMES):
        if parts and parts[-1] in redundant:
            parts.pop()
    return "/".join(parts) or "/".join(sources.scopes(node)) or numbered
