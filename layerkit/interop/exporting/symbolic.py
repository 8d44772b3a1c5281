"""Exports with symbolic sizes, each of which serves many shapes."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from layerkit.interop.calls import Call, General
from layerkit.interop.exporting import generalizing
from layerkit.interop.exporting.formulas import Formulas
from layerkit.interop.exporting.tensors import exact_type
from layerkit.interop.exporting.tracing import Signature

_ALL_AXES = sys.maxsize


class Generalizer:
    """`export` gives a signature's call with the formulas of its sizes, or raises."""

    def __init__(self, export: Callable[[Signature], tuple[Call, Formulas]]) -> None:
        self._export = export
        self._too_slow: set[int] = set()

    def general(self, signature: Signature, plain: Call, axes: int = _ALL_AXES) -> General | None:
        """None if the source does not run on so many symbolic axes as it does on numbers."""
        if axes in self._too_slow:
            return None
        try:
            with _quietly():
                call, formulas = self._export(signature._replace(symbolic_axes=axes))
                general = _as_general(signature, formulas.guards(), call)
            if not generalizing.agrees(general, plain, signature.shapes):
                return None
            if (far := generalizing.distant(general)) == signature.shapes:
                return general
            other = self._plain(signature.with_shapes(far))
            return general if other and generalizing.agrees(general, other.at(far), far) else None
        except TimeoutError:
            self._too_slow.add(axes)
        except Exception:
            # The plain export has served, and goes on serving.
            pass
        return None

    def cover(self, signature: Signature, found: list[General], reach: int = 2) -> None:
        """Adds a call for these shapes and for their neighbours, if the source takes them."""
        shapes = signature.shapes
        if any(general.admits(shapes) for general in found):
            return
        if (plain := self._plain(signature)) is None:
            return
        sized = plain.at(shapes)
        free = self.general(signature, sized)
        general = free or self.general(signature, sized, axes=1)
        found.append(general := general or _as_general(signature, Formulas(shapes).guards(), plain))
        for other in generalizing.neighbours(general, has_free_volume=bool(free)) if reach else ():
            self.cover(signature.with_shapes(other), found, reach - 1)

    def fixed_axes(self, signature: Signature, found: Sequence[General]) -> list[int]:
        """Those along which the source takes larger inputs, and none of these calls does."""
        fixed = []
        for axis, size in generalizing.axes_of(signature.shapes):
            # A neighbour has twice the size, so that one would prove nothing.
            larger = generalizing.resized(signature.shapes, axis, size, 3 * size)
            is_held = any(general.admits(larger) for general in found)
            if not is_held and self._plain(signature.with_shapes(larger)):
                fixed.append(axis)
        return fixed

    def _plain(self, signature: Signature) -> Call | None:
        with contextlib.suppress(Exception), _quietly():
            call, _ = self._export(signature)
            return None if call.refusal else call
        return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs each failure, also of an export that was only worth a try."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _as_general(signature: Signature, guards: Any, call: Call) -> General:
    types = tuple(exact_type(dtype) for _, dtype in signature.inputs)
    return General(signature.modes, signature.arguments, types, signature.shapes, guards, call)
