"""Exports with symbolic sizes, each of which serves many shapes."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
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
                return general if generalizing.agrees(general, plain) else None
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
        try:
            with _quietly():
                plain, _ = self._export(signature)
        except Exception:
            return
        if plain.refusal:
            return
        free = self.general(signature, plain.at(shapes))
        if not (free or found):
            warnings.warn(
                f"save: the source does not export with symbolic sizes, so apart from the batch "
                f"the file takes only {', '.join(map(str, shapes))} and the shapes of earlier "
                "calls. Call the module once with each shape that you need, before save.",
                RuntimeWarning,
                stacklevel=5,
            )
        general = free or self.general(signature, plain.at(shapes), axes=1)
        found.append(general := general or _as_general(signature, Formulas(shapes).guards(), plain))
        for other in generalizing.neighbours(general, has_free_volume=bool(free)) if reach else ():
            types = (dtype for _, dtype in signature.inputs)
            inputs = tuple(zip(other, types, strict=True))
            self.cover(signature._replace(inputs=inputs), found, reach - 1)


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
