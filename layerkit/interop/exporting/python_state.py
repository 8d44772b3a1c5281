"""What a call changes outside its graph: attributes, closures and globals."""

import collections
import functools
import io
import random
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from layerkit.interop.exporting import objects

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CACHED_FUNCTION: Any = type(functools.cache(int))
# A larger array is compared, but not copied to be put back.
_MOST_BYTES = 2**20


class Snapshot:
    """All that some objects hold at one time. `describe` says when two tensors count as equal."""

    def __init__(
        self, roots: Mapping[str, Any], describe: Callable[[torch.Tensor], Hashable]
    ) -> None:
        self._describe = describe
        self.members = {each.label: each for each in objects.walk(roots, with_globals=True)}
        values = [member.value for member in self.members.values()]
        self.descriptions = dict(zip(self.members, map(self._description, values), strict=True))
        tables = [vars(x) for x in values if objects.has_attributes(x)]
        self._contents = [
            (x, contents) for x in (*values, *tables) if (contents := _contents(x)) is not None
        ]

    def _description(self, value: Any) -> Hashable:
        """Of the value itself. Its members have their own."""
        if isinstance(value, (*objects.NUMBERS_AND_TEXT, np.generic)):
            return repr(value)
        if isinstance(value, torch.Tensor):
            return self._describe(value)
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, _GENERATORS):
            return state_of(value)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            # Its position cannot be read, so it always counts as changed.
            return object()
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
            _refill(container, contents)


def _contents(value: Any) -> Any:
    """What `_refill` needs to put a container back as it is."""
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list | set | collections.deque):
        return list(value)
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MOST_BYTES:
        return value.copy()
    return value.cache_info().misses if isinstance(value, _CACHED_FUNCTION) else None


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in dict.keys(container) - contents.keys():
            del container[key]
        for key in contents.keys() - dict.keys(container):
            container[key] = contents[key]
    elif isinstance(container, np.ndarray):
        np.copyto(container, contents)
    elif isinstance(container, _CACHED_FUNCTION):
        # What it has cached meanwhile may be a tensor without values.
        if container.cache_info().misses != contents:
            container.cache_clear()
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        container.update(contents) if isinstance(container, set) else container.extend(contents)


def _outer_paths(path: str) -> Iterator[str]:
    return (path[:end] for end, letter in enumerate(path) if letter in ".[<")


def state_of(generator: Any) -> str:
    if isinstance(generator, random.SystemRandom):
        return ""
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    with np.printoptions(threshold=1000):
        return repr(state)
