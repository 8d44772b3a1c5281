"""Chooses between an op's plain-JAX definition and its native kernel.

The choice is a primitive that carries both. JAX's transformations and `explain` read the
definition. Only lowering, which knows the platform and the devices, swaps the kernel in.
"""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from layerkit._core import autodiff, identity, native
from layerkit._core.arguments import accumulator_type

Implementation = Literal["xla", "native"] | None


@dataclasses.dataclass(frozen=True)
class Backend:
    """A checked `implementation`, with what the environment adds to it."""

    op: str
    implementation: Implementation
    instruction_set: str | None = None


def check_implementation(op: str, implementation: Any) -> None:
    if implementation not in (None, "xla", "native"):
        raise ValueError(
            f"{op}: unknown implementation {implementation!r}. Pass None, 'xla' or 'native'."
        )


def choose_backend(
    op: str, implementation: Implementation, dtype: DTypeLike, *, obstacle: str | None = None
) -> Backend:
    """Checks `implementation` for data of `dtype`.

    `obstacle` is the op's own reason, if it has one, why its kernel cannot serve this call.
    """
    check_implementation(op, implementation)
    if implementation is None:
        implementation = _default_implementation()
    if not np.can_cast(dtype, np.float32):
        obstacle = f"the kernels compute in float32, which cannot hold {np.dtype(dtype)}"
    instruction_set = os.environ.get("LAYERKIT_INSTRUCTION_SET") or None
    if implementation == "native" and obstacle is None:
        try:
            native.load(instruction_set)
        except native.UnavailableError as error:
            obstacle = str(error)
    if implementation == "native" and obstacle is not None:
        raise _refusal(op, obstacle)
    if implementation == "xla" or obstacle is not None:
        return Backend(op, "xla")
    return Backend(op, implementation, instruction_set)


def _default_implementation() -> Implementation:
    value = os.environ.get("LAYERKIT_IMPLEMENTATION")
    if not value:
        return None
    if value != "xla":
        raise ValueError(f"LAYERKIT_IMPLEMENTATION is {value!r}. Set it to 'xla', or unset it.")
    return "xla"


def _refusal(op: str, obstacle: str) -> ValueError:
    return ValueError(
        f"{op}: implementation='native' cannot serve: {obstacle}. "
        "Pass implementation=None or 'xla' to run on plain JAX."
    )


def run(
    backend: Backend,
    definition: Callable[..., Any],
    kernel: Callable[..., Any],
    spec: Any,
    *args: Any,
    on_cpu: Callable[..., Any] | None = None,
) -> Any:
    """Computes `definition(spec, *args)`, as `kernel(library, spec, *args)` where that serves.

    `on_cpu` is a form of the definition for a CPU on which the kernel does not serve. `args` and
    the results are pytrees of arrays. Both faster forms see half types as float32, and their
    results are cast to the definition's types. The call is differentiable, through the definition.
    """
    if backend.implementation == "xla" and on_cpu is None:
        return definition(spec, *args)
    leaves, tree = jax.tree.flatten(autodiff.vary_together(args))

    def flat_definition(*leaves: jax.Array) -> Any:
        return definition(spec, *jax.tree.unflatten(tree, leaves))

    jaxpr, results = jax.make_jaxpr(flat_definition, return_shape=True)(*leaves)

    def cpu_form(library: native.Library | None, *leaves: jax.Array) -> list[jax.Array]:
        form = on_cpu if library is None else functools.partial(kernel, library)
        if form is None:
            return core.jaxpr_as_fun(jaxpr)(*leaves)
        outputs = jax.tree.leaves(form(spec, *jax.tree.unflatten(tree, map(_widen, leaves))))
        return [
            output.astype(aval.dtype) for output, aval in zip(outputs, jaxpr.out_avals, strict=True)
        ]

    outputs = kernel_p.bind(*leaves, definition=jaxpr, cpu_form=cpu_form, backend=backend)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _widen(array: jax.Array) -> jax.Array:
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(accumulator_type(array.dtype)) if is_float else array


kernel_p = core.Primitive("layerkit_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *_, definition, **__: definition.out_avals)
kernel_p.def_impl(lambda *args, **params: _bind_compiled(*args, **params))


def _bind_compiled(*args: jax.Array, **params: Any) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(kernel_p.bind, **params))(*args)


def _jvp(primals: Any, tangents: Any, *, definition: Any, **_: Any) -> Any:
    return identity.jvp_skipping_zeros(core.jaxpr_as_fun(definition), primals, tangents)


def _batch(args: Any, axes: Any, *, definition: Any, cpu_form: Any, backend: Backend) -> Any:
    def mapped_form(library: native.Library | None, *args: jax.Array) -> list[jax.Array]:
        return jax.vmap(functools.partial(cpu_form, library), tuple(axes))(*args)

    mapped = jax.make_jaxpr(jax.vmap(core.jaxpr_as_fun(definition), tuple(axes)))(*args)
    outputs = kernel_p.bind(*args, definition=mapped, cpu_form=mapped_form, backend=backend)
    return outputs, [0] * len(outputs)


def _lower_definition(ctx: Any, *args: Any, definition: Any, backend: Backend, **_: Any) -> Any:
    if backend.implementation == "native":
        raise _refusal(backend.op, "the kernels run on a CPU only")
    return mlir.lower_fun(core.jaxpr_as_fun(definition))(ctx, *args)


def _lower_for_cpu(ctx: Any, *args: Any, cpu_form: Any, backend: Backend, **_: Any) -> Any:
    library = None
    by_default = backend.implementation is None and _suits_kernels(ctx.module_context)
    if by_default or backend.implementation == "native":
        try:
            library = native.load(backend.instruction_set)
        except native.UnavailableError as error:
            _warn_once(str(error))
    return mlir.lower_fun(functools.partial(cpu_form, library))(ctx, *args)


def _suits_kernels(module: Any) -> bool:
    """XLA cannot partition a native call, and an exported program must run without layerkit."""
    if module.lowering_parameters.for_export:
        return False
    devices = module.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        sizes = devices.mesh.shape
        return all(size == 1 or name in devices.manual_axes for name, size in sizes.items())
    return getattr(devices, "num_devices", 1) == 1


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"layerkit is running on plain JAX, which is much slower on a CPU: {reason}. "
        "Set LAYERKIT_IMPLEMENTATION=xla to accept that without this warning.",
        RuntimeWarning,
        stacklevel=1,
    )


ad.primitive_jvps[kernel_p] = _jvp
batching.primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, _lower_definition)
mlir.register_lowering(kernel_p, _lower_for_cpu, platform="cpu")
