"""Exports one call of a source, and checks that the graph stands for every such call."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from layerkit.interop import trees
from layerkit.interop.exporting import rehearsal, tracing
from layerkit.interop.exporting.draws import noting_draws, noting_seeds
from layerkit.interop.exporting.formulas import Formulas
from layerkit.interop.exporting.operators import memory_of
from layerkit.interop.exporting.sources import Eager, Instance
from layerkit.interop.exporting.tracing import Signature, Trace

_ABOUT_GRADIENTS = re.compile(r"grad|differentia|modified inplace")


@dataclasses.dataclass
class Capture:
    """An export, and what was seen around it. Weights go by the names of `instance`.

    Attributes:
      formulas: for the sizes in the graph.
      results: where the graph's first outputs go.
      assigned: the weights that its other outputs replace.
      switched: the weights that every call sets anew: in `train` or `eval`, or as a cache.
      activations: the paths at which it leaves a tensor that varies with its inputs.
      refusal: why the graph does not mean what the source does, if it does not.
      untrainable: why it would not train as the source does, if it would not.
    """

    exported: torch.export.ExportedProgram = dataclasses.field(init=False)
    instance: Instance = dataclasses.field(init=False)
    formulas: Formulas = dataclasses.field(init=False)
    results: trees.Outline = dataclasses.field(init=False)
    assigned: Sequence[str] = ()
    switched: set[str] = dataclasses.field(default_factory=set)
    activations: set[str] = dataclasses.field(default_factory=set)
    refusal: str | None = None
    untrainable: str | None = None


def capture(source: Eager, signature: Signature) -> Capture:
    try:
        return _capture(source, signature)
    except (RuntimeError, AssertionError) as error:
        if not _ABOUT_GRADIENTS.search(str(error)):
            raise
    # Autograd bars some things for a tensor that needs a gradient, and the source's inputs may not.
    # JAX still differentiates by them.
    return _capture(source, signature._replace(inputs_require_grad=False))


def _capture(source: Eager, signature: Signature) -> Capture:
    found = Capture()
    paths: list[str] = []
    libraries: list[str] = []
    changing: set[str] = set()

    def body(trace: Trace) -> list[torch.Tensor]:
        found.instance, found.formulas = trace.instance, Formulas([x.shape for x in trace.inputs])
        _set_modes(trace, found)

        def describe(tensor: torch.Tensor) -> Any:
            return id(tensor), memory_of(tensor) in trace.recorder.written

        trace.recorder.written.clear()
        weights, before = trace.weights(), trace.snapshot(describe)
        trainable = {name for name, weight in weights.items() if weight.requires_grad}
        try:
            seeds = noting_seeds(before, trace.recorder.seeds)
            with noting_draws() as drawn, seeds, trace.noting_writes() as written:
                found.results, outputs = trace.call()
            # Export records a write to a buffer, but not `self.buffer = new`.
            now = trace.weights()
            assigned = {n: now[n].detach() for n in written if weights.get(n, now[n]) is not now[n]}
        finally:
            after = trace.snapshot(describe)
            before.restore(after)
        found.assigned = sorted(assigned)
        paths.extend(before.changes(after))
        libraries.extend(drawn)
        changing.update(written, trainable if any(signature.modes) else ())
        found.refusal = found.refusal or _conflict(found.switched & written)
        if generators := before.generators(paths):
            found.refusal = rehearsal.draws_in_python(generators[0])
        if trace.recorder.seeds:
            found.refusal = (
                "the source seeds PyTorch's generator in its forward, but JAX draws other numbers. "
                "Keep fixed noise in a buffer."
            )
        found.untrainable = found.untrainable or trace.gradients.unseen()
        for name in (n for n, x in weights.items() if x.requires_grad and n not in trainable):
            if isinstance(weights[name], nn.Parameter):
                found.untrainable = f"its forward unfreezes {name}. Unfreeze it before from_torch."
        return [*outputs, *map(assigned.__getitem__, found.assigned)]

    found.exported = tracing.export(source, signature, body)
    found.formulas.keep_noting()
    if (paths or libraries) and not found.refusal:
        findings = tracing.observe(
            source,
            signature,
            lambda trace: rehearsal.Rehearsal(trace, changing, paths).findings(libraries),
        )
        found.refusal, found.activations = findings.refusal, findings.activations
        # Python's side of a cache is not carried on, so the buffer that it describes must not be.
        found.switched |= findings.tables.intersection(found.assigned)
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
        origin = source.ties.origins.get(instance.paths.get(id(tensor), ""))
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
