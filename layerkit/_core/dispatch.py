"""Chooses between an op's plain-JAX definition and its native kernel.

The choice is a primitive that carries both. JAX's transformations and `explain` read the
definition. Only lowering, which knows the platform and the devices, swaps the kernel in.
"""

import dataclasses
import functools
import math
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

from layerkit._core import autodiff, identity, native, sharding
from layerkit._core.arguments import accumulator_type

Implementation = Literal["xla", "native"] | None
# What a call is lowered to: the kernels, or plain JAX for a CPU or for any other platform.
_Target = native.Library | Literal["cpu", "gpu"]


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
    kernel: Callable[..., Any] | None,
    spec: Any,
    *args: Any,
    on_cpu: Callable[..., Any] | None = None,
    on_gpu: Callable[..., Any] | None = None,
    samples: int | None = None,
    takes_half_types: bool = False,
) -> Any:
    """Computes `definition(spec, *args)`, as `kernel(library, spec, *args)` where that serves.

    `args` and the results are pytrees of arrays. The call is differentiable, through the
    definition. The forms for a CPU see half types as float32, and every form's results are cast
    to the definition's types.

    Args:
      on_cpu: a form of the definition for a CPU on which the kernel does not serve.
      on_gpu: a form of the definition for every other platform.
      samples: the size of the batch, if the kernel tells `Library.call` how to split it. Without
        it, a program for several devices does without the kernel.
      takes_half_types: the kernel gets bfloat16 and float16 as they are.
    """
    if backend.implementation == "xla" and on_cpu is None and on_gpu is None:
        return definition(spec, *args)
    leaves, tree = jax.tree.flatten(autodiff.vary_together(args))

    def flat_definition(*leaves: jax.Array) -> Any:
        return definition(spec, *jax.tree.unflatten(tree, leaves))

    jaxpr, results = jax.make_jaxpr(flat_definition, return_shape=True)(*leaves)

    def faster_form(target: _Target, *leaves: jax.Array) -> list[jax.Array]:
        form = on_gpu if target == "gpu" else on_cpu
        widens = target != "gpu"
        if isinstance(target, native.Library) and kernel is not None:
            form, widens = functools.partial(kernel, target), not takes_half_types
        if form is None:
            return core.jaxpr_as_fun(jaxpr)(*leaves)
        inputs = [
            _widen(a) if widens or (target != "gpu" and a.itemsize == 1) else a for a in leaves
        ]
        return _call_form(functools.partial(form, spec), tree, inputs, jaxpr.out_avals)

    outputs = kernel_p.bind(
        *leaves, definition=jaxpr, faster_form=faster_form, backend=backend, samples=samples
    )
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _call_form(
    form: Callable[..., Any], tree: Any, leaves: Sequence[jax.Array], types: Sequence[Any]
) -> list[jax.Array]:
    """Gives a faster form's results the definition's `types`, with their explicit mesh axes."""

    def flat_form(*leaves: jax.Array) -> list[jax.Array]:
        outputs = jax.tree.leaves(form(*jax.tree.unflatten(tree, leaves)))
        return [output.astype(each.dtype) for output, each in zip(outputs, types, strict=True)]

    mesh = sharding.explicit_mesh(map(jax.typeof, leaves))
    if mesh is None:
        return flat_form(*leaves)
    layouts = [jax.NamedSharding(mesh, each.sharding.spec) for each in types]
    return sharding.automatically(flat_form, mesh, layouts)(*leaves)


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


def _batch(
    args: Any, axes: Any, *, definition: Any, faster_form: Any, backend: Backend, samples: Any
) -> Any:
    def mapped_form(target: _Target, *args: jax.Array) -> list[jax.Array]:
        return jax.vmap(functools.partial(faster_form, target), tuple(axes))(*args)

    mapped = jax.make_jaxpr(jax.vmap(core.jaxpr_as_fun(definition), tuple(axes)))(*args)
    if samples is not None:
        samples *= mapped.out_avals[0].shape[0]
    outputs = kernel_p.bind(
        *args, definition=mapped, faster_form=mapped_form, backend=backend, samples=samples
    )
    return outputs, [0] * len(outputs)


def _lower_for_gpu(ctx: Any, *args: Any, faster_form: Any, backend: Backend, **_: Any) -> Any:
    if backend.implementation == "native":
        raise _refusal(backend.op, "the kernels run on a CPU only")
    return mlir.lower_fun(functools.partial(faster_form, "gpu"))(ctx, *args)


def frozen_form(*, faster_form: Any, backend: Backend, **_: Any) -> Callable[..., Any]:
    """What a call with these parameters runs on one CPU, in a model whose weights never change."""
    return functools.partial(faster_form, _cpu_target(backend, suits=True, is_frozen=True))


def _cpu_target(backend: Backend, *, suits: bool, **settings: Any) -> _Target:
    if backend.implementation == "native" or (backend.implementation is None and suits):
        try:
            return dataclasses.replace(native.load(backend.instruction_set), **settings)
        except native.UnavailableError as error:
            _warn_once(str(error))
    return "cpu"


def _lower_for_cpu(
    ctx: Any, *args: Any, faster_form: Any, backend: Backend, samples: Any, **_: Any
) -> Any:
    devices = partitioned_devices(ctx.module_context.axis_context)
    # An exported program must run without layerkit.
    is_exported = ctx.module_context.lowering_parameters.for_export
    suits = not is_exported and (devices == 1 or math.gcd(samples or 1, devices) > 1)
    target = _cpu_target(backend, suits=suits, devices=devices if suits else 1)
    return mlir.lower_fun(functools.partial(faster_form, target))(ctx, *args)


def partitioned_devices(axis_context: Any) -> int:
    """Over how many devices XLA spreads a call. `shard_map` has dealt with its own axes."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes, manual = axis_context.mesh.shape, axis_context.manual_axes
        return math.prod(size for name, size in sizes.items() if name not in manual)
    return getattr(axis_context, "num_devices", 1)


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
mlir.register_lowering(kernel_p, _lower_for_gpu)
mlir.register_lowering(kernel_p, _lower_for_cpu, platform="cpu")
