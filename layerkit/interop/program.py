"""An exported graph as a list of JAX calls, and its evaluation. Nothing here needs torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit._graph.sources import TORCH_OPERATION
from layerkit.interop import aten, widths
from layerkit.interop.aten.table import Translation
from layerkit.interop.sizes import Layout, Sizes
from layerkit.interop.views import REINTERPRETING, Base, Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Name:
    """Stands for the tensor, or the list of them, that an input or a step holds."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation.

    Attributes:
      operation: the name by which `steps.named` finds its translation.
      result: the shapes and types that PyTorch gives.
      is_view: the result shares memory with the first argument.
      has_gradient: False under `torch.no_grad`, and for `detach`.
      scope: the path of the module that runs it.
    """

    name: Name
    operation: str
    translation: Translation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    is_view: bool
    has_gradient: bool
    scope: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Write:
    """Overwrites a tensor, and so its base and every other view of that."""

    target: Name
    value: Name
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class SetData:
    """`target.data = value`: the target moves to that memory, and its earlier views stay behind."""

    target: Name
    value: Name


@dataclasses.dataclass(frozen=True)
class SetDerivative:
    """Replaces a tensor by an equal one that has another derivative."""

    target: Name
    value: Name


Instruction = Step | Write | SetData | SetDerivative


@dataclasses.dataclass(frozen=True)
class Program:
    """As it is translated, it holds formulas and layouts. `at` makes one that can be called."""

    inputs: Sequence[Name]
    steps: Sequence[Instruction]
    outputs: Sequence[Any]
    is_random: bool

    def at(self, sizes: Sizes) -> "Program":
        def known(leaf: Any) -> Any:
            if isinstance(leaf, Layout):
                return jax.ShapeDtypeStruct(tuple(map(sizes, leaf.shape)), leaf.dtype)
            return leaf.at(sizes) if isinstance(leaf, Program) else sizes(leaf)

        def filled(step: Instruction) -> Instruction:
            if not isinstance(step, Step):
                return step
            args, kwargs, result = jax.tree.map(known, (step.args, step.kwargs, step.result))
            return dataclasses.replace(step, args=args, kwargs=kwargs, result=result)

        steps = aten.with_exact_steps(list(map(filled, self.steps)))
        return Program(self.inputs, steps, jax.tree.map(known, self.outputs), self.is_random)

    def __call__(
        self, inputs: Sequence[Any], key: Any, followed: Container[int] = ()
    ) -> tuple[list[Any], dict[int, Any]]:
        """Returns the outputs, and the last value of each `followed` input that was written to."""
        given = [Tensor(Base(value)) for value in inputs]
        tensors = dict(zip(self.inputs, given, strict=True))

        def read(tree: Any) -> Any:
            return jax.tree.map(lambda x: tensors[x].read() if isinstance(x, Name) else x, tree)

        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for index, step in enumerate(self.steps):
                if isinstance(step, Write):
                    tensors[step.target].write(read(step.value), step.has_gradient)
                elif isinstance(step, SetData):
                    tensors[step.target] = tensors[step.value].detached(read(step.target))
                elif isinstance(step, SetDerivative):
                    tensors[step.target].set_derivative(read(step.value))
                elif step.is_view:
                    view = functools.partial(_view, step, *read((step.args[1:], step.kwargs)))
                    parent = tensors[step.args[0]]
                    tensors[step.name] = parent.viewed(
                        step.translation.name, view, step.has_gradient
                    )
                else:
                    own_key = jax.random.fold_in(key, index) if _draws(step, key) else None
                    with jax.named_scope(f"{TORCH_OPERATION}{index}"):
                        value = _run(step, own_key, *read((step.args, step.kwargs)))
                    value = value if step.has_gradient else lax.stop_gradient(value)
                    tensors[step.name] = Tensor(Base(value))
            written = {
                index: tensors[name].read()
                for index, (name, first) in enumerate(zip(self.inputs, given, strict=True))
                if index in followed and (tensors[name] is not first or first.base.is_written)
            }
            outputs = read(list(self.outputs))
            return jax.tree.map(lambda y: widths.narrowed(y, "a result"), outputs), written

    def writes_from(self, first: int, into: Iterable[int]) -> bool:
        """Whether noise, or an input from `first` on, can reach one of the inputs `into`."""
        reached, bases = set(self.inputs[first:]), {name: name for name in self.inputs}
        for step in self.steps:
            if isinstance(step, Step):
                bases[step.name] = bases[step.args[0]] if step.is_view else step.name
                operands = (x for x in jax.tree.leaves(step.args) if isinstance(x, Name))
                if step.translation.takes("key") or any(bases[x] in reached for x in operands):
                    reached.add(bases[step.name])
            elif bases[step.value] in reached:
                reached.add(bases[step.target])
        return any(self.inputs[index] in reached for index in into)


def _draws(step: Step, key: Any) -> bool:
    return key is not None and step.translation.takes("key")


def _view(step: Step, args: Sequence[Any], kwargs: dict[str, Any], base: Any) -> Any:
    """A view of whole numbers keeps their type, since they may be positions in the base."""
    dtype = jax.tree.leaves(base)[0].dtype
    if not jnp.issubdtype(dtype, jnp.inexact) and step.translation.name != REINTERPRETING:
        result = jax.tree.map(lambda each: each.update(dtype=dtype), step.result)
        step = dataclasses.replace(step, result=result)
    return _run(step, None, (base, *args), kwargs)


def _run(step: Step, key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with contextlib.ExitStack() as scopes:
        for scope in step.scope:
            scopes.enter_context(jax.named_scope(scope))

        def apply(args: Sequence[Any], result: Any) -> Any:
            return step.translation.apply(args, kwargs, result, key)

        return widths.run(step.translation.name, apply, args, step.result, is_view=step.is_view)
