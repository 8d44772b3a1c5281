"""Arrays whose transposes, reshapes and broadcasts are noted, and not yet done.

XLA cannot move a transpose across a kernel call. So a layer's result stays in the layout that the
kernel gave it, and a `View` records how the function sees it, much as NumPy's strides do. If the
next layer wants that layout again, nothing is ever transposed.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array


class Factor(NamedTuple):
    """An axis, or a part of one. A stride of zero repeats the same entries."""

    size: int
    stride: int


# For each axis, the factors that it is the product of, the slowest first. None has size 1.
Layout = tuple[tuple[Factor, ...], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The entries of `memory`, in row-major order whatever its shape, seen through `layout`."""

    memory: Array
    layout: Layout = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        # A jaxpr hands back a constant without axes as a Python number.
        if isinstance(self.memory, int | float | complex):
            object.__setattr__(self, "memory", jnp.asarray(self.memory))

    @staticmethod
    def of(held: Any) -> "View":
        if isinstance(held, View):
            return held
        array = jnp.asarray(held)
        return View(array, row_major(array.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.layout)

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.layout for factor in axis]

    @property
    def stored(self) -> list[Factor]:
        """The factors that do not repeat, in the order of the memory."""
        return sorted((f for f in self.factors if f.stride), key=lambda f: -f.stride)

    @property
    def order(self) -> list[int]:
        """The axes in the order of the memory. One that is not stored follows its neighbour."""
        strides = (max((f.stride for f in axis), default=0) for axis in self.layout)
        return _by_stride(list(strides))

    @property
    def is_in_order(self) -> bool:
        return self.factors == self.stored

    def physical(self) -> Array:
        """The memory, with an axis for each stored factor."""
        return self.memory.reshape([factor.size for factor in self.stored])

    def compact(self) -> Array:
        """The array as it is seen, but with size 1 along the axes that only repeat."""
        layout = tuple(axis if any(f.stride for f in axis) else () for axis in self.layout)
        return View(self.memory, layout).array()

    def array(self) -> Array:
        """The array as it is seen."""
        array, factors, stored = self.memory, self.factors, self.stored
        order = [stored.index(factor) for factor in factors if factor.stride]
        if order != sorted(order):
            array = self.physical().transpose(order)
        if len(stored) < len(factors):
            array = array.reshape([factor.size if factor.stride else 1 for factor in factors])
            array = jnp.broadcast_to(array, [factor.size for factor in factors])
        return array.reshape(self.shape)

    def transpose(self, order: Sequence[int]) -> "View":
        return View(self.memory, tuple(self.layout[axis] for axis in order))

    def untranspose(self, order: Sequence[int]) -> "View":
        return self.transpose(np.argsort(order).tolist())

    def broadcast(self, shape: Sequence[int], places: Sequence[int] | None = None) -> "View":
        """As `lax.broadcast_in_dim`. By default the axes keep their places."""
        known = dict(
            zip(range(len(self.layout)) if places is None else places, self.layout, strict=True)
        )
        repeats = [(Factor(size, 0),) if size > 1 else () for size in shape]
        return View(self.memory, tuple(known.get(axis) or r for axis, r in enumerate(repeats)))

    def reshape(self, shape: Sequence[int]) -> "View":
        pending = _joined(self.factors)
        layout = []
        for size in shape:
            axis = []
            while size > 1:
                factor = pending.pop(0)
                if factor.size % size == 0 and factor.size > size:
                    rest = factor.size // size
                    pending.insert(0, Factor(rest, factor.stride))
                    factor = Factor(size, factor.stride * rest)
                elif size % factor.size:
                    # The new axes cut across the factors, so the entries must really move.
                    return View.of(self.array().reshape(shape))
                axis.append(factor)
                size //= factor.size
            layout.append(tuple(axis))
        return View(self.memory, tuple(layout))

    def expanded(self) -> "View":
        """The same with every repeat stored, each beside its neighbour."""
        factors = self.factors
        if all(factor.stride for factor in factors):
            return self
        order = _by_stride([factor.stride for factor in factors])
        memory = View(self.memory, tuple((factors[index],) for index in order)).array()
        dense = dict(zip(order, row_major(memory.shape), strict=True))
        each = iter(dense[index][0] for index in range(len(factors)))
        return View(memory, tuple(tuple(itertools.islice(each, len(a))) for a in self.layout))

    def reduced(self, axes: Sequence[int], memory: Array) -> "View":
        """The view of `memory`, which is what remains of this one's when `axes` are reduced."""
        kept = [axis for index, axis in enumerate(self.layout) if index not in axes]
        stride, dense = 1, {}
        for factor in sorted((f for axis in kept for f in axis), key=lambda f: f.stride):
            dense[factor], stride = Factor(factor.size, stride), stride * factor.size
        return View(memory, tuple(tuple(dense[factor] for factor in axis) for axis in kept))

    def arranged_as(self, other: "View") -> "View":
        """This, broadcast to the other's shape, with an axis for each of the other's factors.

        The axes are in the order of the other's memory, and its repeats come last.
        """
        factors = other.factors
        order = sorted(range(len(factors)), key=lambda index: -factors[index].stride)
        return self.broadcast(other.shape).reshape([f.size for f in factors]).transpose(order)


def as_array(held: Any) -> Any:
    return held.array() if isinstance(held, View) else held


def row_major(shape: Sequence[int]) -> Layout:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(
        (Factor(n, stride),) if n != 1 else () for n, stride in zip(shape, strides, strict=True)
    )


def _by_stride(strides: Sequence[int]) -> list[int]:
    """Indices by falling stride. One with a stride of zero stays behind the one before it."""
    filled = list(itertools.accumulate(strides, lambda last, each: each or last, initial=math.inf))
    return sorted(range(len(strides)), key=lambda index: -filled[index + 1])


def _joined(factors: Sequence[Factor]) -> list[Factor]:
    """Joins the neighbours that are neighbours in memory too."""
    joined: list[Factor] = []
    for size, stride in factors:
        if joined and joined[-1].stride == size * stride:
            size *= joined.pop().size
        joined.append(Factor(size, stride))
    return joined
