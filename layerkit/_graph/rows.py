"""The norm kernels sum the rows of a matrix. This chooses the axes that serve as those rows."""

import itertools
import math
from collections.abc import Container, Sequence

import numpy as np

from layerkit._core.dispatch import Backend, choose_backend

# With fewer rows than this, XLA's own loops are as fast.
FEWEST_ROWS = 16


def choose_rows(shape: Sequence[int], axes: Container[int]) -> tuple[int, ...]:
    """The neighbours among `axes`, short of the last axis, that hold most entries, if enough."""
    groups = itertools.groupby(range(len(shape) - 1), axes.__contains__)
    runs = [tuple(run) for is_among, run in groups if is_among]
    rows = max(runs, key=lambda run: math.prod(shape[axis] for axis in run), default=())
    return rows if math.prod(shape[axis] for axis in rows) >= FEWEST_ROWS else ()


def keep_shape(
    memory: Sequence[int], shape: Sequence[int], rows: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The same rows in the memory's own shape, if it has them, so that nothing is reshaped."""
    before, after = math.prod(shape[: rows[0]]), math.prod(shape[rows[-1] + 1 :])
    starts = [axis for axis in range(len(memory)) if math.prod(memory[:axis]) == before]
    ends = [axis for axis in range(len(memory)) if math.prod(memory[axis:]) == after]
    if not (starts and ends):
        return tuple(shape), rows
    return tuple(memory), tuple(range(starts[-1], ends[-1]))


def without(shape: Sequence[int], rows: Container[int], *, keepdims: bool = False) -> list[int]:
    return [1 if a in rows else n for a, n in enumerate(shape) if keepdims or a not in rows]


def backend() -> Backend:
    return choose_backend("accelerate", None, np.float32)
