"""The programs of a file, in the place of a source that could be exported again."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.recent import Recent
from layerkit.interop import trees
from layerkit.interop.calls import Call, General, argument_name, as_input, is_array
from layerkit.interop.files import serving
from layerkit.interop.files.encoding import Decoder, as_type
from layerkit.interop.sizes import Shapes

_REMEDY = "To add such a call to the file, make it once on the module from from_torch, before save."


class Stored:
    """It answers a module's questions as an `Exporter` does."""

    def __init__(self, name: str, contents: Any, constants: Mapping[int, np.ndarray]) -> None:
        self._name, self._contents, self._constants = name, contents, constants
        self._variables = {each["name"]: each for each in contents["variables"]}
        self.tensors, self.modules = list(self._variables), contents["modes_of"]
        self.aliases: dict[str, str] = contents["aliases"]
        self._settings = {each["path"]: set(each["settings"]) for each in contents["modules"]}
        self._general = [
            general._replace(modes=tuple(modes))
            for data in contents["calls"]
            for general in [Decoder(constants).general((), data)]
            for modes in data["modes"]
        ]
        self._calls = Recent[tuple[int, Shapes], Call]()

    def __deepcopy__(self, memo: Any) -> "Stored":
        return self

    def __reduce__(self) -> Any:
        return Stored, (self._name, self._contents, self._constants)

    def __repr__(self) -> str:
        return f"Stored({self._name!r})"

    def check(self, call: Call) -> None:
        """A call that `from_torch` would refuse is never saved."""

    def settings(self, path: str) -> set[str]:
        return self._settings.get(path, set())

    def types(self, weights: Mapping[str, Any]) -> list[np.dtype]:
        types = [as_type(each["type"]) for each in self._variables.values()]
        for (name, saved), dtype in zip(self._variables.items(), types, strict=True):
            now, shape = weights[name], tuple(saved["shape"])
            if now.shape != shape or now.dtype != jax.dtypes.canonicalize_dtype(dtype):
                raise ValueError(
                    f"load: {name} is now {now.dtype}{list(now.shape)}, but the programs in "
                    f"{self._name} are for {dtype}{list(shape)}. Change the PyTorch model, and "
                    "convert and save it again."
                )
        return types

    def general_calls(self, modes: tuple[bool, ...], weights: Mapping[str, Any]) -> list[General]:
        self._in_modes(modes)
        return self._general

    def prepare(
        self, modes: tuple[bool, ...], weights: Mapping[str, Any], args: Any, kwargs: Any
    ) -> tuple[Call, list[Any]]:
        """The function for this call, and the arrays among its arguments."""
        self.types(weights)
        arguments, given = trees.outline((args, kwargs), is_array)
        arrays = {slot: _as_array(x) for slot, x in given.items()}
        in_modes = self._in_modes(modes)
        alike = {i: each for i, each in in_modes.items() if _is_alike(arguments, each.arguments)}
        if not alike:
            saved = " or ".join(dict.fromkeys(_spelled(g.arguments) for g in in_modes.values()))
            raise TypeError(
                f"load: the model in {self._name} takes {saved}, but got {_spelled(arguments)}. "
                f"{_REMEDY}"
            )
        fitting: list[tuple[General, Shapes]] = []
        # A program for the very types that are given comes first.
        for fits, (index, general) in itertools.product((_is_type, _can_cast), alike.items()):
            slots = list(_slots(general.arguments))
            inputs = [arrays[slot] for slot in slots]
            if all(map(fits, inputs, general.types)):
                fitting.append((general, shapes := tuple(x.shape for x in inputs)))
                if general.admits(shapes):
                    types = map(jax.dtypes.canonicalize_dtype, general.types)
                    call = self._calls.get(
                        (index, shapes), functools.partial(general.call.at, shapes)
                    )
                    return call, list(map(as_input, slots, inputs, types))
        raise self._misfit(list(alike.values()), fitting, arrays)

    def _in_modes(self, modes: tuple[bool, ...]) -> dict[int, General]:
        found = {index: each for index, each in enumerate(self._general) if each.modes == modes}
        if not found:
            saved = " and ".join(dict.fromkeys(_mode(each.modes) for each in self._general))
            raise ValueError(
                f"load: the model is in {_mode(modes)}, and {self._name} holds programs only for "
                f"{saved}. Call train() or eval() on the whole model, or save it in these modes."
            )
        return found

    def _misfit(
        self,
        alike: Sequence[General],
        fitting: Sequence[tuple[General, Shapes]],
        arrays: Mapping[trees.Slot, Any],
    ) -> Exception:
        slots = list(_slots((fitting[0][0] if fitting else alike[0]).arguments))
        names = list(map(argument_name, slots))
        if not fitting:
            given = ", ".join(f"{argument_name(slot)}: {arrays[slot].dtype}" for slot in slots)
            return TypeError(
                f"load: the arguments' types are {given}, but the model in {self._name} takes "
                f"{', '.join(dtype.name for dtype in alike[0].types)}. Cast them with astype."
            )
        shapes = fitting[0][1]
        calls = [each for each, _ in fitting if list(_slots(each.arguments)) == slots]
        return ValueError(
            f"load: the model in {self._name} does not take inputs of shape "
            f"{', '.join(map(str, shapes))}. {serving.advice(calls, shapes, names)} {_REMEDY}"
        )


