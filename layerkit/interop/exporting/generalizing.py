"""Decides whether an export with symbolic sizes means what one with plain sizes does.

Python can tell a symbol from a number, as with `isinstance(size, int)`, and no guard records that.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from layerkit.interop import aten, steps
from layerkit.interop.calls import Call, General
from layerkit.interop.program import Instruction, Name, Program, Step
from layerkit.interop.sizes import Shapes


def agrees(general: General, plain: Call, shapes: Shapes) -> bool:
    """Whether both do the same with the inputs and the weights, at `plain`'s shapes."""
    own = general.call.at(shapes)
    fields = "weight_names", "results", "assigned_names", "switched", "refusal"
    return (
        general.admits(shapes)
        and all(getattr(own, name) == getattr(plain, name) for name in fields)
        and list(_work(own.program)) == list(_work(plain.program))
        and _rounded_tables(own.program) <= _rounded_tables(plain.program)
    )


def computes_tables(general: General, plain: Call) -> bool:
    """Whether JAX computes, from the sizes, something that PyTorch gave `plain` as a constant."""
    own, given = (
        sum(not is_reached for _, is_reached in _by_dependence(call.program))
        for call in (general.call, plain)
    )
    return own > given


def _by_dependence(program: Program) -> Iterator[tuple[Instruction, bool]]:
    """Each instruction, and whether an input or noise reaches it."""
    reached = set(program.inputs)
    for step in program.steps:
        read = (step.args, step.kwargs) if isinstance(step, Step) else (step.target, step.value)
        names = (x for x in jax.tree.leaves(read) if isinstance(x, Name))
        is_noise = isinstance(step, Step) and step.translation.takes("key")
        if is_reached := is_noise or not reached.isdisjoint(names):
            reached.add(step.name if isinstance(step, Step) else step.target)
        yield step, is_reached


def _work(program: Program) -> Iterator[Any]:
    """The steps that are no table, without their names."""

    def plain(leaf: Any) -> Any:
        return list(_work(leaf)) if isinstance(leaf, Program) else repr(leaf)

    for step, is_reached in _by_dependence(program):
        if is_reached and isinstance(step, Step):
            if _may_be_left_out(step):
                continue
            arguments = jax.tree.map(plain, (step.args, step.kwargs))
            yield step.operation, arguments, step.result, step.has_gradient
        elif is_reached:
            yield type(step)


def _may_be_left_out(step: Step) -> bool:
    """PyTorch records a slice of a whole axis only for a symbol. Later shapes show its length."""
    name = step.translation.name
    return name == "alias" or (name == "slice" and not step.args[2] and step.args[4] == 1)


def _rounded_tables(program: Program) -> int:
    """How often a table of floats is rounded or compared, where JAX's last bit could show."""
    inexact: set[Name] = set()
    count = 0
    for step, is_reached in _by_dependence(program):
        if is_reached or not isinstance(step, Step):
            continue
        operands = [x for x in jax.tree.leaves(step.args) if isinstance(x, Name)]
        count += aten.is_stepwise(step) and not inexact.isdisjoint(operands)
        is_float = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(step.result))
        makes_whole = not operands and all(
            not isinstance(x, float) or x.is_integer() for x in jax.tree.leaves(step.args)
        )
        is_copy = step.is_view or step.translation in (steps.CONSTANT, steps.ELEMENT)
        is_exact = is_copy or (makes_whole and step.translation.name != "linspace")
        if not inexact.isdisjoint(operands) or (is_float and not is_exact):
            inexact.add(step.name)
    return count


def axes_of(shapes: Shapes) -> list[tuple[int, int]]:
    """Each axis with its size. Inputs that share both are taken to change together."""
    return list(dict.fromkeys(pair for shape in shapes for pair in enumerate(shape)))


def resized(shapes: Shapes, axis: int, old: int, new: int) -> Shapes:
    return tuple(
        tuple(new if pair == (axis, old) else pair[1] for pair in enumerate(shape))
        for shape in shapes
    )


def distant(general: General) -> Shapes:
    """Shapes that it admits, with each axis that is free far longer, and if it may be, odd."""
    shapes = general.example
    for axis, size in sorted(axes_of(shapes), reverse=True):
        sizes = (*range(3 * size | 1, 4 * size + 64, 2), 4 * size, 2 * size)
        candidates = (resized(shapes, axis, size, new) for new in sizes)
        shapes = next(filter(general.admits, candidates), shapes)
    return shapes


def neighbours(general: General, *, has_free_volume: bool) -> Iterator[Shapes]:
    """Shapes that users will pass too, but that an export sets apart from its example's.

    It takes a size of 1 for a constant, and any other size for 2 or more. That parts a batch of one
    from the others, and an input that the model shrinks to a single voxel from a larger one.
    """
    example = general.example
    first = example[0] if example else ()
    for axis, size in enumerate(first[:2]):
        yield resized(example, axis, size, 2 if size == 1 else 1)
    if len(first) > 2 and has_free_volume:
        yield tuple(
            (*shape[:2], *(2 * n for n in shape[2:])) if shape[2:] == first[2:] else shape
            for shape in example
        )
