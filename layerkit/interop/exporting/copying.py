"""Copies a module around other weights, with the functions that it holds."""

import copy
import types
import warnings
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
    own = {*memo, *map(id, module.modules())}
    plain, functions = [], []
    for member in objects.walk({"self": module}, with_globals=False):
        value = member.value
        if id(value) in memo:
            continue
        if isinstance(value, torch.Tensor):
            # `deepcopy` refuses one that was computed, as `weight_norm` leaves them.
            memo[id(value)] = value.detach().to("cpu", copy=True)
            plain.append((member, memo[id(value)]))
        elif isinstance(value, types.FunctionType):
            # `deepcopy` leaves functions alone, so a hook would call the original's layers.
            used = {k: v for k, v in objects.globals_of(value).items() if _leads_to(own, v)}
            if used or value.__closure__ or value.__defaults__ or value.__kwdefaults__:
                memo[id(value)] = _unbound(value, has_own_globals=bool(used))
                functions.append((memo[id(value)], value, used))

    def moved(value: Any) -> Any:
        is_copied = id(value) in memo or _leads_to(own, value)
        return copy.deepcopy(value, memo) if is_copied else value

    try:
        # Copying an exported module's own attributes sets off a deprecation inside PyTorch.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            result = copy.deepcopy(module, memo)
            _rebind_methods(result, memo)
            for new, old, used in functions:
                for cell in filter(objects.is_filled, new.__closure__ or ()):
                    cell.cell_contents = moved(cell.cell_contents)
                new.__defaults__ = old.__defaults__ and tuple(map(moved, old.__defaults__))
                new.__kwdefaults__ = {k: moved(v) for k, v in (old.__kwdefaults__ or {}).items()}
                new.__globals__.update({name: moved(value) for name, value in used.items()})
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"from_torch: cannot copy the {type(module).__name__}: {error}. "
            "Pass torch.export.export(source, example_inputs) instead."
        ) from error
    return result, plain


def _leads_to(targets: set[int], value: Any) -> bool:
    return any(id(each.value) in targets for each in objects.walk({"": value}, with_globals=False))


def _unbound(function: Any, *, has_own_globals: bool) -> Any:
    """A copy whose cells, and perhaps globals, can be changed without changing the original's."""
    cells = tuple(
        types.CellType(cell.cell_contents) if objects.is_filled(cell) else cell
        for cell in function.__closure__ or ()
    )
    space = dict(function.__globals__) if has_own_globals else function.__globals__
    result = types.FunctionType(function.__code__, space, function.__name__, None, cells)
    result.__dict__.update(function.__dict__)
    return result


def _rebind_methods(module: nn.Module, memo: Mapping[int, Any]) -> None:
    """`deepcopy` gives a method that was put on a layer its new owner, but keeps its function."""
    for attributes in map(vars, module.modules()):
        for name, value in attributes.items():
            if isinstance(value, types.MethodType) and id(value.__func__) in memo:
                attributes[name] = types.MethodType(memo[id(value.__func__)], value.__self__)
