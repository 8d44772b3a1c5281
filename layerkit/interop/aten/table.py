"""The table from the name of an ATen operation to its JAX function.

A function takes the operation's arguments in its schema's order, with every default filled in.
It may also ask for these keywords:

- `result`: the shape and type that PyTorch gives, or a list of them.
- `key`: a random key. `draws` then says for which arguments it is used.

Its result is cast to PyTorch's type, so no function needs to follow PyTorch's rules of promotion.
As in PyTorch, half types are computed in float32 and rounded once, unless an entry `keeps_half`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array
Result = jax.ShapeDtypeStruct
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Translation:
    """An operation's function, and how to call it.

    Attributes:
      promotes: its array arguments are first cast to the type of its result.
      keeps_half: it gets float16 and bfloat16 as they are, because it only moves entries or
        because its kernel widens them as it reads. It may be a function of the arguments.
      lifts_scalars: it works along an axis, where PyTorch takes a scalar for a vector of one entry.
      exactly: a slower form with PyTorch's last bit, for a result that is then rounded or compared.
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
    keeps_half: bool | Callable[..., bool] = True
    lifts_scalars: bool = False
    exactly: Callable[..., Any] | None = None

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
        results = jax.tree.leaves(result)
        if results and not self.updates and all(0 in each.shape for each in results):
            return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), result)
        keeps_half = self.keeps_half(*args) if callable(self.keeps_half) else self.keeps_half
        working_type = np.dtype if keeps_half else widened

        def prepared(x: Any) -> Any:
            if not isinstance(x, Array):
                return x
            x = cast(x, working_type(results[0].dtype if self.promotes else x.dtype))
            return x.reshape(1) if self.lifts_scalars and not x.ndim else x

        working = jax.tree.map(lambda each: each.update(dtype=working_type(each.dtype)), result)
        try:
            value = self.function(
                *jax.tree.map(prepared, args), **kwargs, **self._extras(working, key)
            )
        except (TypeError, ValueError, NotImplementedError, LookupError, ArithmeticError) as error:
            if str(error).startswith("from_torch"):
                raise
            given = jax.tree.map(lambda x: jax.typeof(x) if isinstance(x, Array) else x, args)
            raise NotImplementedError(
                f"from_torch: {self.name} has no translation for the arguments {given}. Write it "
                f"with other operations, or in another type.\n  {type(error).__name__}: {error}"
            ) from error
        return self._conformed(value, result)

    def _extras(self, result: Any, key: Any) -> dict[str, Any]:
        return {name: x for name, x in (("result", result), ("key", key)) if self.takes(name)}

    def _conformed(self, value: Any, result: Any) -> Any:
        if result is None:
            return value
        if isinstance(result, list):
            return [self._conformed(*pair) for pair in zip(value, result, strict=True)]
        if self.lifts_scalars and jnp.size(value) == 1 == result.size:
            value = value.reshape(result.shape)
        if jnp.shape(value) != result.shape:
            raise NotImplementedError(
                f"from_torch: the translation of {self.name} gives shape {jnp.shape(value)} for "
                f"these arguments, and PyTorch {result.shape}. Write it with other operations."
            )
        return jnp.asarray(cast(value, result.dtype), result.dtype)


def widened(dtype: Any) -> np.dtype:
    """The type in which PyTorch computes with `dtype`."""
    is_half = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if is_half else dtype)


def cast(value: Any, dtype: Any) -> Array:
    """As `Tensor.to` does it, where JAX's own conversion differs."""
    x = jnp.asarray(value)
    if x.dtype == dtype:
        return x
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        x = x != 0 if np.dtype(dtype) == bool else x.real
    if x.dtype == bool and jnp.issubdtype(dtype, jnp.floating):
        # XLA would turn a product with it into a choice, in which NaN times zero is zero.
        x = x.astype(np.int8)
    is_narrow = jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize < 4
    # JAX would stop at the ends of the type, and PyTorch wraps around.
    return (x.astype(np.int32) if is_narrow and is_float(x) else x).astype(dtype)


def is_float(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating)


def is_integer(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.integer)


def of_integers(x: Any, *_: Any) -> bool:
    """For `unless`, which sees PyTorch's tensors."""
    return not (x.is_floating_point() or x.is_complex())


_TABLE: dict[str, Translation] = {}


def translates(names: str, **options: Any) -> Callable[[Function], Function]:
    """Enters a function under each name: `add` for every overload, or `max.dim` for one."""
    options = {"keeps_half": False} | options

    def enter(function: Function) -> Function:
        _TABLE.update({name: Translation(name, function, **options) for name in names.split()})
        return function

    return enter


def moves(names: str, **options: Any) -> Callable[[Function], Function]:
    """`translates`, for an operation that rounds nothing."""
    return translates(names, keeps_half=True, **options)


def entry(name: str, overload: str) -> Translation | None:
    return _TABLE.get(f"{name}.{overload}") or _TABLE.get(name)


def find(
    name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Translation | None:
    translation = entry(name, overload)
    return translation if translation and translation.accepts(args, kwargs) else None


def of_each_rank(*patterns: str) -> str:
    """The names for one, two and three axes: `conv{}d` gives `conv1d conv2d conv3d`."""
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))
