"""Takes the tensors out of a call's arguments or results, and puts others in their place.

JAX's pytrees would sort a dict's keys, which a model may depend on, and know nothing of the
dataclasses in which models return their results.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic)


@jax.tree_util.register_pytree_with_keys_class
class Record(dict[str, Any]):
    """Stands for a dataclass. Like Hugging Face's outputs, it takes attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no {name!r}, only {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        return super().__getitem__(key)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey(key), value) for key, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Any) -> "Record":
        return cls(zip(keys, values, strict=True))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Withheld:
    """Stands for a result that JAX cannot hold. Any use of it raises."""

    kind: str

    def error(self) -> TypeError:
        return TypeError(
            f"from_torch: the source returns a {self.kind} here, which JAX cannot hold. Let it "
            "return that object's tensors, in a tuple, list, dict or dataclass."
        )

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise self.error()

    def __getattr__(self, name: str) -> Any:
        # Libraries probe any object for such names.
        if name.startswith("_") or name in ("shape", "dtype", "aval"):
            raise AttributeError(str(self.error()))
        raise self.error()

    __bool__ = __len__ = __iter__ = __getitem__ = __array__ = _refuse


class Slot(NamedTuple):
    """The place of a tensor."""

    path: tuple[Hashable, ...]


class Static(NamedTuple):
    """Anything else. Its type keeps `1`, `1.0` and `True` apart."""

    kind: type
    value: Any


class Branch(NamedTuple):
    kind: Any
    keys: tuple[Hashable, ...]
    children: tuple["Outline", ...]


Outline = Slot | Static | Branch


def outline(
    tree: Any, is_tensor: Callable[[Any], bool], *, as_records: bool = False
) -> tuple[Outline, dict[Slot, Any]]:
    """The tree without its tensors, and those in order."""
    tensors: dict[Slot, Any] = {}

    def visit(node: Any, path: tuple[Hashable, ...]) -> Outline:
        if is_tensor(node):
            tensors[Slot(path)] = node
            return Slot(path)
        is_dataclass = dataclasses.is_dataclass(node) and not isinstance(node, type | Withheld)
        kind = Record if is_dataclass and as_records else type(node)
        if isinstance(node, Mapping):
            kind, members = kind if is_dataclass or kind is Record else dict, dict(node)
        elif is_dataclass:
            members = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        elif isinstance(node, tuple | list):
            members = dict(enumerate(node))
            if not hasattr(node, "_make"):
                kind = list if isinstance(node, list) else tuple
        else:
            return Static(kind, node)
        children = tuple(visit(child, (*path, key)) for key, child in members.items())
        return Branch(kind, tuple(members), children)

    return visit(tree, ()), tensors


def fill(node: Outline, tensors: Iterator[Any]) -> Any:
    if isinstance(node, Slot):
        return next(tensors)
    if isinstance(node, Static):
        return node.value
    children = [fill(child, tensors) for child in node.children]
    if issubclass(node.kind, tuple | list):
        return getattr(node.kind, "_make", node.kind)(children)
    members: Any = dict(zip(node.keys, children, strict=True))
    return node.kind(members) if node.kind in (dict, Record) else node.kind(**members)


def statics(node: Outline) -> Iterator[Any]:
    if isinstance(node, Static):
        yield node.value
    for child in node.children if isinstance(node, Branch) else ():
        yield from statics(child)


def withholding_objects(node: Outline) -> Outline:
    """With a `Withheld` for whatever is no plain value, since that may hold PyTorch's tensors."""
    if isinstance(node, Branch):
        return node._replace(children=tuple(map(withholding_objects, node.children)))
    if isinstance(node, Static) and not _is_plain(node.value):
        return Static(Withheld, Withheld(node.kind.__name__))
    return node


def _is_plain(value: Any) -> bool:
    is_dtype = (type(value).__module__, type(value).__name__) == ("torch", "dtype")
    return is_dtype or isinstance(value, _PLAIN_VALUES)


def plain_kind(kind: type) -> type:
    """What stands for a branch's class where the source's code is not at hand."""
    return next((each for each in (tuple, list) if issubclass(kind, each)), None) or (
        dict if kind is dict else Record
    )
