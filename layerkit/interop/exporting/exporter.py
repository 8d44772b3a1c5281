"""Exports and translates a source once for each mode and shape that it is called with."""

import dataclasses
import enum
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from layerkit.acceleration import accelerate
from layerkit.interop import trees
from layerkit.interop.exporting import repairs
from layerkit.interop.exporting.sources import Eager, blank, named_tensors
from layerkit.interop.exporting.tensors import is_array, jax_type, to_numpy, torch_type
from layerkit.interop.exporting.translation import translate
from layerkit.interop.program import Program

_MOST_CACHED_CALLS = 256
_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype)

Layout = tuple[tuple[int, ...], torch.dtype]


class Signature(NamedTuple):
    """All that an exported graph depends on."""

    modes: tuple[bool, ...]
    weights: tuple[Layout, ...]
    arguments: trees.Outline
    inputs: tuple[Layout, ...]
    has_x64: bool


@dataclasses.dataclass(frozen=True)
class Call:
    """The source in one mode and for one shape, as a pure function.

    Attributes:
      weight_names: the variables that are the program's first inputs.
      results: where its first outputs go.
      assigned_names: the variables that its other outputs replace.
      caveats: where it differs from the source, for `from_torch` to warn of.
    """

    program: Program
    weight_names: Sequence[str]
    results: trees.Outline
    assigned_names: Sequence[str]
    caveats: set[str]

    @property
    def is_random(self) -> bool:
        return self.program.is_random

    def __call__(
        self, weights: Mapping[str, Any], inputs: Sequence[Any], key: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the source's result, and the new value of each variable that it changes."""
        outputs, written = self._compiled([*map(weights.get, self.weight_names), *inputs], key)
        updates = {self.weight_names[index]: value for index, value in written.items()}
        remaining = iter(outputs)
        result = trees.fill(self.results, remaining)
        return result, updates | dict(zip(self.assigned_names, remaining, strict=True))

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        def torch_module(arrays: Sequence[Any], key: Any) -> Any:
            outputs, written = self.program(arrays, key)
            return outputs, {i: value for i, value in written.items() if i < len(self.weight_names)}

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
        self._source = source
        self._example_types = {
            slot: value.dtype if isinstance(value, torch.Tensor) else torch_type(value.dtype)
            for slot, value in trees.outline(example, is_array)[1].items()
            if isinstance(value, torch.Tensor) or jnp.issubdtype(value.dtype, jnp.floating)
        }
        self._from_numpy = {
            slot
            for slot, value in trees.outline(example, is_array)[1].items()
            if not isinstance(value, torch.Tensor)
        }

    def __deepcopy__(self, memo: Any) -> "Exporter":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_call"}

    def __repr__(self) -> str:
        return f"Exporter({type(self._source.module).__name__})"

    def prepare(
        self, modes: tuple[bool, ...], weights: Mapping[str, Any], args: Any, kwargs: Any
    ) -> tuple[Call, list[Any]]:
        """The function for this call, and the arrays among its arguments."""
        arguments, given = trees.outline((args, kwargs), is_array)
        for value in trees.statics(arguments):
            _check_hashable(value)
        layouts = {
            name: (weights[name].shape, _type_now(blank.dtype, weights[name].dtype))
            for name, blank in self._source.tensors.items()
        }
        inputs, types = [], []
        for slot, value in given.items():
            array = to_numpy(value) if isinstance(value, torch.Tensor) else value
            types.append(self._input_type(slot, array.dtype, layouts))
            inputs.append(jnp.asarray(array, jax_type(types[-1])))
        shapes = tuple(zip((array.shape for array in inputs), types, strict=True))
        has_x64 = jax_type(torch.float64) == np.float64
        signature = Signature(modes, tuple(layouts.values()), arguments, shapes, has_x64)
        return self._call(signature), inputs

    def _input_type(self, slot: trees.Slot, dtype: np.dtype, now: dict[str, Layout]) -> torch.dtype:
        """PyTorch's layers promote nothing, so a scan of any type takes that of the weights."""
        example = self._example_types.get(slot)
        own = torch_type(jax.dtypes.canonicalize_dtype(dtype))
        if not (own.is_floating_point or (example and example.is_floating_point)):
            return _type_now(example, dtype) if example else own
        floats = (
            (blank.dtype, now[name][1])
            for name, blank in self._source.tensors.items()
            if blank.is_floating_point()
        )
        before, after = next(floats, (None, own if own.is_floating_point else torch.float32))
        if example is None or example == before or slot in self._from_numpy or before is None:
            return after
        return _type_now(example, dtype) if example.is_floating_point else own

    @functools.cached_property
    def _call(self) -> Callable[[Signature], Call]:
        return functools.lru_cache(_MOST_CACHED_CALLS)(self._export)

    def _export(self, signature: Signature) -> Call:
        pairs = zip(self._source.tensors.items(), signature.weights, strict=True)
        # Under `no_grad`, some layers take a fused path that cannot be differentiated.
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            # The copy is thrown away, so it may assign what it likes.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            tensors = {name: blank(like, *layout, "cpu") for (name, like), layout in pairs}
            module, names = self._source.instance(tensors, signature.modes)
            flat = _Flat(module, signature.arguments)
            inputs = tuple(
                torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)
                for shape, dtype in signature.inputs
            )
            try:
                exported = torch.export.export(flat, inputs, strict=False)
            except Exception as error:
                raise ValueError(_cannot_export(signature, error)) from error
        results, assigned, custom_gradients = flat.findings()
        opaque = [value for value in trees.statics(results) if not _is_plain(value)]
        results = trees.keep_statics(results, _is_plain)
        program, used = translate(exported, module, self._source.places)
        read = [name.removeprefix("source.") for name in used]
        read, assigned = ([names[self.aliases.get(n, n)] for n in own] for own in (read, assigned))
        return Call(program, read, results, assigned, _caveats(custom_gradients, opaque))


