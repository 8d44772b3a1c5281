"""`python -m layerkit` prints the versions, the devices and the kernels in use."""

import importlib.metadata
import platform

import jax
import jax.numpy as jnp

import layerkit
from layerkit._core import dispatch, native


def _kernels() -> str:
    backend = dispatch.choose_backend("layerkit", None, jnp.float32)
    if backend.implementation == "xla":
        return "xla, as LAYERKIT_IMPLEMENTATION asks"
    try:
        return f"native, {native.load(backend.instruction_set).instruction_set}"
    except native.UnavailableError as error:
        return f"xla, because {error}"


if __name__ == "__main__":
    print(f"layerkit {layerkit.__version__} on Python {platform.python_version()}")
    print(", ".join(f"{p} {importlib.metadata.version(p)}" for p in ("jax", "jaxlib", "flax")))
    print(f"Devices: {', '.join(map(str, jax.devices()))}")
    print(f"CPU kernels: {_kernels()}")
