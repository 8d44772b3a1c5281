"""Walks the Python objects that a model holds, or that its code refers to."""

import collections
import copyreg
import dis
import functools
import logging
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# What holds nothing of a model's.
_CLOSED = (types.ModuleType, logging.Logger, torch.Tensor, torch.fx.Graph, torch._ops.OperatorBase)
_LIBRARIES = {"torch", "numpy", "scipy", "jax", "layerkit", *sys.stdlib_module_names}
_MACHINERY = ("layerkit.", "torch._", "torch.fx.")
_WRAPPERS = (types.FunctionType, staticmethod, classmethod, property)
NUMBERS_AND_TEXT = (type(None), bool, int, float, complex, str, bytes)


class Member(NamedTuple):
    """What an object holds under one name. `replace` puts another value there, if one can."""

    label: str
    value: Any
    replace: Callable[[Any], None] | None = None


def walk(
    roots: Mapping[str, Any], *, with_globals: bool = False, with_functions: bool = True
) -> Iterator[Member]:
    """Every member that can be reached, labelled by its path. An object is opened only once."""
    pending = collections.deque(Member(label, root) for label, root in roots.items())
    opened: dict[int, Any] = {}
    while pending:
        member = pending.popleft()
        yield member
        value = member.value
        is_skipped = isinstance(value, types.FunctionType) and not with_functions
        if not (isinstance(value, NUMBERS_AND_TEXT) or is_skipped or id(value) in opened):
            opened[id(value)] = value
            for label, inner, replace in _members(value, with_globals):
                pending.append(Member(member.label + label, inner, replace))


def _members(value: Any, with_globals: bool) -> Iterator[Member]:
    if isinstance(value, _CLOSED) or _is_machinery(value):
        return
    if isinstance(value, type):
        yield from _of_class(value) if with_globals else ()
        return
    if isinstance(value, dict):
        yield from _entries(value, "[{!r}]")
        keys = (key for key in dict.keys(value) if isinstance(key, nn.Module | torch.Tensor))
        yield from (Member(f"<key {id(key)}>", key) for key in list(keys))
    elif isinstance(value, SEQUENCES):
        for index, item in enumerate(value):
            if not isinstance(item, NUMBERS_AND_TEXT):
                put = getattr(value, "__setitem__", None)
                yield Member(f"[{index}]", item, put and functools.partial(put, index))
    elif isinstance(value, types.MethodType):
        yield from (Member(f".{name}", getattr(value, name)) for name in ("__self__", "__func__"))
        return
    elif isinstance(value, functools.partial):
        yield from (Member(f".{n}", getattr(value, n)) for n in ("func", "args", "keywords"))
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value, with_globals)
    if isinstance(value, nn.Module):
        yield from _of_module(value, with_globals)
    elif has_attributes(value):
        yield from _entries(vars(value), ".{}")
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
            replace = functools.partial(setattr, value, name)
            yield Member(f".{name}", getattr(value, name, None), replace)


def has_attributes(value: Any) -> bool:
    is_closed = isinstance(value, (*_CLOSED, type, types.MethodType)) or _is_machinery(value)
    return not is_closed and bool(type(value).__dictoffset__)


def _is_machinery(value: Any) -> bool:
    """Whether it is a part of the running export, to which a hook may lead."""
    is_own = str(type(value).__module__).startswith(_MACHINERY)
    return is_own and not isinstance(value, nn.Module)


def _entries(mapping: dict[Any, Any], label: str) -> Iterator[Member]:
    # `dict.items` passes by what a subclass loads lazily.
    for key, value in list(dict.items(mapping)):
        name = key if isinstance(key, (*NUMBERS_AND_TEXT, tuple)) else id(key)
        yield Member(label.format(name), value, functools.partial(mapping.__setitem__, key))


