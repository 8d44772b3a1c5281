"""Private copies of the three kinds of source, which hold no weights and can be exported again."""

import copy
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from layerkit.interop.exporting import repairs

Tensors = Mapping[str, torch.Tensor]


def named_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Every name of every parameter and buffer. A shared one's first name is PyTorch's own."""
    return [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]


def blank(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: str) -> Any:
    """Export reads no values, and the system gives no memory to pages that nobody touches."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if isinstance(like, nn.Parameter):
        return nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
    return tensor


class Eager:
    """A `torch.nn.Module`.

    Attributes:
      tensors: the blank parameters and buffers, under their first names.
      modes: `training` of each module, in a source that has modes.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensors = {
            name: blank(tensor, tensor.shape, tensor.dtype, "meta")
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        self.modes = self._modes(module)
        self.module = self._copy(module, self.tensors)

    def instance(self, tensors: Tensors, modes: Sequence[bool]) -> tuple[nn.Module, dict[str, str]]:
        """A module to export once, and its own names for `tensors`."""
        module = self._copy(self.module, tensors)
        self._set_modes(module, modes)
        repairs.average_without_reading_counts(module)
        return module, {name: name for name in tensors}

    def places(self, op: str) -> list[str]:
        """The modules that call an operation, where the exported graph cannot tell."""
        return []

    def _modes(self, module: nn.Module) -> dict[str, bool]:
        modules = module.named_modules()
        return {name: each.training for name, each in modules if hasattr(each, "training")}

    def _set_modes(self, module: nn.Module, modes: Sequence[bool]) -> None:
        if list(modes) == list(self.modes.values()):
            return
        if len(set(modes)) == 1:
            # A model may override it, say to keep its norms frozen.
            module.train(modes[0])
            return
        modules = dict(module.named_modules())
        for name, training in zip(self.modes, modes, strict=True):
            modules[name].training = training

    def _copy(self, module: nn.Module, tensors: Tensors) -> nn.Module:
        memo: dict[int, Any] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            memo[id(tensor)] = tensors[name]
        closures = []
        for member in _members(module):
            if id(member) in memo:
                continue
            if isinstance(member, torch.Tensor):
                # `deepcopy` refuses one that was computed, as `weight_norm` leaves them.
                memo[id(member)] = member.detach().to("cpu", copy=True)
            elif isinstance(member, types.FunctionType) and member.__closure__:
                memo[id(member)] = _with_own_cells(member)
                closures.append(memo[id(member)])
        try:
            # Copying an exported module's own attributes sets off a deprecation inside PyTorch.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                result = copy.deepcopy(module, memo)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"from_torch: cannot copy the {type(module).__name__}: {error}. "
                "Pass torch.export.export(source, example_inputs) instead."
            ) from error
        # `deepcopy` leaves functions alone, so a lambda or a hook would call the original's layers.
        for cell in (cell for function in closures for cell in function.__closure__):
            cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
        return result


def _members(module: nn.Module) -> Iterator[Any]:
    """The attributes of every module, and what their lists and dicts hold."""
    for value in (value for each in module.modules() for value in vars(each).values()):
        yield value
        if isinstance(value, dict | list | tuple):
            yield from value.values() if isinstance(value, dict) else value


def _with_own_cells(function: Any) -> Callable[..., Any]:
    cells = tuple(types.CellType(cell.cell_contents) for cell in function.__closure__)
    result = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    result.__kwdefaults__ = function.__kwdefaults__
    result.__dict__.update(function.__dict__)
    return result


class Exported(Eager):
    """An `ExportedProgram`, whose module checks the sizes that it is given."""

    def __init__(self, program: torch.export.ExportedProgram, module: nn.Module) -> None:
        super().__init__(module)
        self._places = [
            (str(node.target), list(node.meta["nn_module_stack"].values())[-1][0])
            for node in program.graph.nodes
            if node.meta.get("nn_module_stack")
        ]

    def places(self, op: str) -> list[str]:
        return [place for target, place in self._places if target == op]

    def _modes(self, module: nn.Module) -> dict[str, bool]:
        return {}


class Scripted(Eager):
    """A TorchScript module. Its interpreter calls the same operations, so export records them."""

    def instance(self, tensors: Tensors, modes: Sequence[bool]) -> tuple[nn.Module, dict[str, str]]:
        module = copy.deepcopy(self.module)
        self._set_modes(module, modes)
        own_names = {f"weights.{index}": name for index, name in enumerate(tensors)}
        return _ScriptCaller(module, self._first_names, tensors), own_names

    def places(self, op: str) -> list[str]:
        kind = "::".join(op.split(".")[:2])

        def calls_below(module: nn.Module) -> int:
            return sum(map(calls, module.children()))

        @functools.cache
        def calls(module: Any) -> int:
            if not module._c._has_method("forward"):
                return calls_below(module)
            return len(module.inlined_graph.findAllNodes(kind))

        modules = self.module.named_modules()
        return [name for name, module in modules if calls(module) > calls_below(module)]

    def _copy(self, module: nn.Module, tensors: Tensors) -> nn.Module:
        self._first_names = first_names(module)
        result = copy.deepcopy(module)
        _bind(result, self._first_names, tensors)
        return result


def first_names(module: nn.Module) -> dict[str, str]:
    """From each name of a parameter or buffer to its first."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in named_tensors(module)}


def _bind(script: nn.Module, names: Mapping[str, str], tensors: Tensors) -> None:
    modules: dict[str, Any] = dict(script.named_modules(remove_duplicate=False))
    for name, first in names.items():
        owner, _, attribute = name.rpartition(".")
        setattr(modules[owner], attribute, tensors[first])
    for module in modules.values():
        # A recurrent layer reads its weights from a list of its own.
        if hasattr(module, "_flat_weights_names"):
            module._flat_weights = [getattr(module, name) for name in module._flat_weights_names]


class _ScriptCaller(nn.Module):
    """Lends its tensors to a TorchScript module, whose own ones export cannot swap."""

    def __init__(self, script: nn.Module, names: Mapping[str, str], tensors: Tensors) -> None:
        super().__init__()
        self.weights = nn.Module()
        for index, tensor in enumerate(tensors.values()):
            register = self.weights.register_parameter if tensor.requires_grad else None
            (register or self.weights.register_buffer)(str(index), tensor)  # type: ignore[arg-type]
        order = list(tensors)

        def call(weights: nn.Module, *args: Any, **kwargs: Any) -> Any:
            lent = {name: getattr(weights, str(index)) for index, name in enumerate(order)}
            _bind(script, names, lent)
            with torch.jit.optimized_execution(False):
                result = script(*args, **kwargs)
            for name, buffer in script.named_buffers():
                if buffer is not lent[names[name]]:
                    setattr(weights, str(order.index(names[name])), buffer)
            return result

        self.call = call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.weights, *args, **kwargs)
