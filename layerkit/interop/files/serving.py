"""Says which sizes pass the guards of a file's programs, by trying those near a refused one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from layerkit.interop.calls import General
from layerkit.interop.sizes import SIZE, Formula, Shapes

_REACH = 128
_LISTED = 3
_Place = tuple[int, int]


def advice(calls: Sequence[General], shapes: Shapes, names: Sequence[str]) -> str:
    examples = " and ".join(dict.fromkeys(", ".join(map(str, each.example)) for each in calls))
    calls = [each for each in calls if list(map(len, each.example)) == list(map(len, shapes))]
    sentences = [f"It was saved for {examples}."]
    for index, shape in enumerate(shapes) if calls else ():
        for axis, size in enumerate(shape):
            place = index, axis
            if any(_serving(calls, place, [size])):
                continue
            around = range(size - 1, max(size - _REACH, 0), -1), range(size, size + _REACH)
            near = [
                n for way in around for n in itertools.islice(_serving(calls, place, way), _LISTED)
            ]
            listed = sorted({*near} or {each.example[index][axis] for each in calls})
            sentences.append(
                f"For axis {axis} of argument {names[index]}, the nearest sizes that serve are "
                f"{', '.join(map(str, listed))}."
            )
    if calls and len(sentences) == 1:
        sentences.append("Each size serves, but not together with the others.")
    return " ".join(sentences)


def _serving(calls: Sequence[General], place: _Place, sizes: Iterable[int]) -> Iterator[int]:
    """The sizes that some program takes at one place, with its example's sizes elsewhere."""
    tied = [(each, _tied(each, place)) for each in calls]
    for size in sizes:
        if any(each.admits(_with_size(each.example, places, size)) for each, places in tied):
            yield size


def _tied(general: General, place: _Place) -> set[_Place]:
    """The axes that must be equal to this one, such as the batch of each input."""
    pairs = [
        {size.operands for size in guard.operands}
        for guard in general.guards
        if guard.operator == "=="
        and all(isinstance(x, Formula) and x.operator == SIZE for x in guard.operands)
    ]
    found = {place}
    for _ in range(2):
        found = found.union(*(pair for pair in pairs if pair & found))
    return found


def _with_size(shapes: Shapes, places: set[_Place], size: int) -> Shapes:
    return tuple(
        tuple(size if (index, axis) in places else own for axis, own in enumerate(shape))
        for index, shape in enumerate(shapes)
    )
