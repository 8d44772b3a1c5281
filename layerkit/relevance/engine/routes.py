"""Cuts a plan down to the way from `start_at`, by the layers of `through`, to `stop_at`."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from layerkit._graph.graph import Value
from layerkit.relevance.engine.assignment import with_slashes
from layerkit.relevance.engine.plan import Layer, Plan


class Segment(NamedTuple):
    """The steps from one named layer's output down to the next one's.

    Attributes:
      end: the layer at whose output it ends, or None for the model's inputs.
      key: the entry of `through` that names `end`, if one does.
      bypasses: the values at which relevance leaves the segment, to go around `end`.
    """

    plan: Plan
    end: Layer | None
    key: str | None
    bypasses: list[Value]


class Route(NamedTuple):
    """`first` and `last` are the layers of `start_at` and `stop_at`, where those are given."""

    first: Layer | None
    segments: list[Segment]

    @property
    def last(self) -> Layer | None:
        return self.segments[-1].end

    @property
    def is_whole(self) -> bool:
        """Whether it leads to the model's inputs, by every channel."""
        return self.segments[0].end is None


class _Stop(NamedTuple):
    layer: Layer
    option: str
    name: str

    def __str__(self) -> str:
        return f"{self.name!r} of {self.option}"


def find_route(plan: Plan, start_at: Any, stop_at: Any, through: Mapping[str, Any]) -> Route:
    """Raises if a name is wrong, or if an operation on the way has no rule."""
    above = None if start_at is None else _find(plan, "start_at", start_at)
    first = above.layer if above else None
    passes = [_find(plan, "through", name) for name in through]
    passes.sort(key=lambda stop: -plan.steps.index(stop.layer))
    segments = []
    for below in [*passes, None if stop_at is None else _find(plan, "stop_at", stop_at)]:
        segments.append(_segment(plan, above, below))
        if refusal := segments[-1].plan.refusal():
            raise refusal
        above = below
    return Route(first, segments)


def whole_route(plan: Plan, first: Layer | None) -> Route:
    """From `first`, or else the logits, to the model's inputs. It may hold a refusal."""
    above = _Stop(first, "start_at", first.name) if first else None
    return Route(first, [_segment(plan, above, None)])


def _segment(plan: Plan, above: _Stop | None, below: _Stop | None) -> Segment:
    begin = above.layer.outputs[0] if above else plan.outputs[0]
    reached, steps = {begin}, []
    for step in reversed(plan.steps):
        if not reached.isdisjoint(step.outputs):
            reached.update(step.inputs)
            steps.append(step)
    steps.reverse()
    if below is None:
        return Segment(Plan(plan.graph, [begin], steps, reached), None, None, [])

    end = below.layer.outputs[0]
    if end not in reached:
        raise ValueError(
            f"explain: no relevance flows from {above} to {below}, which does not feed it. Name "
            "layers that lie on one path: start_at last in the model, and stop_at first. For "
            "layers side by side, add up one explanation for each."
        )
    fed, between = {end}, []
    for step in steps:
        if not fed.isdisjoint(step.inputs):
            fed.update(step.outputs)
            between.append(step)
    bypasses = dict.fromkeys(v for step in between for v in step.inputs if v not in fed)
    key = below.name if below.option == "through" else None
    return Segment(Plan(plan.graph, [begin], between, reached), below.layer, key, list(bypasses))


def _find(plan: Plan, option: str, name: Any) -> _Stop:
    if not isinstance(name, str):
        raise TypeError(
            f"explain: {option} takes a layer's name, got {name!r}. Pass a name from "
            "explain(model, x).layers."
        )
    calls: dict[str, list[Layer]] = {}
    for layer in plan.layers():
        calls.setdefault(layer.name, []).append(layer)
    named = calls | {
        f"{shared}#{index}": [layer]
        for shared, layers in calls.items()
        for index, layer in enumerate(layers)
    }
    layers = named.get(name) or named.get(with_slashes(name))
    if not layers:
        raise ValueError(
            f"explain: {option} names {name!r}, which is no layer that relevance reaches. The "
            f"nearest are {_nearest(with_slashes(name), list(calls))}. A bias or a batch norm "
            "belongs to the layer before it."
        )
    if not any(layer in plan.steps for layer in layers):
        raise ValueError(
            f"explain: {option} names {name!r}, which lies inside a scan or a cond. Name a layer "
            "before or after that. The relevance inside is in explain(model, x).layers."
        )
    if len(layers) > 1:
        raise ValueError(
            f"explain: {option} names {name!r}, but {len(layers)} layers have that name. Choose "
            f"one, from '{name}#0', nearest the input, to '{name}#{len(layers) - 1}'."
        )
    return _Stop(layers[0], option, name)


def _nearest(name: str, names: list[str]) -> list[str]:
    """The layers inside a module of that name, or else those whose names look like it."""
    inside = [each for each in names if each.startswith(f"{name}/")]
    return inside[-8:] or difflib.get_close_matches(name, names, n=5, cutoff=0)