def _as_array(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    from layerkit.interop.exporting.tensors import to_numpy

    return to_numpy(value)


def _is_type(array: Any, dtype: np.dtype) -> bool:
    own = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return jax.dtypes.canonicalize_dtype(own) == jax.dtypes.canonicalize_dtype(dtype)


def _can_cast(array: Any, dtype: np.dtype) -> bool:
    """A scan of any type takes that of the weights. Booleans could as well be a mask."""
    if jnp.issubdtype(dtype, jnp.integer):
        return array.dtype.kind in "iu" and np.can_cast(array.dtype.newbyteorder("="), dtype)
    is_real = array.dtype.kind in "iuf" or jnp.issubdtype(array.dtype, jnp.floating)
    return is_real and jnp.issubdtype(dtype, jnp.floating)


def _slots(node: trees.Outline) -> Iterator[trees.Slot]:
    if isinstance(node, trees.Slot):
        yield node
    for child in node.children if isinstance(node, trees.Branch) else ():
        yield from _slots(child)


def _is_alike(given: Any, saved: Any) -> bool:
    """Of `(args, kwargs)`. Keywords may come in any order, though a dict's keys may not."""
    (args, kwargs), (saved_args, saved_kwargs) = given.children, saved.children
    named = dict(zip(kwargs.keys, kwargs.children, strict=True))
    return (
        _is_same(args, saved_args)
        and named.keys() == set(saved_kwargs.keys)
        and all(map(_is_same, map(named.get, saved_kwargs.keys), saved_kwargs.children))
    )


def _is_same(given: Any, saved: Any) -> bool:
    if not (isinstance(given, trees.Branch) and isinstance(saved, trees.Branch)):
        return type(given) is type(saved) and given == saved
    is_same_kind = trees.plain_kind(given.kind) is trees.plain_kind(saved.kind)
    return (
        is_same_kind
        and given.keys == saved.keys
        and all(map(_is_same, given.children, saved.children))
    )


def _spelled(arguments: Any) -> str:
    def spell(node: Any) -> str:
        if not isinstance(node, trees.Branch):
            return "array" if isinstance(node, trees.Slot) else repr(node.value)
        parts = map(spell, node.children)
        if issubclass(node.kind, tuple | list):
            return ("[{}]" if node.kind is list else "({})").format(", ".join(parts))
        return "{" + ", ".join(map("{!r}: {}".format, node.keys, parts)) + "}"

    args, kwargs = arguments.children
    named = map("{}={}".format, kwargs.keys, map(spell, kwargs.children))
    return f"({', '.join([*map(spell, args.children), *named])})"


def _mode(modes: Sequence[bool]) -> str:
    if len(set(modes)) > 1:
        return f"a mix of modes, with {sum(modes)} of {len(modes)} modules in training"
    return "training mode" if any(modes) else "eval mode"
