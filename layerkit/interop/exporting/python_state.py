"""What a call changes outside its graph: attributes, globals and Python's random numbers."""

import collections
import contextlib
import itertools
import random
import secrets
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch

from layerkit.interop.exporting import objects

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Marks the generators that exist before a call, and so run on. No model would choose it.
_RUNNING_SEED = 0x6C617965726B6974
_MUTABLE = (dict, list, set, collections.deque)


class Snapshot:
    """All that some objects hold at one time. `describe` says when two tensors count as equal."""

    def __init__(
        self, roots: Mapping[str, Any], describe: Callable[[torch.Tensor], Hashable]
    ) -> None:
        self._describe = describe
        self.members = {each.label: each for each in objects.walk(roots, with_globals=True)}
        values = [member.value for member in self.members.values()]
        self.descriptions = dict(zip(self.members, map(self._description, values), strict=True))
        tables = [vars(x) for x in values if isinstance(x, torch.nn.Module)]
        self._contents = [
            (x, list(dict.items(x) if isinstance(x, dict) else x))
            for x in (*values, *tables)
            if isinstance(x, _MUTABLE)
        ]

    def _description(self, value: Any) -> Hashable:
        """Of the value itself. Its members have their own."""
        if isinstance(value, (*objects.NUMBERS_AND_TEXT, np.generic, itertools.count)):
            return repr(value)
        if isinstance(value, torch.Tensor):
            return self._describe(value)
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, _GENERATORS):
            return _state_of(value)
        if isinstance(value, objects.SEQUENCES):
            return tuple(repr(x) if isinstance(x, objects.NUMBERS_AND_TEXT) else 0 for x in value)
        return value if isinstance(value, type | torch.dtype | torch.device) else type(value)

    def changes(self, later: "Snapshot") -> list[str]:
        """The paths that differ, but for those inside another that does."""
        old, new = self.descriptions, later.descriptions
        paths = [path for path in {**old, **new} if old.get(path, old) != new.get(path, new)]
        changed = set(paths)
        return [path for path in paths if changed.isdisjoint(_outer_paths(path))]

    def replace(self, path: str, value: Any) -> None:
        """Puts a value at a path, or else in the place of the nearest thing that holds that."""
        members = map(self.members.get, [path, *reversed(list(_outer_paths(path)))])
        if replace := next((each.replace for each in members if each and each.replace), None):
            replace(value)

    def generators(self, paths: Collection[str]) -> list[str]:
        members = (member for path, member in self.members.items() if path in paths)
        return [member.label for member in members if isinstance(member.value, _GENERATORS)]

    def restore(self, later: "Snapshot") -> None:
        """Undoes the changes, since globals and closures may be the user's own objects."""
        for path, member in self.members.items():
            now = later.members.get(path)
            if member.replace and now and now.value is not member.value:
                member.replace(member.value)
        for container, contents in self._contents:
            if len(container) != len(contents) or (
                not isinstance(container, dict)
                and any(a is not b for a, b in zip(container, contents, strict=True))
            ):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(
                    contents
                )


def _outer_paths(path: str) -> Iterator[str]:
    return (path[:end] for end, letter in enumerate(path) if letter in ".[<")


def _state_of(generator: Any) -> str:
    if isinstance(generator, random.SystemRandom):
        return ""
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    with np.printoptions(threshold=1000):
        return repr(state)


class Draws:
    """Notices the random numbers that are drawn in Python, and undoes those draws.

    Attributes:
      libraries: those whose global generator was used.
      has_own_generator: whether one was made without a seed.
    """

    def __init__(self) -> None:
        self.libraries: list[str] = []
        self.has_own_generator = False

    @contextlib.contextmanager
    def watching(self, extreme: int | None = None) -> Iterator["Draws"]:
        """With an `extreme` of 0 or 1, uniform draws lie at that end of their range."""
        python, numpy = random.getstate(), np.random.get_state()
        if extreme is not None:
            words = _twister_state(extreme)
            random.setstate((python[0], (*words, 0), None))
            np.random.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))
        before = [_state_of(random), _state_of(np.random)]
        with mock.patch("numpy.random.bit_generator.randbits", wraps=secrets.randbits) as entropy:
            try:
                yield self
            finally:
                after = [_state_of(random), _state_of(np.random)]
                names = zip(("Python", "NumPy"), before, after, strict=True)
                self.libraries = [name for name, old, new in names if old != new]
                self.has_own_generator = entropy.called
                if self.libraries or extreme is not None:
                    random.setstate(python)
                    np.random.set_state(numpy)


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


def _twister_state(extreme: int) -> list[int]:
    """A Mersenne Twister's state, whose next words begin with 20 bits that all equal `extreme`."""
    low_bits, high_bits = random.Random(0), extreme * 0xFFFFF000
    return [_untempered(high_bits | low_bits.getrandbits(12)) for _ in range(624)]


def _untempered(word: int) -> int:
    """The inverse of the four shifts by which the twister turns its state into an output."""
    for shift, mask in ((-18, 0xFFFFFFFF), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 0xFFFFFFFF)):
        tempered = word
        for _ in range(32 // abs(shift)):
            word = tempered ^ ((word << shift if shift > 0 else word >> -shift) & mask)
    return word


class WriteOnly:
    """Stands for a counter or a log. It can be added to, and any other use raises."""

    def __init__(self, path: str, reads: list[str]) -> None:
        self._path, self._reads = path, reads

    def _add(self, _: Any) -> "WriteOnly":
        return self

    def _read(self, *_: Any, **__: Any) -> Any:
        self._reads.append(self._path)
        raise LookupError(f"{self._path} is read")

    def __getattr__(self, name: str) -> Any:
        return self._read()

    def append(self, _: Any) -> None:
        pass

    extend = add = append
    __add__ = __radd__ = __sub__ = add_ = _add
    __bool__ = __len__ = __eq__ = __ne__ = __hash__ = __iter__ = __getitem__ = _read
