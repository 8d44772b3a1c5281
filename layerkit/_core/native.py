"""Finds the C++ kernels, registers them with XLA and calls them."""

import ctypes
import dataclasses
import functools
import importlib.resources
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from layerkit._core import partitioning

_AVX2 = ("avx2", "fma", "f16c")
# The CPU features that CMakeLists.txt compiles each library for, the best library first.
_FEATURES = {
    "avx512": (*_AVX2, "avx512f", "avx512vl", "avx512dq", "avx512bw"),
    "avx2": _AVX2,
    "baseline": (),
}

# A kernel's settings, which it reads by name (`csrc/options.h`). A bool counts as an integer.
Options = Mapping[str, int | Sequence[int] | str]


def float_bits(*numbers: float) -> list[int]:
    """Floats as options. They travel as the bits of a float32."""
    return np.array(numbers, np.float32).view(np.uint32).tolist()


class UnavailableError(Exception):
    """The kernels cannot run in this process. The message says why."""


@dataclasses.dataclass(frozen=True)
class Library:
    """The kernels as compiled for one instruction set, registered with XLA."""

    instruction_set: str
    # Over how many devices XLA spreads the program that calls them.
    devices: int = 1
    # Whether what depends on the weights alone is computed once, so that packing them is free.
    is_frozen: bool = False

    def call(
        self,
        kernel: str,
        results: Sequence[jax.ShapeDtypeStruct],
        *inputs: jax.Array,
        options: Options | None = None,
        sample_inputs: int = 0,
        batch_axes: partitioning.BatchAxes | None = None,
    ) -> Sequence[jax.Array]:
        """Runs the kernel that C++ declares with `LAYERKIT_KERNEL(kernel)`.

        Under `vmap` the handler loops over the mapped axes. `sample_inputs` spares it that loop:
        it promises that axis 0 of so many leading inputs, and of every result, counts
        independent samples, so that mapping those inputs alone just makes a larger batch.

        `batch_axes` lets each device run on its own samples. `sample_inputs` implies them.
        """
        target = f"layerkit_{self.instruction_set}"
        settings: Options = {
            **(options or {}),
            "kernel": kernel,
            "first_result_rank": len(results[0].shape),
            "sample_inputs": sample_inputs,
        }
        attributes = {
            name: value if isinstance(value, str) else np.array(value, np.int64, ndmin=1)
            for name, value in settings.items()
        }
        if batch_axes is None and sample_inputs:
            shared = len(inputs) - sample_inputs
            batch_axes = [0] * sample_inputs + [None] * shared, [0] * len(results)
        if self.devices > 1 and batch_axes is not None:
            return partitioning.call_in_parts(
                target, results, inputs, attributes, batch_axes, self.devices
            )
        call = jax.ffi.ffi_call(target, list(results), vmap_method="expand_dims")
        return call(*inputs, **attributes)


@functools.cache
def _open(instruction_set: str) -> ctypes.CDLL:
    try:
        folder = importlib.resources.files("layerkit._kernels")
        return ctypes.CDLL(str(folder / f"kernels_{instruction_set}.so"))
    except (ModuleNotFoundError, OSError) as error:
        raise UnavailableError(
            f"the native kernels did not load ({error}). Install GCC or Clang, then reinstall "
            "layerkit with pip's --no-cache-dir"
        ) from error


def _cpu_has(feature: str) -> bool:
    return bool(_open("baseline").layerkit_cpu_supports(feature.encode()))


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, the best first."""
    return tuple(name for name, features in _FEATURES.items() if all(map(_cpu_has, features)))


@functools.cache
def load(instruction_set: str | None = None) -> Library:
    """Returns the kernels for an instruction set, by default the best."""
    available = instruction_sets()
    if instruction_set is None:
        return load(available[0])
    if instruction_set not in available:
        raise ValueError(
            f"LAYERKIT_INSTRUCTION_SET is {instruction_set!r}, which this CPU cannot run. "
            f"Unset it, or choose among {available}."
        )
    handler = jax.ffi.pycapsule(_open(instruction_set).layerkit_handler)
    try:
        # Before the backend is up, registration is deferred, and a refusal takes the backend down.
        jax.devices("cpu")
        jax.ffi.register_ffi_target(f"layerkit_{instruction_set}", handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(f"layerkit_{instruction_set}")
    except RuntimeError as error:
        raise UnavailableError(
            f"JAX {jax.__version__} refused the native kernels ({error}). Upgrade layerkit"
        ) from error
    return Library(instruction_set)
