"""Exports and translates a source for each mode and shape that it is called with."""

import collections
import functools
import re
import threading
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from layerkit._core.garbage import uncollected
from layerkit._core.recent import Recent
from layerkit.interop import trees, widths
from layerkit.interop.calls import Call, General, as_input, is_array
from layerkit.interop.exporting import capturing, generalizing
from layerkit.interop.exporting.formulas import Formulas
from layerkit.interop.exporting.input_types import InputTypes, type_now
from layerkit.interop.exporting.python_state import Snapshot
from layerkit.interop.exporting.rehearsal import STAY_IN_PYTORCH, keeps_state
from layerkit.interop.exporting.sources import Eager
from layerkit.interop.exporting.symbolic import Generalizer
from layerkit.interop.exporting.tensors import exact_type, jax_type, to_numpy
from layerkit.interop.exporting.tracing import Signature
from layerkit.interop.exporting.translation import translate

# An export with symbolic sizes takes about as long as this many with plain ones. It is made only
# after so many, so a module that meets few shapes never waits for it.
_PLAIN_EXPORTS = 6
# PyTorch's exporter changes flags of the whole process, and puts them back when it is done.
EXPORTING = threading.RLock()
_ABOUT_SHAPES = re.compile(r"shape|size|dim|channel|broadcast", re.IGNORECASE)


class _Form:
    """What is known of the calls that differ in their shapes alone."""

    def __init__(self) -> None:
        self.general: list[General] = []
        self.exports = 0
        self.next_attempt = _PLAIN_EXPORTS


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
        self._calls = Recent[Signature, Call | Exception]()
        self._forms = Recent[Signature, _Form]()
        self._generalizer = Generalizer(self._export_with_formulas)
        self._example: Signature | None = None
        self._activations: set[str] = set()

    def __deepcopy__(self, memo: Any) -> "Exporter":
        return self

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
        layouts = self._layouts(weights)
        after = [dtype for _, dtype in layouts]
        # Booleans are a mask if the source takes them as they are, and otherwise a scan.
        for casts in (False, True):
            types = [
                self._input_types.of(
                    slot, x.dtype, zip(before, after, strict=True), casts_booleans=casts
                )
                for slot, x in arrays.items()
            ]
            shapes = tuple(zip((x.shape for x in arrays.values()), types, strict=True))
            signature = Signature(modes, layouts, arguments, shapes, widths.has_x64(), held)
            if isinstance(call := self._call(signature), Call):
                self._example = self._example or signature
                return call, list(map(as_input, arrays, arrays.values(), map(jax_type, types)))
            error = call
        raise error

    def types(self, weights: Mapping[str, Any]) -> list[Any]:
        """PyTorch's type for each of `tensors`, as NumPy has it."""
        return [exact_type(dtype) for _, dtype in self._layouts(weights)]

    def _layouts(self, weights: Mapping[str, Any]) -> tuple[Any, ...]:
        pairs = ((blank, weights[name]) for name, blank in self._source.tensors.items())
        return tuple((now.shape, type_now(blank.dtype, now.dtype)) for blank, now in pairs)

    def general_calls(self, modes: tuple[bool, ...], weights: Mapping[str, Any]) -> list[General]:
        """For these modes, training and eval mode: the example's call, and each that is cached."""
        assert self._example
        with EXPORTING:
            met = [self._example, *(s for s, call in self._calls.items() if type(call) is Call)]
            now: dict[str, Any] = {"weights": self._layouts(weights), "has_x64": widths.has_x64()}
            found: dict[Signature, list[General]] = collections.defaultdict(list)
            for each in dict.fromkeys([modes, (True,) * len(modes), (False,) * len(modes)]):
                for signature in (signature._replace(modes=each, **now) for signature in met):
                    self._generalizer.cover(signature, found[_form_of(signature)])
            calls = [general for some in found.values() for general in some]
            example = self._example._replace(modes=modes, **now)
            fixed = self._generalizer.fixed_axes(example, found[_form_of(example)])
        if not any(general.modes == modes for general in calls):
            call = self._call(example)
            raise call if isinstance(call, Exception) else ValueError(f"from_torch: {call.refusal}")
        self._activations.update(*(general.call.leaves for general in calls))
        for general in calls:
            self.check(general.call)
        if fixed:
            warnings.warn(
                f"save: the model takes more sizes than the file will, since PyTorch's export "
                f"fixes the axes {fixed} of {', '.join(map(str, example.shapes))}. Call the module "
                "once with each shape that you need, before save.",
                RuntimeWarning,
                stacklevel=4,
            )
        return calls

    def _call(self, signature: Signature) -> Call | Exception:
        """PyTorch's refusal is kept too, so that booleans for a scan are not tried every time."""

        def make() -> Call | Exception:
            with EXPORTING, uncollected():
                return self._new_call(signature)

        return self._calls.get(signature, make)

    def _new_call(self, signature: Signature) -> Call | Exception:
        shapes, form = signature.shapes, self._forms.get(_form_of(signature), _Form)
        if general := next((each for each in form.general if each.admits(shapes)), None):
            return general.call.at(shapes)
        if isinstance(call := self._export(signature), Exception):
            return call
        call, form.exports = call.at(shapes), form.exports + 1
        if form.exports >= form.next_attempt:
            form.next_attempt *= 2
            general = self._generalizer.general(signature, call)
            # A table that PyTorch has computed costs nothing in a call.
            if general and not generalizing.computes_tables(general, call):
                form.general.append(general)
        return call

    def _export_with_formulas(self, signature: Signature) -> tuple[Call, Formulas]:
        found = capturing.capture(self._source, signature)
        return self._translate(found), found.formulas

    def _export(self, signature: Signature) -> Call | Exception:
        try:
            found = capturing.capture(self._source, signature)
        except Exception as cause:
            error = ValueError(_cannot_export(signature, cause))
            error.__cause__ = cause
            return error
        return self._translate(found)

    def _translate(self, found: capturing.Capture) -> Call:
        source, instance = self._source, found.instance
        program, used, constants = translate(
            found.exported, instance.module, source.places, found.formulas
        )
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
            {**source.ties.untrainable, **untrainable},
            {instance.paths[id(x)] for x in constants if id(x) in instance.paths},
            found.activations,
            found.refusal or refusal,
        )


def _form_of(signature: Signature) -> Signature:
    return signature._replace(inputs=tuple(((len(s),), dtype) for s, dtype in signature.inputs))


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
            f"torch.cond for a branch, and a mask for a packed sequence. {STAY_IN_PYTORCH}"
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
