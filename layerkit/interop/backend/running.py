"""Runs a traced graph on PyTorch's tensors, as one node of its autograd."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from layerkit.acceleration import execution
from layerkit.interop.backend.crossing import adopt, as_meant, as_stored, lend
from layerkit.interop.backend.tracing import Result, Traced
from layerkit.interop.exporting.tensors import jax_type


class NeedsPyTorchError(Exception):
    """This call cannot run in JAX. Nothing has been changed, so PyTorch can make it."""


class Runner:
    """Arrays cross with their axes in the order of memory, so that neither side copies them."""

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._moving = sorted(frozenset().union(*(y.sources for y in traced.outputs)))
        self._differentiable = [i for i, y in enumerate(traced.outputs) if y.sources]
        # For each residual, the input that it is, or None if the forward pass stores it.
        self._origins: list[int | None] = []
        self._inputs = inputs = [
            jax.ShapeDtypeStruct(as_stored(x, order).shape, jax_type(x.dtype))
            for x, order in zip(traced.blanks, traced.orders, strict=True)
        ]
        seed = jax.ShapeDtypeStruct((2,), np.uint32) if traced.program.is_random else None
        # Both passes are traced now, while an error can still leave the graph to PyTorch.
        self._forward = jax.jit(self._forward_pass)
        self._backward = jax.jit(self._backward_pass, static_argnums=0)
        self._types, residuals = self._forward.eval_shape(inputs, seed)
        if self._moving:
            kept = [inputs[i] for i in self._origins if i is not None]
            cotangents = [self._types[i] for i in self._differentiable]
            self._backward.eval_shape(tuple(self._differentiable), residuals, kept, cotangents)

    def _compute(self, arrays: Sequence[jax.Array], seed: jax.Array | None) -> list[jax.Array]:
        key = None if seed is None else jax.random.wrap_key_data(seed, impl="threefry2x32")
        outputs, _ = self._traced.program(list(map(as_meant, arrays, self._traced.orders)), key)
        return [
            as_stored(y, each.order) for y, each in zip(outputs, self._traced.outputs, strict=True)
        ]

    def _forward_pass(self, arrays: list[jax.Array], seed: jax.Array | None) -> Any:
        compute = execution.on_cpu(self._compute)
        if not self._moving:
            return compute(arrays, seed), []

        def of_moving(*moving: jax.Array) -> Any:
            given = dict(zip(self._moving, moving, strict=True))
            outputs = compute([given.get(i, x) for i, x in enumerate(arrays)], seed)
            return [outputs[i] for i in self._differentiable], outputs

        _, linear, outputs = jax.linearize(
            of_moving, *(arrays[i] for i in self._moving), has_aux=True
        )
        leaves, self._linear = jax.tree.flatten(linear)
        places = {id(x): i for i, x in enumerate(arrays) if i not in self._traced.written}
        stored = {id(x): x for x in leaves if id(x) not in places}
        self._origins = [places.get(id(x)) for x in leaves]
        self._stored_at = [list(stored).index(id(x)) for x in leaves if id(x) in stored]
        return outputs, list(stored.values())

    def _backward_pass(
        self, used: Sequence[int], residuals: Any, kept: Any, cotangents: Any
    ) -> Any:
        """Zeros for the outputs that are not `used` would turn an infinite slope into NaN."""
        stored, inputs = (residuals[i] for i in self._stored_at), iter(kept)
        leaves = [next(stored if origin is None else inputs) for origin in self._origins]

        def of_used(*tangents: jax.Array) -> list[jax.Array]:
            results = jax.tree.unflatten(self._linear, leaves)(*tangents)
            return [results[self._differentiable.index(i)] for i in used]

        return jax.linear_transpose(of_used, *(self._inputs[i] for i in self._moving))(cotangents)

    def __call__(self, *inputs: Any) -> list[Any]:
        traced, tensors = self._traced, [x for x in inputs if isinstance(x, torch.Tensor)]
        with torch._C.DisableTorchFunctionSubclass():
            _check_apart(tensors, traced.written)
            stored = _Node.apply(self, *tensors) if self._moving else self.forward(tensors)[0]
            outputs = [
                as_meant(y, each.order) for y, each in zip(stored, traced.outputs, strict=True)
            ]
            for index, value in zip(reversed(traced.written), reversed(outputs), strict=False):
                (tensors[index] if value.requires_grad else tensors[index].detach()).copy_(value)
            bases = [*tensors, *outputs]
            return [_result(bases, x) if isinstance(x, Result) else x for x in traced.results]

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs, and the residuals."""
        traced, seed = self._traced, None
        if traced.program.is_random:
            seed = torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)
        try:
            arrays = list(map(lend, tensors, traced.orders))
            for index in traced.written:
                arrays[index] = arrays[index].copy()
            outputs, residuals = self._forward(arrays, seed)
            # PyTorch may write to the inputs as soon as this returns.
            jax.block_until_ready((outputs, residuals))
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            # An index is out of range, or an integer needs 64 bits.
            raise NeedsPyTorchError(str(error).splitlines()[0]) from error
        pairs = zip(adopt(outputs, [*arrays, *residuals]), traced.outputs, strict=True)
        return [y.to(each.dtype) for y, each in pairs], residuals

    def prepare_backward(self, context: Any, tensors: Any, outputs: Any, residuals: Any) -> None:
        # Autograd then raises if one of these is written to, or if a second backward pass follows.
        context.save_for_backward(*(tensors[i] for i in self._origins if i is not None), None)
        context.runner, context.residuals = self, residuals
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(y for i, y in enumerate(outputs) if i not in self._differentiable)
        )

    def backward(self, context: Any, gradients: Sequence[Any]) -> list[torch.Tensor | None]:
        traced, origins = self._traced, [i for i in self._origins if i is not None]
        kept = [
            lend(x, traced.orders[i]) for i, x in zip(origins, context.saved_tensors, strict=False)
        ]
        used = tuple(i for i in self._differentiable if gradients[i] is not None)
        cotangents = [lend(gradients[i].to_dense(), None) for i in used]
        arrays = jax.block_until_ready(self._backward(used, context.residuals, kept, cotangents))
        found = adopt(arrays, [*context.residuals, *kept, *cotangents])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            context.residuals = None
        reached = frozenset().union(*(traced.outputs[i].sources for i in used))
        by_input = {i: x for i, x in zip(self._moving, found, strict=True) if i in reached}
        return [
            as_meant(by_input[i], order) if i in by_input else None
            for i, order in enumerate(traced.orders)
        ]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, runner: Runner, *tensors: torch.Tensor) -> Any:
        outputs, residuals = runner.forward(tensors)
        runner.prepare_backward(context, tensors, outputs, residuals)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "torch.compile: the backend 'layerkit' has no second derivatives, so it refuses "
                "create_graph=True. Call the uncompiled model for that loss, or use from_torch."
            )
        if context.residuals is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return None, *context.runner.backward(context, gradients)


def _check_apart(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> None:
    """The program takes each input for a tensor of its own."""
    if not written:
        return
    storages = [x.untyped_storage() for x in tensors]
    starts = np.array([each.data_ptr() for each in storages], np.uint64)
    ends = starts + np.array([each.nbytes() for each in storages], np.uint64)
    overlaps = (starts[list(written), None] < ends) & (starts < ends[list(written), None])
    if (overlaps.sum(1) > 1).any():
        raise NeedsPyTorchError("it writes to an input that shares its memory with another")


def _result(bases: Sequence[torch.Tensor], result: Result) -> torch.Tensor:
    base = bases[result.base]
    if result.view is None:
        return base
    shape, strides, offset = result.view
    base = base if result.requires_grad else base.detach()
    return base.as_strided(shape, strides, base.storage_offset() + offset)
