"""The programs that a model keeps, so that its memory levels off however many shapes it meets."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax

MOST_KEPT = 64

Key = TypeVar("Key", bound=Hashable)
Program = TypeVar("Program")

_dropped = itertools.count(1)


class Recent(Generic[Key, Program]):
    """Threads that ask for a new key at the same time may each make its program."""

    def __init__(self) -> None:
        self._programs = collections.OrderedDict[Key, Program]()

    def __reduce__(self) -> Any:
        return Recent, ()

    def items(self) -> list[tuple[Key, Program]]:
        return list(self._programs.items())

    def get(self, key: Key, make: Callable[[], Program]) -> Program:
        if (program := self._programs.get(key)) is not None:
            with contextlib.suppress(KeyError):
                self._programs.move_to_end(key)
            return program
        program = self._programs[key] = make()
        if len(self._programs) > MOST_KEPT:
            self._programs.popitem(last=False)
            # JAX keeps the trace of each jitted function for every shape, those of `jax.numpy` too,
            # and can only forget everything. Compiling what is still in use once more costs little
            # beside so many new programs.
            if next(_dropped) % (2 * MOST_KEPT) == 0:
                jax.clear_caches()
        return program
