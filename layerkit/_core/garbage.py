"""Keeps Python's collector of cycles out of a trace."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """A trace makes so many lasting objects that the collector would walk all of JAX and PyTorch
    again and again, for a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
