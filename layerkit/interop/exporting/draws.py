"""Notices the random numbers that a call draws outside its graph."""

import contextlib
import inspect
import random
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from layerkit.interop.exporting.python_state import Snapshot, state_of
from layerkit.interop.exporting.unknowns import Branches, Uniform, Unknown

# Marks the generators that exist before a call, and so run on. No model would choose it.
_RUNNING_SEED = 0x6C617965726B6974
_UNIFORM = {"random", "rand", "random_sample", "uniform"}
_DRAW_NOTHING = {"getstate", "setstate", "get_state", "set_state"}


@contextlib.contextmanager
def noting_draws() -> Iterator[list[str]]:
    """Gives a list, which afterwards names what may have been drawn from. It undoes the draws."""
    origins: list[str] = []
    python, numpy = random.getstate(), np.random.get_state()
    before = [state_of(random), state_of(np.random)]
    with (
        mock.patch("numpy.random.bit_generator.randbits", wraps=secrets.randbits) as entropy,
        mock.patch.object(random.Random, "seed", autospec=True, side_effect=_SEED) as seed,
    ):
        try:
            yield origins
        finally:
            if state_of(random) != before[0] or seed.called:
                origins.append("Python")
                random.setstate(python)
            if state_of(np.random) != before[1] or entropy.called:
                origins.append("NumPy")
                np.random.set_state(numpy)


_SEED = random.Random.seed


@contextlib.contextmanager
def unknown_draws(branches: Branches) -> Iterator[None]:
    """In this thread, the functions of `random` and `np.random` give unknowns, until a seed."""
    thread, seeded = threading.get_ident(), set()

    def replaced(module: Any, name: str) -> Callable[..., Any]:
        original = getattr(module, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            is_seeding = name in ("seed", "default_rng") and any(
                value is not None for value in (*args, *kwargs.values())
            )
            if is_seeding and name == "seed":
                seeded.add(module)
            if is_seeding or module in seeded or threading.get_ident() != thread:
                return original(*args, **kwargs)
            if name == "shuffle":
                raise LookupError("the order is unknown")
            is_uniform = name in _UNIFORM and not kwargs and args in ((), (0, 1))
            return (Uniform if is_uniform else Unknown)(branches)

        return draw

    with contextlib.ExitStack() as patches:
        for module in (random, np.random):
            names = (name for name in module.__all__ if name not in _DRAW_NOTHING)
            functions = [name for name in names if not inspect.isclass(getattr(module, name))]
            replacements: dict[str, Any] = {name: replaced(module, name) for name in functions}
            patches.enter_context(mock.patch.multiple(module, **replacements))
        yield


@contextlib.contextmanager
def noting_seeds(snapshot: Snapshot, used: set[int]) -> Iterator[None]:
    """Leaves in `used` the seeds that a call sets itself, and whose noise is the same every time.

    `used` gets the seed of each of PyTorch's generators that an operation draws from.
    """
    values = (member.value for member in snapshot.members.values())
    states = {x: x.get_state() for x in values if isinstance(x, torch.Generator)}
    for generator in states:
        generator.manual_seed(_RUNNING_SEED)
    # `torch.manual_seed` goes through this name.
    default = mock.Mock(wraps=torch.default_generator, manual_seed=used.add)
    try:
        with mock.patch.object(torch.random, "default_generator", default):
            yield
    finally:
        used.discard(_RUNNING_SEED)
        for generator, state in states.items():
            generator.set_state(state)
