"""An exported graph as a list of JAX calls, and its evaluation. Nothing here needs torch.

PyTorch writes in place, and its views share memory with their base. JAX has neither, so each
tensor is kept as the latest value of its base and the function that views it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit._graph.sources import TORCH_OPERATION
from layerkit.interop.aten.table import Translation


@dataclasses.dataclass(frozen=True, eq=False)
class Name:
    """Stands for the tensor, or the list of them, that an input or a step holds."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation.

    Attributes:
      result: the shapes and types that PyTorch gives.
      is_view: the result shares memory with the first argument.
      has_gradient: False under `torch.no_grad`, and for `detach`.
      scope: the path of the module that runs it.
    """

    name: Name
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
class Program:
    inputs: Sequence[Name]
    constants: dict[Name, Any]
    steps: Sequence[Step | Write]
    outputs: Sequence[Any]
    is_random: bool

    def __call__(self, inputs: Sequence[Any], key: Any) -> tuple[list[Any], dict[int, Any]]:
        """Returns the outputs, and the last value of each input that was written to."""
        given = dict(zip(self.inputs, inputs, strict=True)) | self.constants
        tensors = {name: _Tensor(_Base(jnp.asarray(value))) for name, value in given.items()}

        def read(tree: Any) -> Any:
            return jax.tree.map(lambda x: tensors[x].read() if isinstance(x, Name) else x, tree)

        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for index, step in enumerate(self.steps):
                if isinstance(step, Write):
                    tensors[step.target].write(read(step.value), step.has_gradient)
                elif step.is_view:
                    view = functools.partial(_view, step, *read((step.args[1:], step.kwargs)))
                    tensors[step.name] = tensors[step.args[0]].viewed(view, step.has_gradient)
                else:
                    own_key = jax.random.fold_in(key, index) if _draws(step, key) else None
                    args, kwargs = read((step.args, step.kwargs))
                    with jax.named_scope(f"{TORCH_OPERATION}{index}"):
                        value = _run(step, own_key, args, kwargs)
                    tensors[step.name] = _Tensor(_Base(_detached(value, not step.has_gradient)))
            bases = [tensors[name].base for name in self.inputs]
            written = {index: base.value for index, base in enumerate(bases) if base.version}
            return read(list(self.outputs)), written


def _draws(step: Step, key: Any) -> bool:
    return key is not None and step.translation.takes("key")


def _view(step: Step, args: Sequence[Any], kwargs: dict[str, Any], base: Any) -> Any:
    """It keeps the type of whatever it is applied to, which may be positions in the base."""
    dtype = jax.tree.leaves(base)[0].dtype
    result = jax.tree.map(lambda each: each.update(dtype=dtype), step.result)
    return _run(dataclasses.replace(step, result=result), None, (base, *args), kwargs)


def _run(step: Step, key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with contextlib.ExitStack() as scopes:
        for scope in step.scope:
            scopes.enter_context(jax.named_scope(scope))
        return step.translation.apply(args, kwargs, step.result, key)


def _detached(value: Any, is_detached: bool) -> Any:
    return lax.stop_gradient(value) if is_detached else value


@dataclasses.dataclass
class _Base:
    value: Any
    version: int = 0


@dataclasses.dataclass
class _Tensor:
    """The base itself, or `view` of the tensor `parent`."""

    base: _Base
    parent: "_Tensor | None" = None
    view: Callable[[Any], Any] = lambda value: value
    is_detached: bool = False
    value: Any = None
    version: int = -1

    def viewed(self, view: Callable[[Any], Any], has_gradient: bool) -> "_Tensor":
        return _Tensor(self.base, self, view, self.is_detached or not has_gradient)

    def read(self) -> Any:
        if self.version != self.base.version:
            value = self.view(self.parent.read() if self.parent else self.base.value)
            self.value, self.version = _detached(value, self.is_detached), self.base.version
        return self.value

    def write(self, value: jax.Array, has_gradient: bool) -> None:
        old = self.base.value
        new = value.astype(old.dtype)
        if self.parent:
            new = _scattered(self._from_base, old, new)
        if (self.is_detached or not has_gradient) and jnp.issubdtype(old.dtype, jnp.inexact):
            new = _unrecorded(old, new)
        self.base.value = new
        self.base.version += 1

    def _from_base(self, value: Any) -> Any:
        return self.view(self.parent._from_base(value)) if self.parent else value


def _scattered(view: Callable[[Any], Any], base: jax.Array, value: jax.Array) -> jax.Array:
    """`base` with `value` in the entries that `view` picks: a view's transpose puts them back."""
    if not jnp.issubdtype(base.dtype, jnp.inexact):
        return _scattered_whole_numbers(view, base, value)
    put_back = jax.linear_transpose(view, base)
    (spread,) = put_back(value)
    if value.size == base.size:
        return spread
    return jnp.where(put_back(jnp.ones_like(value))[0] != 0, spread, base)


def _scattered_whole_numbers(view: Callable[[Any], Any], base: Any, value: Any) -> jax.Array:
    """Only floats can be transposed. So view each entry's position, to see where values go."""
    places = view(jnp.arange(base.size).reshape(base.shape))
    return base.ravel().at[places].set(value).reshape(base.shape)


@jax.custom_jvp
def _unrecorded(old: jax.Array, new: jax.Array) -> jax.Array:
    """A write that autograd does not see: the gradient goes to the tensor as it was."""
    return new


_unrecorded.defjvp(lambda primals, tangents: (_unrecorded(*primals), tangents[0]))
