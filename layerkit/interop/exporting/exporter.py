"""Exports and translates a source once for each mode and shape that it is called with."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from layerkit.acceleration import accelerate
from layerkit.interop import derivatives, trees, widths
from layerkit.interop.exporting import capturing
from layerkit.interop.exporting.input_types import InputTypes, type_now
from layerkit.interop.exporting.python_state import Snapshot
from layerkit.interop.exporting.rehearsal import keeps_state
from layerkit.interop.exporting.sources import Eager
from layerkit.interop.exporting.tensors import is_array, jax_type, narrowed, to_numpy
from layerkit.interop.exporting.tracing import Signature
from layerkit.interop.exporting.translation import translate
from layerkit.interop.program import Program

_MOST_CACHED_CALLS = 256
# PyTorch's exporter changes flags of the whole process, and puts them back when it is done.
EXPORTING = threading.RLock()
_ABOUT_SHAPES = re.compile(r"shape|size|dim|channel|broadcast", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Call:
    """The source in one mode and for one shape, as a pure function.

    Attributes:
      weight_names: the variables that are the program's first inputs.
      results: where its first outputs go.
      assigned_names: the variables that its other outputs replace.
      switched: the variables that it sets anew in every call. They keep their values.
      reads: the paths of the plain tensors that it holds as constants.
      leaves: the paths at which the source would leave an activation.
      refusal: why it must not be called, if it must not.
      untrainable: for some variables, why it must not be differentiated by them.
    """

    program: Program
    weight_names: Sequence[str]
    results: trees.Outline
    assigned_names: Sequence[str]
    switched: set[str]
    reads: set[str]
    leaves: set[str]
    refusal: str | None
    untrainable: Mapping[str, str]

    @property
    def is_random(self) -> bool:
        return self.program.is_random

    @functools.cached_property
    def only_constrains(self) -> bool:
        """Whether all that it writes to its variables comes from those alone, as a limit does."""
        first = len(self.weight_names)
        return not (self.assigned_names or self.program.writes_from(first, into=range(first)))

    def __call__(
        self, weights: Mapping[str, Any], inputs: Sequence[Any], key: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the source's result, and the new value of each variable that it changes."""
        outputs, updates = self._compiled([*map(weights.get, self.weight_names)], inputs, key)
        remaining = iter(outputs)
        result = trees.fill(self.results, remaining)
        updates |= dict(zip(self.assigned_names, remaining, strict=True))
        return result, {name: x for name, x in updates.items() if name not in self.switched}

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        names = self.weight_names
        kept = {index for index, name in enumerate(names) if name not in self.switched}

        def torch_module(weights: Sequence[Any], inputs: Sequence[Any], key: Any) -> Any:
            weights = list(map(derivatives.as_weight, weights, map(self.untrainable.get, names)))
            outputs, written = self.program([*weights, *inputs], key, kept)
            return outputs, {names[i]: widths.narrowed(x, names[i]) for i, x in written.items()}

        return jax.jit(accelerate(torch_module))


