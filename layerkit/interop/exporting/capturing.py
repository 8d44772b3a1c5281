"""Exports one call of a source, and checks that the graph stands for every such call."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from layerkit.interop import trees
from layerkit.interop.exporting import gradients, rehearsal, tracing
from layerkit.interop.exporting.python_state import Draws, noting_seeds
from layerkit.interop.exporting.sources import Eager, Instance
from layerkit.interop.exporting.tracing import Signature, Trace


@dataclasses.dataclass
class Capture:
    """An export, and what was seen around it. Weights go by the names of `instance`.

    Attributes:
      results: where the graph's first outputs go.
      assigned: the weights that its other outputs replace.
      switched: the weights that `train` or `eval` writes to. Every call does that anew.
      refusal: why the graph does not mean what the source does, if it does not.
      untrainable: why it would not train as the source does, if it would not.
    """

    exported: torch.export.ExportedProgram = dataclasses.field(init=False)
    instance: Instance = dataclasses.field(init=False)
    results: trees.Outline = dataclasses.field(init=False)
    assigned: Sequence[str] = ()
    switched: set[str] = dataclasses.field(default_factory=set)
    refusal: str | None = None
    untrainable: str | None = None


def capture(source: Eager, signature: Signature) -> Capture:
    found, draws = Capture(), Draws()
    paths: list[str] = []
    changing: set[str] = set()

    def body(trace: Trace) -> list[torch.Tensor]:
        found.instance = trace.instance
        _set_modes(trace, found)

        def describe(tensor: torch.Tensor) -> Any:
            return id(tensor), tensor.untyped_storage() in trace.recorder.written

        trace.recorder.written.clear()
        weights, before = trace.weights(), trace.snapshot(describe)
        try:
            seeds = noting_seeds(before, trace.recorder.seeds)
            with draws.watching(), seeds, trace.noting_writes() as written:
                found.results, outputs = trace.call()
            # Export records a write to a buffer, but not `self.buffer = new`.
            now = trace.weights()
            assigned = {n: now[n].detach() for n in written if weights.get(n, now[n]) is not now[n]}
        finally:
            after = trace.snapshot(describe)
            before.restore(after)
        found.assigned = sorted(assigned)
        paths.extend(before.changes(after))
        changing.update(written)
        found.refusal = found.refusal or _conflict(found.switched & written)
        if generators := before.generators(paths):
            found.refusal = rehearsal.draws_in_python(generators[0])
        if trace.recorder.seeds:
            found.refusal = (
                "the source seeds PyTorch's generator in its forward, but JAX draws other numbers. "
                "Keep fixed noise in a buffer."
            )
        if trace.gradients.has_hooks_on_nodes():
            found.untrainable = gradients.complaint("a hook on a grad_fn", "it has no graph")
        return [*outputs, *map(assigned.__getitem__, found.assigned)]

    found.exported = tracing.export(source, signature, body)
    if draws.has_own_generator:
        found.refusal = rehearsal.draws_in_python("a NumPy generator")
    elif (paths or draws.libraries) and not found.refusal:
        found.refusal = tracing.observe(
            source,
            signature,
            lambda trace: rehearsal.Rehearsal(trace, changing).complaint(paths, draws.libraries),
        )
    return found


def _set_modes(trace: Trace, found: Capture) -> None:
    weights = trace.weights()
    with trace.noting_writes() as found.switched:
        entering = trace.set_modes(trace.signature.modes)
    name = min((n for n in entering if isinstance(weights.get(n), nn.Parameter)), default=None)
    if name and all(trace.source.modes.values()):
        found.refusal = (
            f"the source's train() changes {name} even in training mode, so its weights depend on "
            "how often that is called. Let train() do so only if the mode changes."
        )
    elif name:
        found.untrainable = (
            f"the source's train() changes {name}, and the module holds it as in eval mode. To "
            "train, call source.train() before from_torch. The module still obeys eval()."
        )


def _conflict(names: set[str]) -> str | None:
    if not names:
        return None
    return (
        f"both the source's forward and its train() or eval() write to {min(names)}, so that "
        "depends on when the mode was last set. Move the write out of train() and eval(), and set "
        "the variable yourself."
    )


def constants_from_weights(
    source: Eager, instance: Instance, constants: Sequence[torch.Tensor]
) -> tuple[str | None, Mapping[str, str]]:
    """A refusal, or the weights that cannot be trained, if the graph holds weights as constants."""
    untrainable = {}
    for tensor in constants:
        origin = instance.origins.get(id(tensor))
        if shared := source.ties.sharing(tensor):
            return (
                f"the source reaches {shared[0]} through a global or a closure, and not through "
                "self, so it would stay a constant. Let the forward use the module's own layers."
            ), {}
        if origin and origin.shares_memory:
            return (
                f"{origin.path} shares the memory of {origin.weights[0]}, but would stay a "
                "constant. Take that view in the forward."
            ), {}
        if origin is None:
            continue
        for name in origin.weights:
            untrainable[name] = (
                f"{origin.path} was computed from {name} before the conversion, and would not "
                "follow it. Compute it in the forward or, if it is a cache, empty it first."
            )
    return None, untrainable
