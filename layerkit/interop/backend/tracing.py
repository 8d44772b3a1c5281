"""From a graph that `torch.compile` has captured to a program, and to what autograd makes of it."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from layerkit.interop import steps
from layerkit.interop.backend.crossing import Order, is_dense, memory_order
from layerkit.interop.exporting import repairs
from layerkit.interop.exporting.gradients import CustomGradients
from layerkit.interop.exporting.operators import memory_of
from layerkit.interop.exporting.recorder import Recorder
from layerkit.interop.exporting.translation import translate_graph
from layerkit.interop.program import Program, Step, Write
from layerkit.interop.sizes import Sizes

# A graph with none of these, such as a loss, gains less than its compilation costs.
_LAYERS = re.compile(r"conv|linear|matmul|mm$|einsum|attention|norm|pool|lstm|gru|rnn|transformer")
# The position of the argument `sparse`.
_SPARSE_FLAGS = {"embedding": 4, "embedding_bag": 5, "_embedding_bag": 5}


def has_layers(graph: fx.GraphModule) -> bool:
    graphs = (each.graph for each in graph.modules() if isinstance(each, fx.GraphModule))
    calls = (node.target for each in graphs for node in each.nodes if node.op.startswith("call"))
    return any(_LAYERS.search(getattr(call, "__name__", str(call))) for call in calls)


class Number(NamedTuple):
    """A Python float that has changed before. PyTorch passes it in a tensor, for `item` to read."""

    value: float

    def item(self) -> float:
        return self.value


def places_of_numbers(graph: fx.GraphModule) -> list[int]:
    def is_number(node: fx.Node) -> bool:
        is_read = all(user.op == "call_method" and user.target == "item" for user in node.users)
        return is_read and getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)

    return [i for i, node in enumerate(graph.graph.find_nodes(op="placeholder")) if is_number(node)]


def describe(x: Any) -> Any:
    """All that a trace depends on."""
    if not isinstance(x, torch.Tensor):
        return type(x), x
    if x.layout != torch.strided or x.is_nested:
        return x.layout
    return x.shape, x.stride(), x.dtype, x.is_cpu, x.requires_grad, x.is_leaf, type(x)


class Computed(NamedTuple):
    """An output of the program. `sources` are the inputs that its gradient reaches."""

    dtype: torch.dtype
    order: Order
    sources: frozenset[int]


class Result(NamedTuple):
    """One of the graph's results: an input or a computed output, or a view of that.

    Attributes:
      base: counts through the tensor inputs, and then through the computed outputs.
      view: the shape, the strides and the offset, if it is not that very tensor.
    """

    base: int
    view: tuple[Any, ...] | None = None
    requires_grad: bool = True


@dataclasses.dataclass
class Traced:
    """A program, and how its arrays stand to PyTorch's tensors. Inputs count only if tensors.

    Attributes:
      orders: how the axes of each input lie in memory.
      written: the inputs that the graph writes to. The last outputs are their new values.
      results: a `Result`, or else a plain value.
    """

    program: Program = dataclasses.field(init=False)
    blanks: Sequence[torch.Tensor]
    orders: Sequence[Order]
    outputs: list[Computed] = dataclasses.field(default_factory=list)
    written: list[int] = dataclasses.field(default_factory=list)
    results: list[Any] = dataclasses.field(default_factory=list)


def trace(graph: fx.GraphModule, inputs: Sequence[Any]) -> Traced:
    """Raises where the program would not mean what the graph does."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    _check(graph, tensors)
    has_gradient = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradient):
        traced = Traced(list(map(_blank, tensors)), list(map(memory_order, tensors)))

        def run(*leaves: torch.Tensor) -> list[torch.Tensor]:
            own = [
                x if real.is_leaf else _with_history(x)
                for x, real in zip(leaves, tensors, strict=True)
            ]
            histories, each = [x.grad_fn for x in own], iter(own)
            with Recorder([]) as recorder, repairs.TensorAttributes(recorder):
                gradients = CustomGradients(recorder, {}, inputs_require_grad=True)
                with gradients.watching(graph):
                    results = _Inliner(graph).run(
                        *(next(each) if torch.is_tensor(x) else x for x in inputs)
                    )
            if complaint := gradients.unseen():
                raise NotImplementedError(complaint)
            if torch.is_grad_enabled() != has_gradient:
                raise NotImplementedError("it turns gradients on or off for the code after it")
            if any(map(_is_altered, own, traced.blanks)):
                raise NotImplementedError("it changes a tensor's shape or flags in place")
            traced.written = [i for i, x in enumerate(own) if memory_of(x) in recorder.written]
            outputs = _place_results(traced, own, results)
            # A write that autograd does not see leaves the tensor's history as it was.
            outputs += [
                own[i].detach() if own[i].grad_fn is histories[i] else own[i]
                for i in traced.written
            ]
            traced.outputs = _with_sources(outputs, leaves)
            return outputs

        module = make_fx(run, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(
            *traced.blanks
        )
    traced.program = translate_graph(module).at(Sizes())
    _check_steps(traced.program)
    if not any(y.sources for y in traced.outputs):
        traced.program = _unstopped(traced.program)
    traced.blanks = [x.to("meta") for x in traced.blanks]
    return traced


def _with_history(leaf: torch.Tensor) -> torch.Tensor:
    """Autograd lets a graph write to a copy, but not to a leaf. A copy would close any gaps in
    memory, and so change which results are views."""
    return leaf.clone() if is_dense(leaf) else leaf.view_as(leaf)


class _Inliner(fx.Interpreter):
    """Replaces what only Inductor knows how to run: a checkpointed part, and `tensor.data`."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return _Inliner(args[0]).run(*args[1:])
        if target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            return args[0].detach()
        return super().call_function(target, args, kwargs)


def _check(graph: fx.GraphModule, tensors: Sequence[torch.Tensor]) -> None:
    for x in tensors:
        if not x.is_cpu:
            raise NotImplementedError(f"a tensor is on {x.device}")
        has_own_operations = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if x.layout != torch.strided or x.is_nested or x.is_quantized or has_own_operations:
            raise NotImplementedError("a tensor is sparse, nested, quantised or sharded")
    for node in graph.graph.nodes:
        if "autocast" in getattr(node.target, "__name__", ""):
            raise NotImplementedError("it turns autocast on or off")


def _check_steps(program: Program) -> None:
    for step in (step for step in program.steps if isinstance(step, Step)):
        if step.translation is steps.NO_BACKWARD:
            raise NotImplementedError(step.args[0])
        place = _SPARSE_FLAGS.get(step.translation.name)
        if place and step.has_gradient and any(step.args[place : place + 1]):
            raise NotImplementedError("an embedding has sparse gradients")
        for result in jax.tree.leaves(step.result):
            if result.dtype == np.float64 or result.dtype.kind == "c":
                raise NotImplementedError(f"it computes in {result.dtype}")


def _unstopped(program: Program) -> Program:
    """Where nothing is differentiated, a `stop_gradient` after each step would only bar fusion."""
    instructions = [
        dataclasses.replace(each, has_gradient=True) if isinstance(each, Step | Write) else each
        for each in program.steps
    ]
    return dataclasses.replace(program, steps=instructions)


def _blank(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, requires_grad=x.requires_grad)


def _is_altered(x: torch.Tensor, blank: torch.Tensor) -> bool:
    return x.shape != blank.shape or (x.is_leaf and x.requires_grad != blank.requires_grad)


def _place_results(
    traced: Traced, inputs: Sequence[torch.Tensor], results: Sequence[Any]
) -> list[torch.Tensor]:
    """Returns the tensors to compute. Results that share memory in PyTorch will do so here."""
    tensors = [y for y in results if isinstance(y, torch.Tensor)]
    bases = list(inputs)
    places = {memory_of(x): index for index, x in enumerate(inputs)}
    for y in sorted(tensors, key=lambda y: (_fills_memory(y), y.requires_grad), reverse=True):
        if places.setdefault(memory_of(y), len(bases)) == len(bases):
            bases.append(y)
    for y in results:
        if not isinstance(y, torch.Tensor):
            if not isinstance(y, int | float | None):
                raise NotImplementedError(f"it returns a {type(y).__name__}")
            traced.results.append(y)
        elif y is (base := bases[index := places[memory_of(y)]]):
            traced.results.append(Result(index))
        elif _fills_memory(base) and base.dtype == y.dtype and _can_view(base, y):
            view = y.shape, y.stride(), y.storage_offset()
            traced.results.append(Result(index, view, y.requires_grad))
        else:
            raise NotImplementedError("its results are views of memory that none of them spans")
    return bases[len(inputs) :]


def _can_view(base: torch.Tensor, y: torch.Tensor) -> bool:
    """A tensor with a backward of its own, such as a gradient's reversal, is no plain view."""
    node = y.grad_fn
    return not isinstance(node, torch.autograd.function.BackwardCFunction) and (
        base.requires_grad or not y.requires_grad
    )


def _fills_memory(x: torch.Tensor) -> bool:
    return is_dense(x) and x.nbytes == x.untyped_storage().nbytes()


def _with_sources(
    outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]
) -> list[Computed]:
    """An input that no gradient reaches must keep `grad = None`, or an optimiser would decay it."""
    places = {id(x): index for index, x in enumerate(leaves)}
    computed = []
    for y in outputs:
        if y.requires_grad and y.is_leaf:
            raise NotImplementedError("it makes a tensor that collects a gradient")
        waiting: list[Any] = [y.grad_fn]
        seen: set[Any] = {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        reached = (places[id(node.variable)] for node in seen if hasattr(node, "variable"))
        computed.append(Computed(y.dtype, memory_order(y), frozenset(reached)))
    return computed
