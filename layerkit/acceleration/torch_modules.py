"""Refuses PyTorch's modules, which would run in PyTorch, at its speed. It never imports torch."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import jax

from layerkit._core.capture import ModuleFinder, is_nnx

_REMEDY = (
    "Call torch.compile(module, backend='layerkit') to stay in PyTorch, or "
    "layerkit.interop.from_torch(module, *example_inputs) for a Flax module. Both are accelerated."
)


def refuse_module(op: str, function: Any) -> None:
    """Raises for a module, one of its methods, and a `partial` or a decorator around either."""
    inner = inspect.unwrap(function)
    for each in (function, inner):
        if _is_module(owner := getattr(each, "__self__", each)):
            raise TypeError(f"{op}: function is PyTorch's {type(owner).__name__}. {_REMEDY}")
    if isinstance(inner, functools.partial):
        refuse_module(op, inner.func)


def refuse_call(function: Any, arguments: Any, result: Any) -> None:
    """Raises if a function has computed in PyTorch. One that only reads weights from it may run."""
    if "torch" not in sys.modules:
        return
    given = _tensors(arguments)
    if _tensors(result) - given or (given and _refers_to_module(function, arguments)):
        raise TypeError(f"accelerate: function computes in PyTorch, not in JAX. {_REMEDY}")


@contextlib.contextmanager
def advising(function: Any, arguments: Any) -> Iterator[None]:
    """PyTorch's own error for one of JAX's arrays does not say what to do."""
    try:
        yield
    except Exception as error:
        if "torch" in sys.modules and _refers_to_module(function, arguments):
            error.add_note(f"accelerate: JAX cannot trace a call of a PyTorch module. {_REMEDY}")
        raise


def _refers_to_module(function: Any, arguments: Any) -> bool:
    finder = ModuleFinder(only=_is_module)
    for part in (function, *jax.tree.leaves(arguments)):
        # What `from_torch` returns is an NNX module, and may hold its source.
        attributes = {} if is_nnx(part) else getattr(part, "__dict__", {})
        for each in (part, *attributes.values()):
            finder.open(each, "function")
    return bool(finder.modules)


def _is_module(target: Any) -> bool:
    return isinstance(target, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _tensors(tree: Any) -> set[int]:
    kind = getattr(sys.modules["torch"], "Tensor", ())
    return {id(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind)}
