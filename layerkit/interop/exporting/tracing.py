"""Runs a source inside `torch.export`: sets its modes, and calls it."""

import contextlib
import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import nn
from torch.export import Dim

from layerkit.interop import trees
from layerkit.interop.exporting import repairs
from layerkit.interop.exporting.gradients import CustomGradients
from layerkit.interop.exporting.operators import memory_of
from layerkit.interop.exporting.python_state import Snapshot
from layerkit.interop.exporting.recorder import Recorder
from layerkit.interop.exporting.sources import Eager, Instance, blank, labels_of, named_tensors

Layout = tuple[tuple[int, ...], torch.dtype]
Result = TypeVar("Result")

# An operation on symbolic sizes takes milliseconds. One that takes this long shows that their
# formulas have begun to double with each layer, as SwinUNETR's do, and the export would never end.
_MOST_SYMBOLIC_SECONDS = 2


class Signature(NamedTuple):
    """All that an exported graph depends on."""

    modes: tuple[bool, ...]
    weights: tuple[Layout, ...]
    arguments: trees.Outline
    inputs: tuple[Layout, ...]
    has_x64: bool
    held_by_arguments: Hashable
    inputs_require_grad: bool = True
    # The sizes of so many leading axes of each input are only examples.
    symbolic_axes: int = 0

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(shape for shape, _ in self.inputs)

    def with_shapes(self, shapes: Sequence[tuple[int, ...]]) -> "Signature":
        types = (dtype for _, dtype in self.inputs)
        return self._replace(inputs=tuple(zip(shapes, types, strict=True)))


@dataclasses.dataclass
class Trace:
    """A copy of the source, while the export holds it. Weights go by that copy's names."""

    source: Eager
    signature: Signature
    instance: Instance
    inputs: Sequence[torch.Tensor]
    recorder: Recorder
    gradients: CustomGradients

    def __post_init__(self) -> None:
        self._first_labels = {name: set(vars(x)) for name, x in self.weights().items()}

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(named_tensors(self.instance.module))

    @contextlib.contextmanager
    def noting_writes(self) -> Iterator[set[str]]:
        """Gives a set, which afterwards holds the weights that were written to or replaced."""
        names: set[str] = set()
        before, earlier = self.weights(), set(self.recorder.written)
        self.recorder.written.clear()
        yield names
        for name, now in self.weights().items():
            if memory_of(now) in self.recorder.written or before.get(name, now) is not now:
                names.add(name)
        self.recorder.written |= earlier

    def set_modes(self, flags: Sequence[bool]) -> set[str]:
        """Calls `train` and `eval` as a user would, so that what they compute is in the graph.

        Returns the weights that the way into training writes to.
        """
        modes, root = dict(zip(self.source.modes, flags, strict=True)), self.instance.root
        if not modes:
            return set()
        with self.noting_writes() as written:
            # From eval mode to eval mode the way leads through training, as it does in fine-tuning.
            # That drops what the model has cached from its old weights.
            if modes[""] or not root.training:
                _switch(root, True)
        if not modes[""]:
            _switch(root, False)
        modules = {name: each for name, each in root.named_modules() if name in modes}
        for name, module in modules.items():
            if modes[name] != modes.get(name.rpartition(".")[0], modes[name]):
                _switch(module, modes[name])
        # A new module is in training mode without a call of `train`. Any other modes were chosen.
        if modes == self.source.modes and not all(flags):
            for name, module in modules.items():
                module.training = modes[name]
        return written

    def call(self) -> tuple[trees.Outline, list[torch.Tensor]]:
        # Autograd lets a model write to a copy of its input, but not to the leaf itself.
        args, kwargs = trees.fill(self.signature.arguments, (x.clone() for x in self.inputs))
        result = self.instance.module(*args, **kwargs)
        results, outputs = trees.outline(result, torch.is_tensor, as_records=True)
        return trees.withholding_objects(results), list(outputs.values())

    def snapshot(self, describe: Callable[[torch.Tensor], Hashable]) -> Snapshot:
        """Of all but the weights, which the converted module carries from call to call."""
        weights = {name: x for name, x in self.weights().items() if name in self._first_labels}
        roots: dict[str, Any] = {"self": self.instance.root}
        for name, weight in weights.items():
            labels = vars(weight).keys() - self._first_labels[name]
            roots |= {f"self.{name}.{label}": vars(weight)[label] for label in sorted(labels)}
        for index, value in enumerate(trees.statics(self.signature.arguments)):
            roots[f"argument<{type(value).__name__} {index}>"] = value
        known = set(map(id, weights.values()))
        return Snapshot(roots, lambda x: "weight" if id(x) in known else describe(x))


