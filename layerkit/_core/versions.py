"""What JAX does not document, and so what differs between its versions 0.10, 0.11 and 0.12."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import core


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Returns a jaxpr's equations, and the values of its `constvars`.

    Older versions wrap a `Jaxpr` and its constants in a `ClosedJaxpr`; newer ones have one class.
    """
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr, getattr(jaxpr, "consts", ())
    return jaxpr.jaxpr, jaxpr.consts


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's inputs are constants, and how many are carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def jit_has_options(params: Mapping[str, Any]) -> bool:
    """Whether a `jit` equation asks for shardings, layouts or compiler options."""
    shardings = *params["in_shardings"], *params["out_shardings"]
    return (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or bool(params["compiler_options_kvs"])
    )


def shard_map_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `jax.shard_map` that give an equation's parameters."""
    options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": params["newly_manual_axes"]}


def is_differentiating() -> bool:
    """Whether the innermost transformation is `grad`, `vjp` or `jvp`."""
    with core.take_current_trace() as trace:
        return type(trace).__name__ in ("LinearizeTrace", "JVPTrace")
