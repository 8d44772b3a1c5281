"""Follows a matrix of a value's entries back through transposes, slices and the like.

A cell computes a matrix with a row for each sequence and a column for each hidden unit. Libraries
lay that out, join it and cut it in every way. Following the entries themselves makes all alike.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import operations
from layerkit._graph.graph import Value
from layerkit._graph.matching import MismatchError

Array = jax.Array
# For each axis of a value, a coordinate for each row, or for each column.
Coordinates = np.ndarray


@dataclasses.dataclass(frozen=True)
class Entries:
    """The matrix whose entry `(i, j)` is `value.ravel()[rows[i] + columns[j]]`.

    The offsets are held as bytes, so that two of these can be compared.
    """

    value: Value
    rows: bytes
    columns: bytes

    @staticmethod
    def at(value: Value, rows: Coordinates, columns: Coordinates) -> "Entries":
        """An axis of size one is broadcast, as is a value without axes."""
        shape = value.shape
        strides = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
        offsets = (np.array(strides, np.int64) @ each[: len(shape)] for each in (rows, columns))
        return Entries(value, *(each.tobytes() for each in offsets))

    @staticmethod
    def whole(value: Value, axis: int) -> "Entries":
        """All of a value, with a column for each place along `axis`."""
        rows = np.indices([1 if a == axis else n for a, n in enumerate(value.shape)])
        return Entries.at(value, rows.reshape(len(rows), -1), along(value, axis))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows) // 8, len(self.columns) // 8

    @property
    def rows_are_equal(self) -> bool:
        return not any(self.rows)

    @property
    def columns_are_equal(self) -> bool:
        return not np.ptp(np.frombuffer(self.columns, np.int64))

    def at_each_step(self, sequence: Value) -> "Entries":
        """The rows of all steps, in the sequence that a scan cuts this value from."""
        starts = np.arange(sequence.shape[0], dtype=np.int64) * math.prod(self.value.shape)
        rows = np.add.outer(starts, np.frombuffer(self.rows, np.int64))
        return Entries(sequence, rows.tobytes(), self.columns)

    def first_row(self) -> "Entries":
        return dataclasses.replace(self, rows=self.rows[:8])

    def first_column(self) -> "Entries":
        return dataclasses.replace(self, columns=self.columns[:8])

    def coordinates(self) -> tuple[Coordinates, Coordinates]:
        shape = self.value.shape
        offsets = [np.frombuffer(each, np.int64) for each in (self.rows, self.columns)]
        if not shape:
            return np.zeros((0, len(offsets[0])), int), np.zeros((0, len(offsets[1])), int)
        rows, columns = (np.array(np.unravel_index(each, shape)) for each in offsets)
        mixes = rows.any(1) & (np.ptp(columns, 1) > 0)
        if np.any(mixes | (rows.max(1) + columns.max(1) >= shape)):
            raise MismatchError("its step mixes the sequences with their features")
        return rows, columns

    def readable(self) -> "Entries":
        """These, unless `read` would raise."""
        self.coordinates()
        return self

    def sources(self) -> list["Entries"]:
        """The same entries before the last move, in runs of columns. Without a move, none."""
        node = self.value.producer
        if node is None or node.name not in operations.MOVES:
            return []
        x, params = node.inputs[0], node.params
        if operations.is_reshape(node):
            return [dataclasses.replace(self, value=x)]
        rows, columns = self.coordinates()
        if node.name in ("transpose", "broadcast_in_dim"):
            axes = list(
                params.get("broadcast_dimensions", np.argsort(params.get("permutation", ())))
            )
            rows, columns = rows[axes], columns[axes]
        elif node.name == "slice":
            steps = np.array(params["strides"] or [1] * len(rows))[:, None]
            rows, columns = rows * steps, columns * steps + np.c_[list(params["start_indices"])]
        elif node.name == "split":
            columns[params["axis"]] += sum(params["sizes"][: node.outputs.index(self.value)])
        elif node.name == "unstack":
            rows = np.insert(rows, params["axis"], 0, 0)
            columns = np.insert(columns, params["axis"], node.outputs.index(self.value), 0)
        elif node.name == "concatenate" and not rows[params["dimension"]].any():
            return _parts(node.inputs, params["dimension"], rows, columns)
        elif node.name != "tile" or any(
            1 < old < new for old, new in zip(x.shape, self.value.shape, strict=True)
        ):
            return []
        return [Entries.at(x, rows, columns)]

    def read(self, array: Array) -> Array:
        """Takes the matrix from the value's array at each step: `(T, *shape)` to `(T, B, H)`."""
        (rows, columns), shape = self.coordinates(), np.array(self.value.shape, int)
        down, across = np.flatnonzero(rows.any(1)), np.flatnonzero(~rows.any(1))
        # The axis that takes longest to change is the slowest of the rows'.
        down = down[np.argsort(-(rows[down] > 0).argmax(1))]
        array = array.transpose(0, *(down + 1).tolist(), *(across + 1).tolist())
        array = array.reshape(len(array), shape[down].prod(), shape[across].prod())
        for axis, group, places in ((1, down, rows + columns[:, :1]), (2, across, columns)):
            index = np.ravel_multi_index(tuple(places[group]), shape[group]) if len(group) else [0]
            array = _take(array, np.asarray(index), axis)
        return jnp.broadcast_to(array, (len(array), *self.shape))


def along(value: Value, axis: int) -> Coordinates:
    """The coordinates of each place along one axis."""
    return np.eye(len(value.shape), dtype=int)[:, [axis]] * np.arange(value.shape[axis])


def side_by_side(parts: Sequence[Entries]) -> Entries | None:
    """One matrix of all their columns, if they are the same rows of the same value."""
    if len({(part.value, part.rows) for part in parts}) > 1:
        return None
    try:
        columns = b"".join(part.columns for part in parts)
        return dataclasses.replace(parts[0], columns=columns).readable()
    except MismatchError:
        return None


def _parts(operands: Sequence[Value], axis: int, rows: Any, columns: Any) -> list[Entries]:
    starts = np.cumsum([0, *(operand.shape[axis] for operand in operands)])
    owners = np.searchsorted(starts, columns[axis], "right") - 1
    columns[axis] -= starts[owners]
    cuts = np.flatnonzero(np.diff(owners)) + 1
    runs = zip(owners[[0, *cuts]], np.split(columns, cuts, 1), strict=True)
    return [Entries.at(operands[owner], rows, run) for owner, run in runs]


def _take(array: Array, index: np.ndarray, axis: int) -> Array:
    """A few slices are faster than a gather, and far faster to differentiate."""
    runs = np.split(index, np.flatnonzero(np.diff(index) != 1) + 1)
    if not np.ptp(index):
        runs = runs[:1]
    elif len(runs) > 4:
        return jnp.take(array, index, axis)
    cut = functools.partial(jax.lax.slice_in_dim, array, axis=axis)
    return jnp.concatenate([cut(int(run[0]), int(run[-1]) + 1) for run in runs], axis)