def _of_module(module: nn.Module, with_globals: bool) -> Iterator[Member]:
    if isinstance(module, torch.jit.ScriptModule):
        yield from _of_script(module._c)
        return
    for member in _entries(vars(module), ".{}"):
        if member.label in ("._modules", "._parameters", "._buffers"):
            yield from _entries(member.value, ".{}")
        elif not member.label.endswith("_hooks") or member.value:
            yield member
    if with_globals:
        yield Member(".__class__", type(module))


def _of_script(script: Any) -> Iterator[Member]:
    """TorchScript keeps its attributes in C++. Its weights are lent anew for each call."""
    held = torch._C._jit_debug_module_iterators(script)  # type: ignore[attr-defined]
    weights = {name for name, _ in held["named_parameters"] + held["named_buffers"]}
    for name, value in held["named_attributes"]:
        if isinstance(value, torch._C.ScriptModule):
            yield from (
                inner._replace(label=f".{name}{inner.label}") for inner in _of_script(value)
            )
        elif name not in weights and name != "_flat_weights":
            yield Member(f".{name}", value, functools.partial(script.setattr, name))


def _of_class(kind: type) -> Iterator[Member]:
    """The methods that a call can reach, and the attributes of the class that those name."""
    own = [each for each in kind.__mro__ if not _is_library(each)]
    pending, seen = ["forward", "__call__"], set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        for owner in (each for each in own if name in vars(each)):
            value = vars(owner)[name]
            yield Member(
                f".{owner.__name__}.{name}", value, functools.partial(setattr, owner, name)
            )
            while isinstance(value, _WRAPPERS) and (inner := _wrapped(value)):
                value = inner
                yield Member(f".{owner.__name__}.{name}.__wrapped__", value)
            if isinstance(value, types.FunctionType):
                pending += [name for code in _codes(value.__code__) for name in code.co_names]


def _wrapped(value: Any) -> Any:
    return value.fget if isinstance(value, property) else getattr(value, "__wrapped__", None)


def _of_function(function: Any, with_globals: bool) -> Iterator[Member]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if is_filled(cell):
            replace = functools.partial(setattr, cell, "cell_contents")
            yield Member(f"<{name}>", cell.cell_contents, replace)
    yield Member(".__defaults__", function.__defaults__)
    yield Member(".__kwdefaults__", function.__kwdefaults__)
    for name, value in globals_of(function).items() if with_globals else ():
        yield Member(
            f"<global {name}>", value, functools.partial(function.__globals__.__setitem__, name)
        )
        if isinstance(value, types.ModuleType) and _is_users(value):
            named = {each for code in _codes(function.__code__) for each in code.co_names}
            entries = _entries(vars(value), f"<global {name}.{{}}>")
            yield from (each for each in entries if each.label[:-1].rpartition(".")[2] in named)


def _is_users(module: types.ModuleType) -> bool:
    """A model may keep a step count in a module of settings."""
    is_installed = "-packages" in str(vars(module).get("__file__"))
    return not (is_installed or module.__name__.partition(".")[0] in _LIBRARIES)


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def globals_of(function: Any) -> dict[str, Any]:
    """Those that a function of the model's own reads or sets."""
    space = function.__globals__
    if str(space.get("__name__")).partition(".")[0] in _LIBRARIES:
        return {}
    used = {name: space[name] for name in _global_names(function.__code__) if name in space}
    return {name: value for name, value in used.items() if not _is_imported(value, space)}


def _is_imported(value: Any, space: Mapping[str, Any]) -> bool:
    """Whether it is a function of another, installed package, whose caches are its own affair."""
    if not isinstance(value, types.FunctionType):
        return False
    packages = {str(each.get("__name__")).partition(".")[0] for each in (space, value.__globals__)}
    return len(packages) > 1 and "-packages" in value.__code__.co_filename


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    instructions = (each for inner in _codes(code) for each in dis.get_instructions(inner))
    return sorted({each.argval for each in instructions if each.opname.endswith("_GLOBAL")})


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)


def _is_library(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _LIBRARIES