class _Flat(torch.nn.Module):
    """The source as a function from tensors to tensors."""

    def __init__(self, source: torch.nn.Module, arguments: trees.Outline) -> None:
        super().__init__()
        self.source = source
        # Export undoes what `forward` does to a module's attributes, but not to a closure.
        found: list[Any] = []
        self.findings, self.report = lambda: found[-1], lambda *each: found.append(each)
        self.arguments = lambda tensors: trees.fill(arguments, iter(tensors))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Autograd lets a model write to a copy of its input, but not to the leaf itself.
        args, kwargs = self.arguments([tensor.clone() for tensor in tensors])
        before = dict(named_tensors(self.source))
        with repairs.DataAsDetach(), repairs.without_reentrant_checkpoints():
            result = self.source(*args, **kwargs)
        # Export records a write to a buffer, but not `self.buffer = new`.
        after = named_tensors(self.source)
        assigned = {name: new.detach() for name, new in after if before.get(name, new) is not new}
        results, outputs = trees.outline(result, torch.is_tensor, as_records=True)
        self.report(results, list(assigned), repairs.custom_gradients(outputs.values()))
        return *outputs.values(), *assigned.values()


def _type_now(original: torch.dtype, dtype: np.dtype) -> torch.dtype:
    """`original`, if that is an integer type which JAX holds as `dtype`."""
    is_kept = not original.is_floating_point and jax_type(original) == dtype
    return original if is_kept else torch_type(jax.dtypes.canonicalize_dtype(dtype))


def _check_hashable(value: Any) -> None:
    try:
        hash(value)
    except TypeError as error:
        raise TypeError(
            f"from_torch: an argument is a {type(value).__name__}, which is neither an array nor "
            "hashable. Pass arrays, plain values, and tuples, lists or dicts of them."
        ) from error


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN_VALUES)


def _caveats(custom_gradients: set[str], opaque: list[Any]) -> set[str]:
    return {
        f"the backward of {name} is not carried over. JAX differentiates its forward, so gradients "
        "differ from PyTorch's if the two disagree. Write such a rule with detach(), which is kept."
        for name in custom_gradients
    } | {
        f"the source returns a {type(value).__name__}, which JAX cannot hold, so None stands in "
        "its place. Tuples, lists, dicts and dataclasses are kept."
        for value in opaque
    }


def _cannot_export(signature: Signature, error: Exception) -> str:
    shapes = ", ".join(str(shape) for shape, _ in signature.inputs)
    reason = next(iter(str(error).strip().splitlines()), "")
    remedy = "Pass what the source itself takes, channels first."
    if "data-dependent" in str(error).lower():
        remedy = (
            "It reads a tensor's values in Python, which JAX cannot trace: use torch.where or "
            "torch.cond for a branch, and a mask for a packed sequence."
        )
    return (
        f"from_torch: PyTorch cannot export the source for inputs of shape [{shapes}]. {remedy}\n"
        f"  {type(error).__name__}: {reason}"
    )
