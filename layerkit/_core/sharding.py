"""What ops must do to run over a mesh of devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def partitioned(
    op: Callable[..., Any], spec: Any, *args: jax.Array | None, keeps_batch: bool = True
) -> Any:
    """Calls `op(spec, *args)`, and leaves explicit mesh axes to XLA's partitioner inside it.

    JAX cannot infer the sharding of a convolution's gradient, or of a gather. The results are
    split along axis 0 as the first argument is if `keeps_batch`, and are replicated otherwise.
    """
    shardings = [jax.typeof(arg).sharding for arg in args if arg is not None]
    mesh = next((each.mesh for each in shardings if each.mesh.explicit_axes), None)
    if mesh is None:
        return op(spec, *args)
    layout = PartitionSpec(shardings[0].spec[0]) if keeps_batch else PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            functools.partial(op, spec),
            axes=mesh.explicit_axes,
            out_sharding=NamedSharding(mesh, layout),
        )(*args)
