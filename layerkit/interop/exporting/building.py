"""Builds the tree of NNX modules that mirrors a source, and checks that the source translates."""

import contextlib
from typing import Any

import jax
import torch
from flax import nnx

from layerkit.interop import widths
from layerkit.interop.exporting import sources
from layerkit.interop.exporting.exporter import EXPORTING, Exporter
from layerkit.interop.exporting.tensors import jax_type, to_numpy
from layerkit.interop.modules import Buffer, Frozen, Submodule, TorchModule, Unsaved, attach

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def build(source: Any, args: Any, kwargs: Any, rngs: nnx.Rngs | None) -> TorchModule:
    with EXPORTING:
        return _build(source, args, kwargs, rngs)


def _build(source: Any, args: Any, kwargs: Any, rngs: nnx.Rngs | None) -> TorchModule:
    if isinstance(source, torch.export.ExportedProgram):
        if not (args or kwargs) and source.example_inputs:
            args, kwargs = source.example_inputs
        module = source.module()
        private: sources.Eager = sources.Exported(source, module)
    else:
        # `torch.compile` wraps a module, and the wrapper does nothing that JAX needs.
        module = getattr(source, "_orig_mod", source)
        _check_source(module)
        is_script = isinstance(module, torch.jit.ScriptModule)
        private = (sources.Scripted if is_script else sources.Eager)(module)
    first_names = sources.first_names(module)
    aliases = {name: first for name, first in first_names.items() if name != first}
    model, weights = _mirror(module, private.modes, first_names, private.frozen())
    model._exporter = exporter = Exporter(private, aliases, (args, kwargs))

    modes = tuple(private.modes.values())
    calls = [exporter.prepare(modes, weights, args, kwargs)[0]]
    exporter.check(calls[0])
    others = {(training,) * len(modes) for training in (True, False)} - {modes}
    for other in others:
        # PyTorch may itself refuse the example in another mode, as a batch norm does one sample.
        with contextlib.suppress(ValueError):
            calls.append(exporter.prepare(other, weights, args, kwargs)[0])
    is_known_plain = len(calls) > len(others) and not any(call.is_random for call in calls)
    if rngs is not None or not is_known_plain:
        attach(model, "rngs", (nnx.Rngs(0) if rngs is None else rngs)["dropout"].fork())
    return model


def _check_source(source: Any) -> None:
    if not isinstance(source, torch.nn.Module):
        raise TypeError(
            f"from_torch: source is a {type(source).__name__}. Pass a torch.nn.Module, a "
            "TorchScript module or an ExportedProgram. For a state dict, use load_torch."
        )
    for name, tensor in sources.named_tensors(source):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"from_torch: {name} has no value yet. Load the weights first, or call a lazy "
                "module once."
            )
        kinds = (kind for kind in type(tensor).__mro__ if kind not in torch.nn.Parameter.__mro__)
        if any(vars(kind).keys() & {"__torch_function__", "__torch_dispatch__"} for kind in kinds):
            raise ValueError(
                f"from_torch: {name} is a {type(tensor).__name__}, which has operations of its "
                "own, as quantised and sharded tensors do. Convert the model with plain tensors."
            )
        if tensor.layout != torch.strided:
            raise ValueError(f"from_torch: {name} is {tensor.layout}. Store it with to_dense().")
    for name, value in source.state_dict().items():
        if getattr(value, "is_quantized", False) or "_packed_params" in name:
            raise ValueError(
                f"from_torch: {name} is quantised, and JAX has no such tensors. Convert the model "
                "as it was before quantisation."
            )


def _mirror(
    source: torch.nn.Module, modes: dict[str, bool], first_names: dict[str, str], frozen: set[str]
) -> tuple[TorchModule, dict[str, Any]]:
    """A module that has several names is held under its first, which `explain` then reports."""
    modules: dict[str, Any] = {}
    for path, module in source.named_modules():
        has_statistics = "running_mean" in dict(module.named_buffers(recurse=False))
        kind = Submodule if path else TorchModule
        modules[path] = kind(training=modes.get(path), has_statistics=has_statistics)
        if path:
            owner, _, name = path.rpartition(".")
            attach(modules[owner], name, modules[path])
    saved = source.state_dict(keep_vars=True).keys()
    parameters = dict(source.named_parameters())
    variables: dict[str, nnx.Variable] = {}
    for path, tensor in sources.named_tensors(source):
        owner, _, name = path.rpartition(".")
        if first_names[path] == path:
            buffer = nnx.BatchStat if name in _STATISTICS else Buffer if path in saved else Unsaved
            variable_type = (
                Frozen if path in frozen else nnx.Param if path in parameters else buffer
            )
            value = widths.as_type(path, to_numpy(tensor), jax_type(tensor.dtype))
            variables[path] = variable_type(jax.device_put(value))
        if owner in modules:
            attach(modules[owner], name, variables[first_names[path]])
    return modules[""], {name: variable.get_value() for name, variable in variables.items()}
