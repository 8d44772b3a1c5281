"""Finds the C++ kernels, registers them with XLA and calls them."""

import ctypes
import dataclasses
import functools
import importlib.resources
from collections.abc import Sequence

import jax
import numpy as np

_BEST_FIRST = ("avx512", "avx2", "baseline")


class UnavailableError(Exception):
    """The kernels cannot run in this process. The message says why."""


@dataclasses.dataclass(frozen=True)
class Library:
    """The kernels as compiled for one instruction set, registered with XLA."""

    instruction_set: str

    def call(
        self,
        kernel: str,
        results: Sequence[jax.ShapeDtypeStruct],
        *inputs: jax.Array,
        options: Sequence[int] = (),
        sample_inputs: int = 0,
    ) -> Sequence[jax.Array]:
        """Runs the kernel that C++ declares with `LAYERKIT_KERNEL(kernel)`.

        Under `vmap` the handler loops over the mapped axes. `sample_inputs` spares it that loop:
        it promises that axis 0 of so many leading inputs, and of every result, counts
        independent samples, so that mapping those inputs alone just makes a larger batch.
        """
        return jax.ffi.ffi_call(
            f"layerkit_{self.instruction_set}", list(results), vmap_method="expand_dims"
        )(
            *inputs,
            kernel=kernel,
            options=np.asarray(options, np.int64),
            first_result_rank=np.int64(len(results[0].shape)),
            sample_inputs=np.int64(sample_inputs),
        )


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


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, the best first."""
    supports = _open("baseline").layerkit_cpu_supports
    return tuple(name for name in _BEST_FIRST if supports(name.encode()))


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
    except RuntimeError as error:
        raise UnavailableError(
            f"JAX {jax.__version__} refused the native kernels ({error}). Upgrade layerkit"
        ) from error
    return Library(instruction_set)
