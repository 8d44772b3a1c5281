"""Reads the arrays of one sample, and finds their channels."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerkit._core import arguments

# Grey, RGB and RGBA. An axis this short is taken for channels, and hardly for a side of a picture.
_FEW_CHANNELS = 4
_ASK = "Pass channel_axis=0 if the channels come first, or channel_axis=-1 if they come last."


def as_numbers(op: str, name: str, value: Any) -> np.ndarray:
    array = np.asarray(arguments.as_array(op, name, value), np.float64)
    if name == "relevance" and not np.isfinite(array).all():
        raise ValueError(
            f"{op}: relevance has {np.sum(~np.isfinite(array))} entries that are not finite. "
            "Check the model's input and output for NaN."
        )
    return array


def shape_error(op: str, name: str, array: np.ndarray, wanted: str) -> ValueError:
    return ValueError(
        f"{op}: {name} has shape {array.shape}, but must have {wanted}. "
        f"A plot shows one sample: of a batch, pass {name}[0]. If the channels come first, "
        "pass channel_axis=0."
    )


def with_axes(op: str, name: str, value: Any, layout: str) -> np.ndarray:
    """An array with the axes in `layout`, and perhaps channels."""
    array = as_numbers(op, name, value)
    if array.ndim not in (len(layout), len(layout) + 1) or not array.size:
        axes = ", ".join(layout)
        raise shape_error(op, name, array, f"({axes}) or ({axes}, C)")
    return array


def checked_axis(op: str, channel_axis: Any, rank: int) -> int | None:
    """0, -1 or None, for a sample with `rank` axes beside its channels."""
    if channel_axis is None:
        return None
    axis = arguments.integer(op, "channel_axis", channel_axis, minimum=None)
    if axis not in (0, -rank - 1, -1, rank):
        raise ValueError(f"{op}: channel_axis is {axis}, but a plot has no batch axis. {_ASK}")
    return 0 if axis in (0, -rank - 1) else -1


def over_picture(
    op: str, layout: str, relevance: Any, name: str, picture: Any, channel_axis: Any
) -> tuple[np.ndarray, np.ndarray | None]:
    """The relevance summed over its channels, and the picture in grey, of the same size."""
    rank = len(layout)
    axis = checked_axis(op, channel_axis, rank)
    array = with_axes(op, "relevance", relevance, layout)
    behind = None if picture is None else with_axes(op, name, picture, layout)

    def sums(each: np.ndarray, axes: Sequence[int]) -> list[np.ndarray]:
        return [each] if each.ndim == rank else [each.sum(axis) for axis in axes]

    readings = sums(array, [-1, 0] if axis is None else [axis])
    greys = [] if behind is None else sums(behind, [0, -1] if axis == 0 else [-1, 0])
    fitting = [each for each in readings if any(each.shape == grey.shape for grey in greys)]
    if behind is not None and not fitting:
        raise shape_error(op, name, behind, f"the relevance's size {readings[0].shape}")
    scores, *others = fitting or readings
    if others:
        _check_channels_last(op, array, layout)
    grey = next((grey for grey in greys if grey.shape == scores.shape), None)
    return scores, None if grey is None else np.nan_to_num(to_unit_range(grey, 0.5))


def _check_channels_last(op: str, relevance: np.ndarray, layout: str) -> None:
    """Raises if the first axis is surely the channels, and warns if it is the likelier one."""
    first, *middle, last = shape = relevance.shape
    if first == 1 < last or first <= _FEW_CHANNELS < min(*middle, last):
        raise ValueError(
            f"{op}: relevance has shape {shape}, which looks like a batch or like "
            f"(C, {', '.join(layout)}). Of a batch, pass relevance[0]. {_ASK}"
        )
    as_last, as_first = (max(size) / min(size) for size in (shape[:-1], shape[1:]))
    if last > _FEW_CHANNELS and as_first < as_last:
        _warn_of_guess(op, shape, stacklevel=5)


def feature_axis(op: str, shape: tuple[int, ...], names: Sequence[str] | None) -> int:
    first, last = shape
    if names is not None:
        return 0 if len(names) == first != last else -1
    if last > 4 * first:
        _warn_of_guess(op, shape, stacklevel=4)
    return -1


def _warn_of_guess(op: str, shape: tuple[int, ...], stacklevel: int) -> None:
    message = f"{op}: relevance has shape {shape}, and is read as {shape[-1]} channels. {_ASK}"
    warnings.warn(message, stacklevel=stacklevel)


def to_unit_range(values: np.ndarray, clipped_percent: float) -> np.ndarray:
    finite = values[np.isfinite(values)]
    for percent in (clipped_percent, 0) if finite.size else ():
        low, high = np.percentile(finite, [percent, 100 - percent])
        if high > low:
            return np.clip((values - low) / (high - low), 0, 1)
    return np.full_like(values, 0.5)
