"""The table from the name of an ATen operation to its JAX function.

A function takes the operation's arguments in its schema's order, with every default filled in.
It may also ask for these keywords:

- `result`: the shape and type that PyTorch gives, or a list of them.
- `key`: a random key. `draws` then says for which arguments it is used.

Its result is cast to PyTorch's type, so no function needs to follow PyTorch's rules of promotion.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Array = jax.Array
Result = jax.ShapeDtypeStruct
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Translation:
    """An operation's function, and how to call it.

    Attributes:
      promotes: its array arguments are first cast to the type of its result.
      unless: from the arguments, of which it may read shapes and types, to whether it declines.
      random_if: from the arguments to whether it uses its `key`. By default it does.
      updates: from the arguments to the positions of those that it overwrites. The function
        returns a tuple of its result and their new values.
    """

    name: str
    function: Callable[..., Any]
    promotes: bool = False
    unless: Callable[..., bool] | None = None
    random_if: Callable[..., bool] | None = None
    updates: Callable[..., Sequence[int]] | None = None

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def takes(self, keyword: str) -> bool:
        return keyword in self._signature.parameters

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs, **self._extras(None, None))
        except TypeError:
            return False
        return not (self.unless and self.unless(*args))

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self.takes("key") and (self.random_if is None or bool(self.random_if(*args)))

    def apply(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, key: Any) -> Any:
        if self.promotes:
            dtype = jax.tree.leaves(result)[0].dtype
            args = jax.tree.map(lambda x: x.astype(dtype) if isinstance(x, Array) else x, args)
        value = self.function(*args, **kwargs, **self._extras(result, key))
        return self._conformed(value, result)

    def _extras(self, result: Any, key: Any) -> dict[str, Any]:
        return {name: x for name, x in (("result", result), ("key", key)) if self.takes(name)}

    def _conformed(self, value: Any, result: Any) -> Any:
        if result is None:
            return value
        if isinstance(result, list):
            return [self._conformed(*pair) for pair in zip(value, result, strict=True)]
        if jnp.shape(value) != result.shape:
            raise NotImplementedError(
                f"from_torch: the translation of {self.name} gives shape {jnp.shape(value)} for "
                f"these arguments, and PyTorch {result.shape}. Write it with other operations."
            )
        return jnp.asarray(value, result.dtype)


_TABLE: dict[str, Translation] = {}


def translates(names: str, **options: Any) -> Callable[[Function], Function]:
    """Enters a function under each name: `add` for every overload, or `max.dim` for one."""

    def enter(function: Function) -> Function:
        _TABLE.update({name: Translation(name, function, **options) for name in names.split()})
        return function

    return enter


def knows(name: str, overload: str) -> bool:
    return f"{name}.{overload}" in _TABLE or name in _TABLE


def find(
    name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Translation | None:
    translation = _TABLE.get(f"{name}.{overload}") or _TABLE.get(name)
    return translation if translation and translation.accepts(args, kwargs) else None


def of_each_rank(*patterns: str) -> str:
    """The names for one, two and three axes: `conv{}d` gives `conv1d conv2d conv3d`."""
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))
