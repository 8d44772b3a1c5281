"""Private copies of the three kinds of source, which hold no weights and can be exported again."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from layerkit.interop.exporting import copying, ties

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
        tensor = nn.Parameter(tensor, like.requires_grad)
    vars(tensor).update(labels_of(like))
    return tensor


def labels_of(tensor: torch.Tensor) -> dict[str, Any]:
    """What a model has noted on a weight, such as a pruning mask."""
    labels = {k: v for k, v in vars(tensor).items() if not callable(v)}
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), labels)


class Instance(NamedTuple):
    """A module to export once.

    Attributes:
      names: from its own name for each tensor to the source's.
      root: the module whose `train` and `eval` set the modes.
      paths: from the id of each plain tensor to where the module holds it.
    """

    module: nn.Module
    names: Mapping[str, str]
    root: nn.Module
    paths: Mapping[int, str]


class Eager:
    """A `torch.nn.Module`.

    Attributes:
      tensors: the blank parameters and buffers, under their first names.
      modes: `training` of each module, in a source that has modes.
      ties: what else in the source depends on its weights.
    """

    def __init__(self, module: nn.Module) -> None:
        weights = dict((*module.named_parameters(), *module.named_buffers()))
        self.tensors = {name: blank(x, x.shape, x.dtype, "meta") for name, x in weights.items()}
        self.modes = self._modes(module)
        self.ties = ties.Ties(weights)
        self.module = self._private_copy(module)

    def instance(self, tensors: Tensors) -> Instance:
        module, plain = copying.with_tensors(self.module, tensors)
        paths = {id(new): old.label for old, new in plain}
        return Instance(module, {name: name for name in tensors}, module, paths)

    def frozen(self) -> set[str]:
        """The parameters that PyTorch would not train. An overridden `train` has a say in that."""
        tensors = {name: blank(x, x.shape, x.dtype, "meta") for name, x in self.tensors.items()}
        if any(map(_overrides_train, self.module.modules())) and self.modes:
            # Only the flags count here. If `train` needs values, the export in that mode says so.
            with contextlib.suppress(Exception):
                self.instance(tensors).root.train()
        # A source that is in training mode already may have been frozen after its `train`.
        states = [tensors, self.tensors] if self.modes.get("", True) else [tensors]
        parameters = (name for name, x in tensors.items() if isinstance(x, nn.Parameter))
        return {name for name in parameters if not all(s[name].requires_grad for s in states)}

    def places(self, op: str) -> list[str]:
        """The modules that call an operation, where the exported graph cannot tell."""
        return []

    def _modes(self, module: nn.Module) -> dict[str, bool]:
        modules = module.named_modules()
        return {name: each.training for name, each in modules if hasattr(each, "training")}

    def _private_copy(self, module: nn.Module) -> nn.Module:
        result, plain = copying.with_tensors(module, self.tensors)
        self.ties.add_origins(module, {member.label: member.value for member, _ in plain})
        return result


def _overrides_train(module: nn.Module) -> bool:
    return getattr(module.train, "__func__", None) is not nn.Module.train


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

    def instance(self, tensors: Tensors) -> Instance:
        module = copy.deepcopy(self.module)
        own_names = {f"weights.{index}": name for index, name in enumerate(tensors)}
        return Instance(_ScriptCaller(module, self._first_names, tensors), own_names, module, {})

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

    def _private_copy(self, module: nn.Module) -> nn.Module:
        self._first_names = first_names(module)
        result = copy.deepcopy(module)
        _bind(result, self._first_names, self.tensors)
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
            is_parameter = isinstance(tensor, nn.Parameter)
            register = self.weights.register_parameter if is_parameter else None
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