class Exporter:
    """The part of a converted module that never changes, and so is shared by its copies.

    Attributes:
      tensors: the first name of each parameter and buffer.
      modules: the name of each module that has a mode.
      aliases: from each further name of a shared tensor to its first.
    """

    def __init__(self, source: Eager, aliases: dict[str, str], example: Any) -> None:
        self.tensors, self.modules = list(source.tensors), list(source.modes)
        self.aliases = aliases
        self._source, self._input_types = source, InputTypes(example)
        self._calls: dict[Signature, Call | Exception] = {}
        self._activations: set[str] = set()

    def __deepcopy__(self, memo: Any) -> "Exporter":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": {}}

    def __repr__(self) -> str:
        return f"Exporter({type(self._source.module).__name__})"

    def check(self, call: Call) -> None:
        """Raises if the call that is about to be made would not mean what the source does."""
        stale = sorted(call.reads & self._activations - call.leaves)
        if refusal := call.refusal or (stale and keeps_state(stale, "another call reads it")):
            raise ValueError(f"from_torch: {refusal}")
        self._activations |= call.leaves

    def settings(self, path: str) -> Mapping[str, Any]:
        """The attributes of one of the source's modules."""
        return self._attributes.get(path, {})

    @functools.cached_property
    def _attributes(self) -> dict[str, dict[str, None]]:
        modules = self._source.module.named_modules()
        return {path: dict.fromkeys([*vars(each), "forward"]) for path, each in modules}

    def prepare(
        self, modes: tuple[bool, ...], weights: Mapping[str, Any], args: Any, kwargs: Any
    ) -> tuple[Call, list[Any]]:
        """The function for this call, and the arrays among its arguments."""
        arguments, given = trees.outline((args, kwargs), is_array)
        for value in trees.statics(arguments):
            _check_static(value)
        held = _held_by(trees.statics(arguments))
        arrays = {slot: to_numpy(x) if torch.is_tensor(x) else x for slot, x in given.items()}
        before = [blank.dtype for blank in self._source.tensors.values()]
        now = [weights[name] for name in self.tensors]
        after = [type_now(old, weight.dtype) for old, weight in zip(before, now, strict=True)]
        layouts = tuple(zip((weight.shape for weight in now), after, strict=True))
        # Booleans are a mask if the source takes them as they are, and otherwise a scan.
        for casts in (False, True):
            types = [
                self._input_types.of(
                    slot, x.dtype, zip(before, after, strict=True), casts_booleans=casts
                )
                for slot, x in arrays.items()
            ]
            shapes = tuple(zip((x.shape for x in arrays.values()), types, strict=True))
            call = self._call(Signature(modes, layouts, arguments, shapes, widths.has_x64(), held))
            if isinstance(call, Call):
                pairs = zip(arrays.items(), types, strict=True)
                return call, [_as_input(slot, array, dtype) for (slot, array), dtype in pairs]
            error = call
        raise error

    def _call(self, signature: Signature) -> Call | Exception:
        """PyTorch's refusal is kept too, so that booleans for a scan are not tried every time."""
        if (call := self._calls.get(signature)) is None:
            with EXPORTING:
                if (call := self._calls.get(signature)) is None:
                    if len(self._calls) >= _MOST_CACHED_CALLS:
                        del self._calls[next(iter(self._calls))]
                    call = self._calls[signature] = self._export(signature)
        return call

    def _export(self, signature: Signature) -> Call | Exception:
        source = self._source
        try:
            found = capturing.capture(source, signature)
        except Exception as cause:
            error = ValueError(_cannot_export(signature, cause))
            error.__cause__ = cause
            return error
        instance = found.instance
        program, used, constants = translate(found.exported, instance.module, source.places)
        refusal, untrainable = capturing.constants_from_weights(source, instance, constants)

        def first(own: str) -> str:
            """The variable's name, for any name that the exported copy has for a weight."""
            return instance.names.get(self.aliases.get(own, own), own)

        read = [first(name.removeprefix("source.")) for name in used]
        if found.untrainable:
            untrainable = dict.fromkeys(read, found.untrainable)
        return Call(
            program,
            read,
            found.results,
            list(map(first, found.assigned)),
            set(map(first, found.switched)),
            {instance.paths[id(x)] for x in constants if id(x) in instance.paths},
            found.activations,
            found.refusal or refusal,
            {**source.ties.untrainable, **untrainable},
        )


def _as_input(slot: trees.Slot, array: Any, dtype: torch.dtype) -> jax.Array:
    if isinstance(array, np.ndarray):
        array = narrowed(f"argument {'.'.join(map(str, slot.path[1:]))}", array, jax_type(dtype))
    return jnp.asarray(array, jax_type(dtype))


def _held_by(statics: Iterable[Any]) -> Hashable:
    """An object stays equal to itself when its attributes change, but the graph may not."""
    objects = {str(i): x for i, x in enumerate(statics) if type(x).__hash__ is object.__hash__}
    return tuple(Snapshot(objects, lambda x: (id(x), x._version)).descriptions.items())


def _check_static(value: Any) -> None:
    if isinstance(value, trees.Withheld):
        raise value.error()
    try:
        hash(value)
    except TypeError as error:
        raise TypeError(
            f"from_torch: an argument is a {type(value).__name__}, which is neither an array nor "
            "hashable. Pass arrays, plain values, and tuples, lists or dicts of them."
        ) from error


def _cannot_export(signature: Signature, error: Exception) -> str:
    shapes = ", ".join(str(shape) for shape, _ in signature.inputs)
    reason = next(iter(str(error).strip().splitlines()), "")
    remedy = "Check that the source itself runs on such inputs, and under torch.export."
    if "data-dependent" in str(error).lower() or ".numpy()" in reason:
        remedy = (
            "It reads a tensor's values in Python, which JAX cannot trace: use torch.where or "
            "torch.cond for a branch, and a mask for a packed sequence."
        )
    elif "found a fake tensor" in reason:
        remedy = (
            "It uses a tensor that export has not seen made, as torch.autograd.grad does. Return "
            "the value, and take its gradient with jax.grad."
        )
    elif isinstance(error, NotImplementedError):
        remedy = "It does something that has no counterpart in JAX."
    elif _ABOUT_SHAPES.search(reason):
        remedy = "Pass what the source itself takes, channels first."
    return (
        f"from_torch: PyTorch cannot export the source for inputs of shape [{shapes}]. {remedy}\n"
        f"  {type(error).__name__}: {reason}"
    )
