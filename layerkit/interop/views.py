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
      operations: the names of the views since the base, or since the nearest detached tensor.
      is_detached: it shares its parent's memory, but has a history of its own.
      history: then, an array whose derivative is this tensor's. None stands for zero.
    """

    base: Base
    parent: "Tensor | None" = None
    view: Callable[[Any], Any] = lambda value: value
    operations: frozenset[str] = frozenset()
    is_detached: bool = False
    history: Any = None
    value: Any = None
    version: int = -1

    def viewed(self, name: str, view: Callable[[Any], Any], has_gradient: bool) -> "Tensor":
        tensor = Tensor(self.base, self, view, self.operations | {name})
        return tensor if has_gradient else tensor.detached()

    def detached(self, history: Any = None) -> "Tensor":
        return Tensor(self.base, self, is_detached=True, history=history)

    def read(self) -> Any:
        if self.version != self.base.version:
            value = self.view(self.parent.read() if self.parent else self.base.value)
            if self.is_detached:
                has_history = self.history is not None and _is_inexact(value)
                value = unrecorded(self.history, value) if has_history else lax.stop_gradient(value)
            self.value, self.version = value, self.base.version
        return self.value

    def write(self, value: jax.Array, has_gradient: bool) -> None:
        """The gradient of `value` goes no further than the nearest detached tensor."""
        root = self
        while root.parent and not root.is_detached:
            root = root.parent
        if widths.is_wide(value) and self.base.value.dtype == np.int32:
            with widths.allowing(value):
                self.base.value = self.base.value.astype(value.dtype)
            self.base.version += 1
        old = root.read()
        with widths.allowing(old, value):
            new = value.astype(old.dtype) if root is self else self._scattered(root, value)
        if root.parent:
            root.history = new if has_gradient else root.history
            root.parent.write(new, has_gradient=False)
            return
        self.base.value = unrecorded(old, new) if _is_inexact(old) and not has_gradient else new
        self.base.is_written = True
        self.base.version += 1

    def set_derivative(self, value: jax.Array) -> None:
        """`value` equals the tensor. If this is a view, its base keeps its own derivative."""
        if self.parent is None:
            self.base.value = value
            self.base.version += 1
        self.value, self.version, self.history = value, self.base.version, value

    def _from(self, root: "Tensor", value: Any) -> Any:
        if self is root or self.parent is None:
            return value
        return self.view(self.parent._from(root, value))

    def _scattered(self, root: "Tensor", value: jax.Array) -> jax.Array:
        """`root` with `value` in the entries that this view picks."""
        base = root.read()
        if REINTERPRETING in self.operations:
            raise NotImplementedError(
                "from_torch: the source writes through a view(dtype) of a tensor. Compute a new "
                "tensor from that view, and view it back."
            )
        value = value.astype(self.read().dtype)
        if not _is_inexact(base):
            # Only floats can be transposed. So view each entry's position, to see where values go.
            places = self._from(root, jnp.arange(base.size).reshape(base.shape))
            return base.ravel().at[places].set(value).reshape(base.shape)

        # A view's transpose puts the entries back. One may pick a complex number's real part.
        def like_base(parts: jax.Array) -> jax.Array:
            return lax.complex(*jnp.unstack(parts)) if jnp.iscomplexobj(base) else parts

        old, value = _parts(base), _parts(value)
        put_back = jax.linear_transpose(lambda x: _parts(self._from(root, like_base(x))), old)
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
