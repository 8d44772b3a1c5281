"""Resampling as a call of the C++ kernel in `csrc/pool/resample.cc`."""

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.native import Library
from layerkit.conv3d.resizing.definition import ResampleSpec


def resample(library: Library, spec: ResampleSpec, x: jax.Array) -> jax.Array:
    taps = [spec.along(axis) for axis in range(3)]
    tables = [
        jnp.asarray(table, dtype)
        for each in taps
        for table, dtype in ((each.indices, np.int32), (each.weights, np.float32))
    ]
    shape = (x.shape[0], *(len(each.indices) for each in taps), x.shape[-1])
    result = jax.ShapeDtypeStruct(shape, x.dtype)
    return library.call("resample", [result], x, *tables, sample_inputs=1)[0]
