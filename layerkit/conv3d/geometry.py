"""Where a window falls as it slides over a volume: sizes, strides and padding."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from layerkit._core.arguments import CHANNELS_LAST, Triple, as_array, integer, is_sequence

Padding = str | int | Sequence[int | Sequence[int]]
Pads = tuple[tuple[int, int], ...]


class Axis(NamedTuple):
    """One spatial axis. Tap `t` of output `o` reads input `o * stride + t * dilation - low`."""

    size: int
    output_size: int
    window: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def extent(self) -> int:
        """The length that a window spans."""
        return extent(self.window, self.dilation)

    @property
    def reach(self) -> int:
        """How far the last window ends past the input; negative if it stops short."""
        return (self.output_size - 1) * self.stride + self.extent - self.low - self.size


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The depth, height and width axes of a sliding window."""

    axes: tuple[Axis, ...]

    def __iter__(self) -> Iterator[Axis]:
        return iter(self.axes)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self)

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(axis.output_size for axis in self)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(axis.window for axis in self)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self)

    @property
    def dilation(self) -> tuple[int, ...]:
        return tuple(axis.dilation for axis in self)

    @property
    def options(self) -> dict[str, tuple[int, ...]]:
        """What `csrc/geometry.h` reads."""
        return {
            "window": self.window,
            "strides": self.strides,
            "dilation": self.dilation,
            "low_padding": tuple(axis.low for axis in self),
        }


def extent(window: int, dilation: int) -> int:
    return (window - 1) * dilation + 1


def as_volume(op: str, name: str, value: Any) -> jax.Array:
    """Returns `value` as an array of shape `(*batch, D, H, W, C)`."""
    array = as_array(op, name, value)
    if array.ndim < 4:
        raise ValueError(
            f"{op}: {name} must be (*batch, D, H, W, C), got shape {array.shape}. "
            f"For one channel, use {name}[..., None]."
        )
    return array


def merge_batch(volume: jax.Array) -> jax.Array:
    """Reshapes to exactly one batch axis."""
    return volume.reshape(math.prod(volume.shape[:-4]), *volume.shape[-4:])


def split_batch(volume: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `merge_batch(like)`."""
    return volume.reshape(*like.shape[:-4], *volume.shape[-4:])


def check_padding(op: str, padding: Any, *, extra_modes: tuple[str, ...] = ()) -> str | Pads:
    """Returns an upper-case mode, or three `(low, high)` pairs."""
    modes = ("SAME", "VALID", "FULL", *extra_modes)
    if isinstance(padding, str):
        if padding.upper() in modes:
            return padding.upper()
    else:
        entries = tuple(padding) if is_sequence(padding) else (padding,) * 3
        pairs = [tuple(entry) if is_sequence(entry) else (entry, entry) for entry in entries]
        if len(pairs) == 3 and all(len(pair) == 2 for pair in pairs):
            return tuple(
                (integer(op, "padding", low, minimum=0), integer(op, "padding", high, minimum=0))
                for low, high in pairs
            )
    raise ValueError(
        f"{op}: cannot use padding {padding!r}. Pass one of {modes}, an int, three ints, "
        "or three (low, high) pairs."
    )


def axis_pads(
    padding: str | Pads, index: int, size: int, span: int, stride: int
) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding[index]
    if padding == "SAME":
        total = max((-(-size // stride) - 1) * stride + span - size, 0)
        return total // 2, total - total // 2
    return (span - 1, span - 1) if padding == "FULL" else (0, 0)


def slide(
    op: str,
    size: Sequence[int],
    window: Sequence[int],
    strides: Triple,
    dilation: Triple,
    padding: str | Pads,
    *,
    ceil_mode: bool = False,
) -> Geometry:
    """Slides a window over a volume of spatial shape `size`."""
    if 0 in size:
        raise ValueError(
            f"{op}: the volume has size {tuple(size)}. Only batch axes may be empty: "
            "give D, H and W at least one voxel."
        )
    axes = []
    for index, (length, stride) in enumerate(zip(size, strides, strict=True)):
        taps, span = window[index], extent(window[index], dilation[index])
        low, high = axis_pads(padding, index, length, span, stride)
        room = low + length + high - span
        if ceil_mode:
            count = max(-(-room // stride), 0) + 1
            if count > 1 and (count - 1) * stride >= low + length:
                count -= 1
            # Taps far past the end read nothing, but would cost time and memory.
            taps -= max(-room, 0) // dilation[index]
        elif room >= 0:
            count = room // stride + 1
        else:
            raise ValueError(
                f"{op}: the window {window} leaves no output for a volume of size {tuple(size)}: "
                f"along {'DHW'[index]} it spans {span}, but the padded input only "
                f"{low + length + high}. Use a smaller window or more padding. {CHANNELS_LAST}"
            )
        axes.append(Axis(length, count, taps, stride, dilation[index], low, high))
    return Geometry(tuple(axes))


def sizes_that_map_to(
    output_size: Sequence[int],
    window: Sequence[int],
    strides: Triple,
    dilation: Triple,
    padding: str | Pads,
) -> tuple[range, ...]:
    """For each axis, the input sizes from which `slide` gives `output_size`."""
    sizes = []
    for index, (count, stride) in enumerate(zip(output_size, strides, strict=True)):
        span = extent(window[index], dilation[index])
        smallest = (count - 1) * stride + 1
        if padding != "SAME":
            smallest += span - 1 - sum(axis_pads(padding, index, smallest, span, stride))
        sizes.append(range(max(smallest, 1), smallest + stride))
    return tuple(sizes)
