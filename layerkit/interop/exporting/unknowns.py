"""Stand-ins for values that differ from call to call, to see whether a result depends on them."""

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.utils._pytree import tree_leaves

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"


class Branches:
    """Answers each `if` that asks an unknown, in a different way in each run."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, bool] = {}

    def answer(self, place: Hashable) -> bool:
        return self._answers.setdefault(place, False)

    def runs(self) -> Iterator[None]:
        """Yields once for each way through the branches. A line of code has one answer in a run."""
        while True:
            yield
            while self._answers and list(self._answers.values())[-1]:
                self._answers.popitem()
            if not self._answers:
                return
            self._answers[next(reversed(self._answers))] = True


class Unknown:
    """Whatever is computed from it is unknown too, and whatever needs its value raises."""

    def __init__(self, branches: Branches) -> None:
        self._branches = branches

    def _derived(self, *_: Any, **__: Any) -> "Unknown":
        return Unknown(self._branches)

    def _needed(self, *_: Any) -> Any:
        raise LookupError("the value is unknown")

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        return self._branches.answer((caller.f_code, caller.f_lasti))

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("_"):
            raise AttributeError(name)
        return self._derived()

    def __format__(self, _: str) -> str:
        return "?"

    def append(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _first_unknown((args, kwargs))._derived()

    extend = __setitem__ = append
    __call__ = __getitem__ = __neg__ = __abs__ = _derived
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _derived  # type: ignore[assignment]
    __hash__ = __iter__ = __len__ = _needed
    __array_ufunc__ = None


for _name in _ARITHMETIC.split():
    setattr(Unknown, f"__{_name}__", Unknown._derived)
    setattr(Unknown, f"__r{_name}__", Unknown._derived)


def _first_unknown(tree: Any) -> Unknown:
    return next(leaf for leaf in tree_leaves(tree) if isinstance(leaf, Unknown))


class Uniform(Unknown):
    """A number between 0 and 1. Layer drop with a rate of zero compares one, and never drops."""

    def _compared(self, test: Callable[[Any, Any], bool], other: Any) -> Any:
        is_decided = isinstance(other, int | float) and not 0 < other < 1
        return test(0.5, other) if is_decided else self._derived()


for _name in ("lt", "le", "gt", "ge"):
    _test = getattr(operator, _name)
    setattr(Uniform, f"__{_name}__", functools.partialmethod(Uniform._compared, _test))
