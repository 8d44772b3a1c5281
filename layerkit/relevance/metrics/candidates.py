"""The composites that `rank_rules` tries, and their names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerkit.relevance import composites
from layerkit.relevance.composites import Composite, epsilon_plus
from layerkit.relevance.engine import assignment
from layerkit.relevance.engine.plan import Plan
from layerkit.relevance.metrics.faithfulness import REFERENCES
from layerkit.relevance.rules import AlphaBeta, Epsilon, Flat, Gamma, Rule, ZPlus

Candidate = Composite | Rule | None
Candidates = Mapping[str, Candidate] | Sequence[Candidate]

_PRESETS = (
    epsilon_plus,
    composites.epsilon_plus_flat,
    composites.epsilon_alpha2_beta1,
    composites.epsilon_alpha2_beta1_flat,
)


def default_for(plan: Plan) -> Composite:
    """What `rules=None` stands for, less the rules that no layer of this model would get."""
    default = composites.default_composite()
    if not any(layer.kind == "attention" for layer in plan.layers()):
        default = dataclasses.replace(default, after_attention=None)
    return default if _applies(plan, default) else dataclasses.replace(default, last=None)


def name_candidates(op: str, candidates: Candidates | None, plan: Plan) -> dict[str, Composite]:
    default = default_for(plan)
    if candidates is None:
        return {describe(each): each for each in [default, *_alternatives(plan, default)]}
    if isinstance(candidates, str) or not isinstance(candidates, Mapping | Sequence):
        raise TypeError(
            f"{op}: candidates must be a list of composites or rules, or a dict from names to "
            f"them, got {candidates!r}. Pass a list such as [epsilon_plus(), Epsilon(0.01)]."
        )
    if not candidates:
        raise ValueError(f"{op}: candidates is {candidates!r}. Pass at least one, or None.")

    def resolve(rules: Candidate) -> Composite:
        if rules is not None and not isinstance(rules, Composite):
            composites.check_rule(op, "a candidate", rules)
        return composites.as_composite(op, rules) or default

    if isinstance(candidates, Mapping):
        if taken := [name for name in candidates if name in REFERENCES]:
            raise ValueError(
                f"{op}: candidates has the name {taken[0]!r}, which is taken. Rename it."
            )
        return {str(name): resolve(rules) for name, rules in candidates.items()}
    named: dict[str, Composite] = {}
    for index, composite in enumerate(map(resolve, candidates)):
        # Two functions may have one name, and two boxes one shape.
        name = describe(composite)
        named[f"{name} [{index}]" if name in named else name] = composite
    return named


def _alternatives(plan: Plan, default: Composite) -> list[Composite]:
    """The usual choices, as far as they differ on this model's kinds of layer."""
    kinds = [layer.kind for layer in plan.layers()]
    found = [Composite(conv=rule, dense=rule) for rule in (Epsilon(), Epsilon(0.01))]
    if "conv" in kinds:
        found += [epsilon_plus(conv=rule) for rule in (ZPlus(), AlphaBeta(), Gamma())]
        # Tokens are looked up before any convolution, so there is no input of zero to serve.
        found += [] if "embedding" in kinds else [epsilon_plus(first=Flat())]
    if kinds.count("dense") > 1:
        found.append(dataclasses.replace(default, dense=Gamma(0.1)))
    if "attention" in kinds:
        found.append(dataclasses.replace(default, attention="cp_lrp"))
    return [composite for composite in found if _applies(plan, composite)]


def _applies(plan: Plan, composite: Composite) -> bool:
    """In a scan over stacked layers, none is the first or the last."""
    try:
        assignment.assign(plan, composite)
    except ValueError:
        return False
    return True


def describe(composite: Composite) -> str:
    """The shortest of the calls that a user would write for it."""
    calls = [_call(preset.__name__, composite, preset()) for preset in _PRESETS]
    if composite == Composite(conv=composite.conv, dense=composite.conv):
        calls.append(_written(composite.conv))
    return min(calls, key=len)


def _call(name: str, composite: Composite, preset: Composite) -> str:
    own = vars(composite).items()
    changed = [f"{key}={_written(value)}" for key, value in own if value != getattr(preset, key)]
    return f"{name}({', '.join(changed)})"


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_written(rule)}" for key, rule in value.items()) + "}"
    if not dataclasses.is_dataclass(value):
        return "..." if np.ndim(value) else getattr(value, "__name__", None) or repr(value)
    given = []
    for field in dataclasses.fields(value):
        text = _written(getattr(value, field.name))
        # The usual ε says nothing, but a reader wants to see γ, α and β.
        if text != repr(field.default) or not (field.kw_only or field.name == "epsilon"):
            given.append(f"{field.name}={text}" if field.kw_only else text)
    return f"{type(value).__name__}({', '.join(given)})"
