"""A general call as JSON, and back. Reading looks names up in fixed tables, and runs nothing.

A number, a string, null and a list stand for themselves. All else is an object with one key, which
names its kind. Formulas and tensors are numbered, in the order of their first use.
"""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from layerkit.interop import sizes, steps, trees
from layerkit.interop.calls import Call, General
from layerkit.interop.program import Name, Program, SetData, SetDerivative, Step, Write
from layerkit.interop.sizes import Formula, Layout

_WRITES = {"write": Write, "set_data": SetData, "set_derivative": SetDerivative}
_BRANCHES = {"tuple": tuple, "list": list, "dict": dict, "record": trees.Record}


class UnknownOperationError(Exception):
    """The file is whole, but this release has no translation for a step in it."""


class Encoder:
    """`constants` collects the arrays of all calls, each once."""

    def __init__(self) -> None:
        self.constants: list[np.ndarray] = []
        self._places: dict[Any, int] = {}

    def general(self, general: General) -> dict[str, Any]:
        self._names: dict[Name, int] = {}
        self._formulas: dict[Formula, int] = {}
        self._table: list[Any] = []
        call = general.call
        return {
            "arguments": self._outline(general.arguments),
            "types": [dtype.name for dtype in general.types],
            "example": general.example,
            "guards": self._value(list(general.guards)),
            "program": self._value(call.program),
            "weights": call.weight_names,
            "results": self._outline(call.results),
            "assigned": call.assigned_names,
            "switched": sorted(call.switched),
            "untrainable": dict(call.untrainable),
            "formulas": self._table,
        }

    def _value(self, x: Any) -> Any:
        if isinstance(x, np.ndarray | np.generic):
            key = x.dtype, x.shape, x.tobytes()
            if self._places.setdefault(key, len(self.constants)) == len(self.constants):
                self.constants.append(np.asarray(x))
            return {"array" if isinstance(x, np.ndarray) else "scalar": self._places[key]}
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": repr(x)}
        if type(x) in (type(None), bool, int, float, str):
            return x
        if isinstance(x, list | tuple):
            items = list(map(self._value, x))
            return items if isinstance(x, list) else {"tuple": items}
        if isinstance(x, complex):
            return {"complex": self._value([x.real, x.imag])}
        if isinstance(x, Name):
            return {"tensor": self._names.setdefault(x, len(self._names))}
        if isinstance(x, Layout):
            return {"layout": [self._value(list(x.shape)), x.dtype.name]}
        if isinstance(x, Formula):
            if x not in self._formulas:
                self._table.append([x.operator, *map(self._value, x.operands)])
                self._formulas[x] = len(self._table) - 1
            return {"formula": self._formulas[x]}
        if isinstance(x, Program):
            inputs, body = self._value(list(x.inputs)), list(map(self._step, x.steps))
            return {"program": [inputs, body, self._value(list(x.outputs)), x.is_random]}
        if isinstance(x, trees.Withheld):
            return {"withheld": x.kind}
        raise TypeError(
            f"save: the model takes or returns {x!r}, and a file cannot hold a {type(x).__name__}. "
            "Wrap the source in a module that takes and returns tensors, numbers and strings."
        )

    def _step(self, step: Any) -> dict[str, Any]:
        if not isinstance(step, Step):
            (kind,) = (name for name, each in _WRITES.items() if type(step) is each)
            return {kind: self._value(list(vars(step).values()))}
        kwargs = {name: self._value(x) for name, x in step.kwargs.items()}
        name, args, result = self._value([step.name, list(step.args), step.result])
        flags = step.is_view, step.has_gradient
        return {"step": [name, step.operation, args, kwargs, result, *flags, step.scope]}

    def _outline(self, node: trees.Outline) -> Any:
        if isinstance(node, trees.Slot):
            return {"slot": self._value(node.path)}
        if isinstance(node, trees.Static):
            return {"static": self._value(node.value)}
        kind = getattr(node.kind, "_fields", None) or trees.plain_kind(node.kind).__name__.lower()
        return {"branch": [kind, self._value(node.keys), list(map(self._outline, node.children))]}


class Decoder:
    def __init__(self, constants: Mapping[int, np.ndarray]) -> None:
        self._constants = constants

    def general(self, modes: tuple[bool, ...], data: Mapping[str, Any]) -> General:
        self._name = functools.cache(lambda number: Name())
        self._formulas: list[Formula] = []
        for name, *operands in data["formulas"]:
            if name != sizes.SIZE and name not in sizes.OPERATORS:
                raise UnknownOperationError(name)
            self._formulas.append(Formula(name, tuple(self._value(operands))))
        call = Call(
            self._value(data["program"]),
            data["weights"],
            self._outline(data["results"]),
            data["assigned"],
            set(data["switched"]),
            data["untrainable"],
        )
        types, example = tuple(map(as_type, data["types"])), tuple(map(tuple, data["example"]))
        arguments = self._outline(data["arguments"])
        return General(modes, arguments, types, example, self._value(data["guards"]), call)

    def _value(self, data: Any) -> Any:
        match data:
            case list():
                return list(map(self._value, data))
            case {"tensor": number}:
                return self._name(number)
            case {"formula": number}:
                return self._formulas[number]
            case {"layout": [shape, dtype]}:
                return Layout(tuple(self._value(shape)), as_type(dtype))
            case {"tuple": items}:
                return tuple(self._value(items))
            case {"array": number}:
                return self._constants[number]
            case {"scalar": number}:
                return self._constants[number][()]
            case {"float": text}:
                return float(text)
            case {"complex": parts}:
                return complex(*self._value(parts))
            case {"withheld": kind}:
                return trees.Withheld(kind)
            case {"program": [inputs, body, outputs, is_random]}:
                body = list(map(self._step, body))
                return Program(self._value(inputs), body, self._value(outputs), is_random)
            case dict():
                raise ValueError(f"there is no value of the kind {list(data)}")
        return data

    def _step(self, data: Mapping[str, Any]) -> Any:
        ((kind, parts),) = data.items()
        if kind != "step":
            return _WRITES[kind](*self._value(parts))
        name, operation, args, kwargs, result, is_view, has_gradient, scope = parts
        if (translation := steps.named(operation)) is None:
            raise UnknownOperationError(operation)
        name, args, result = self._value([name, args, result])
        kwargs = {keyword: self._value(x) for keyword, x in kwargs.items()}
        call = operation, translation, tuple(args), kwargs
        return Step(name, *call, result, is_view, has_gradient, tuple(scope))

    def _outline(self, data: Mapping[str, Any]) -> trees.Outline:
        match data:
            case {"slot": path}:
                return trees.Slot(self._value(path))
            case {"static": value}:
                return trees.Static(type(value := self._value(value)), value)
        name, keys, children = data["branch"]
        kind = _BRANCHES[name] if isinstance(name, str) else _named_tuple(*name)
        return trees.Branch(kind, self._value(keys), tuple(map(self._outline, children)))


@functools.cache
def as_type(name: str) -> np.dtype:
    dtype = jnp.dtype(name)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise ValueError(f"{name!r} is no type of numbers")
    return dtype


@functools.cache
def _named_tuple(*fields: str) -> type:
    """`collections.namedtuple` would put the names into Python's source code, and run that."""
    members: dict[str, Any] = {
        name: property(operator.itemgetter(index))
        for index, name in enumerate(fields)
        if not name.startswith("_")
    }
    members["__new__"] = lambda cls, *values: tuple.__new__(cls, values)
    members["_make"] = classmethod(lambda cls, values: cls(*values))
    return type("Result", (tuple,), members | {"_fields": fields})