def _switch(module: nn.Module, is_training: bool) -> None:
    parameters = list(inspect.signature(module.train).parameters.values())
    if any(
        each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters[1:]
    ):
        # This `train` is the model's training loop, and has nothing to do with its mode.
        nn.Module.train(module, is_training)
    elif is_training:
        module.train(True)
    else:
        module.eval()


def export(
    source: Eager, signature: Signature, body: Callable[[Trace], Sequence[torch.Tensor]]
) -> torch.export.ExportedProgram:
    """The graph of `body`, which gets a new copy of the source, and returns the graph's outputs."""
    pairs = zip(source.tensors.items(), signature.weights, strict=True)
    # Under `no_grad`, some layers take a fused path that cannot be differentiated.
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        # `Snapshot` tells which of these matter.
        warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
        instance = source.instance({name: blank(x, *layout, "cpu") for (name, x), layout in pairs})
        labels = {name: labels_of(x) for name, x in named_tensors(instance.module)}

        def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with _traced(source, signature, instance, inputs, labels) as trace:
                return tuple(body(trace))

        inputs = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in signature.inputs)
        for x in inputs if signature.inputs_require_grad else ():
            x.requires_grad_(x.is_floating_point() or x.is_complex())
        leading = (x.shape[: signature.symbolic_axes] for x in inputs)
        free = tuple({axis: Dim.AUTO for axis, n in enumerate(shape) if n > 1} for shape in leading)
        shapes = (free,) if any(free) else None
        holder = _Holder(instance.module, run)
        # Nothing here reads a node's stack trace, and taking them is a tenth of the time.
        with mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True):
            return torch.export.export(holder, inputs, dynamic_shapes=shapes, strict=False)


def observe(source: Eager, signature: Signature, body: Callable[[Trace], Result]) -> Result:
    """What `body` returns. It leaves the export early, since nobody needs the graph."""

    def leave(trace: Trace) -> Any:
        raise _Finished(body(trace))

    try:
        export(source, signature, leave)
    except _Finished as finished:
        return finished.args[0]
    raise AssertionError("the export did not run its module")


class _Finished(Exception):
    pass


@contextlib.contextmanager
def _traced(
    source: Eager,
    signature: Signature,
    instance: Instance,
    inputs: Sequence[torch.Tensor],
    labels: Mapping[str, Mapping[str, Any]],
) -> Iterator[Trace]:
    weights = dict(named_tensors(instance.module))
    for name, weight in weights.items():
        vars(weight).update(labels[name])
    repairs.prepare(instance.module)
    patience = _MOST_SYMBOLIC_SECONDS if signature.symbolic_axes else math.inf
    with Recorder(weights.values(), patience) as recorder, repairs.TensorAttributes(recorder):
        gradients = CustomGradients(recorder, weights, signature.inputs_require_grad)
        with gradients.watching(instance.module):
            yield Trace(source, signature, instance, inputs, recorder, gradients)


class _Holder(nn.Module):
    """Has export swap the source's weights for the ones that it traces."""

    def __init__(self, source: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.source, self.run = source, run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(*tensors)
