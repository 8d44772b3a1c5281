"""What ops must do to run over a mesh of devices."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def explicit_mesh(types: Iterable[Any]) -> AbstractMesh | None:
    """The mesh of the first of these array types that has explicit axes."""
    meshes = (each.sharding.mesh for each in types if hasattr(each, "sharding"))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def automatically(
    function: Callable[..., Any], mesh: AbstractMesh, results: Any
) -> Callable[..., Any]:
    """Leaves the explicit axes to XLA's partitioner inside `function`, and reshards its results."""

    def call(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=results)(*args)

    return call


def partitioned(
    op: Callable[..., Any], spec: Any, *args: jax.Array | None, keeps_batch: bool = True
) -> Any:
    """Calls `op(spec, *args)`, and leaves explicit mesh axes to XLA's partitioner inside it.

    JAX cannot infer the sharding of a convolution's gradient, or of a gather. The results are
    split along axis 0 as the first argument is if `keeps_batch`, and are replicated otherwise.
    """
    types = [jax.typeof(arg) for arg in args if arg is not None]
    mesh = explicit_mesh(types)
    if mesh is None:
        return op(spec, *args)
    layout = PartitionSpec(types[0].sharding.spec[0]) if keeps_batch else PartitionSpec()
    return automatically(functools.partial(op, spec), mesh, NamedSharding(mesh, layout))(*args)
