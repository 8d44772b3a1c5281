"""Tensors that can be written to, and that share memory.

JAX has neither. So each tensor is kept as the latest value of its base, and the function that
views that.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit.interop import widths
from layerkit.interop.derivatives import unrecorded

# In these views, several entries may lie at one place in memory.
_OVERLAPPING = {"unfold", "as_strided", "expand", "expand_as", "broadcast_to"}
REINTERPRETING = "view.dtype"


@dataclasses.dataclass
class Base:
    """`is_written` stays False if only the value's derivative was replaced."""

    value: Any
    version: int = 0
    is_written: bool = False


@dataclasses.dataclass
class Tensor:
    """The base itself, or `view` of the tensor `parent`.

    Attributes:
      operations: the names of all views between the base and this tensor.
      gradient_to: the tensor whose place this one took through `.data`. It gets the gradient.
    """

    base: Base
    parent: "Tensor | None" = None
    view: Callable[[Any], Any] = lambda value: value
    operations: frozenset[str] = frozenset()
    is_detached: bool = False
    gradient_to: Any = None
    value: Any = None
    version: int = -1

    def viewed(self, name: str, view: Callable[[Any], Any], has_gradient: bool) -> "Tensor":
        is_detached = self.is_detached or not has_gradient
        return Tensor(self.base, self, view, self.operations | {name}, is_detached)

    def in_place_of(self, other: "Tensor") -> "Tensor":
        """What `other` is after `other.data = self`."""
        return Tensor(self.base, self, operations=self.operations, gradient_to=other.read())

    def read(self) -> Any:
        if self.version != self.base.version:
            value = self.view(self.parent.read() if self.parent else self.base.value)
            if self.gradient_to is not None and _is_inexact(value):
                value = unrecorded(self.gradient_to, value)
            self.value = lax.stop_gradient(value) if self.is_detached else value
            self.version = self.base.version
        return self.value

    def write(self, value: jax.Array, has_gradient: bool) -> None:
        old = self.base.value
        if widths.is_wide(value) and old.dtype == np.int32:
            with widths.allowing(value):
                old = self.base.value = old.astype(value.dtype)
            self.base.version += 1
        with widths.allowing(old, value):
            new = self._scattered(value) if self.parent else value.astype(old.dtype)
        if self.is_detached or not has_gradient:
            new = unrecorded(old, new) if _is_inexact(old) else new
        else:
            self.gradient_to = None
        self.base.value, self.base.is_written = new, True
        self.base.version += 1

    def set_derivative(self, value: jax.Array) -> None:
        """`value` equals the tensor. If this is a view, its base keeps its own derivative."""
        if self.parent is None:
            self.base.value = value
            self.base.version += 1
        self.value, self.version, self.is_detached = value, self.base.version, False

    def _from_base(self, value: Any) -> Any:
        return self.view(self.parent._from_base(value)) if self.parent else value

    def _scattered(self, value: jax.Array) -> jax.Array:
        """The base with `value` in the entries that this view picks."""
        base = self.base.value
        if REINTERPRETING in self.operations:
            raise NotImplementedError(
                "from_torch: the source writes through a view(dtype) of a tensor. Compute a new "
                "tensor from that view, and view it back."
            )
        value = value.astype(self.read().dtype)
        if not _is_inexact(base):
            # Only floats can be transposed. So view each entry's position, to see where values go.
            places = self._from_base(jnp.arange(base.size).reshape(base.shape))
            return base.ravel().at[places].set(value).reshape(base.shape)

        # A view's transpose puts the entries back. One may pick a complex number's real part.
        def like_base(parts: jax.Array) -> jax.Array:
            return lax.complex(*jnp.unstack(parts)) if jnp.iscomplexobj(base) else parts

        old, value = _parts(base), _parts(value)
        put_back = jax.linear_transpose(lambda x: _parts(self._from_base(like_base(x))), old)
        (new,), may_overlap = put_back(value), not self.operations.isdisjoint(_OVERLAPPING)
        if value.size == old.size and not may_overlap:
            return like_base(new)
        counts = jnp.abs(put_back(jnp.ones_like(value))[0])
        new = new / jnp.maximum(counts, 1) if may_overlap else new
        return like_base(jnp.where(counts != 0, new, old))


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _parts(x: jax.Array) -> jax.Array:
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x
