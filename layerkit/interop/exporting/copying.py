"""Copies a module around other weights, with the functions that it holds."""

import copy
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from layerkit.interop.exporting import objects


def with_tensors(
    module: nn.Module, tensors: Mapping[str, torch.Tensor]
) -> tuple[nn.Module, list[tuple[objects.Member, torch.Tensor]]]:
    """The copy, and each tensor that is neither parameter nor buffer beside its own copy."""
    memo: dict[int, Any] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        memo[id(tensor)] = tensors[name]
    plain, members = [], list(objects.walk({"self": module}))
    for member in members:
        if isinstance(member.value, torch.Tensor) and id(member.value) not in memo:
            # `deepcopy` refuses one that was computed, as `weight_norm` leaves them.
            memo[id(member.value)] = member.value.detach().to("cpu", copy=True)
            plain.append((member, memo[id(member.value)]))
    held = (each.value for each in objects.walk({"": module}, with_functions=False))
    copied = {*memo, *(id(x) for x in held if isinstance(x, nn.Module | dict | list | set))}
    functions = _Functions(copied, memo)
    # A function comes after those that hold it, and must be known before them.
    for member in reversed(members):
        if isinstance(member.value, types.FunctionType):
            functions.add(member.value)
    try:
        # Copying an exported module's own attributes sets off a deprecation inside PyTorch.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            result = copy.deepcopy(module, memo)
            functions.bind()
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"from_torch: cannot copy the {type(module).__name__}: {error}. "
            "Pass torch.export.export(source, example_inputs) instead."
        ) from error
    _redirect(result, memo)
    for name in dict(result.named_buffers()).keys() - tensors.keys():
        # An exported module's copy takes its constants for buffers.
        path, _, attribute = name.rpartition(".")
        owner = result.get_submodule(path)
        vars(owner)[attribute] = owner._buffers.pop(attribute)
    return result, plain


class _Functions:
    """`deepcopy` leaves functions alone, so a hook would call the original's layers.

    Only one that leads to something `copied` is copied too, since a model may ask whether its
    activation is `F.relu`.
    """

    def __init__(self, copied: set[int], memo: dict[int, Any]) -> None:
        self._copied, self._memo = copied, memo
        self._cells: dict[int, types.CellType] = {}
        self._pending: list[tuple[Any, Any, dict[str, Any]]] = []

    def add(self, function: Any) -> None:
        used = {k: v for k, v in objects.globals_of(function).items() if self._leads_on(v)}
        if id(function) in self._memo or not (used or self._leads_on(function)):
            return
        cells = tuple(map(self._cell, function.__closure__ or ()))
        space = dict(function.__globals__) if used else function.__globals__
        new = types.FunctionType(function.__code__, space, function.__name__, None, cells)
        new.__dict__.update(function.__dict__)
        self._memo[id(function)] = new
        self._copied.add(id(function))
        self._pending.append((new, function, used))

    def bind(self) -> None:
        for cell in self._cells.values():
            cell.cell_contents = self._moved(cell.cell_contents)
        for new, old, used in self._pending:
            new.__defaults__ = old.__defaults__ and tuple(map(self._moved, old.__defaults__))
            new.__kwdefaults__ = {k: self._moved(v) for k, v in (old.__kwdefaults__ or {}).items()}
            new.__globals__.update({name: self._moved(value) for name, value in used.items()})

    def _cell(self, cell: types.CellType) -> types.CellType:
        """Functions that shared a cell still do."""
        if not (objects.is_filled(cell) and self._leads_on(cell.cell_contents)):
            return cell
        return self._cells.setdefault(id(cell), types.CellType(cell.cell_contents))

    def _leads_on(self, value: Any) -> bool:
        found = (each.value for each in objects.walk({"": value}))
        return any(id(x) in self._copied for x in found)

    def _moved(self, value: Any) -> Any:
        return copy.deepcopy(value, self._memo) if self._leads_on(value) else value


def _redirect(module: nn.Module, memo: Mapping[int, Any]) -> None:
    """Mends the references that `deepcopy` leaves pointing at the original."""
    for _, value, replace in list(objects.walk({"": module}, with_functions=False)):
        if isinstance(value, types.MethodType) and id(value.__func__) in memo and replace:
            replace(types.MethodType(memo[id(value.__func__)], value.__self__))
        elif isinstance(value, weakref.ref) and id(value()) in memo and replace:
            replace(weakref.ref(memo[id(value())]))
        elif type(value) is dict:
            for key in [key for key in value if type(key) is int and key in memo]:
                value[id(memo[key])] = value.pop(key)
