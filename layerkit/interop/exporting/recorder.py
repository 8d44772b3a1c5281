"""Adds to a running export what `torch.export` leaves out. It alone touches PyTorch's tracer.

Export records operations, but not what autograd makes of them. So each node gets a `Note`, and what
is no operation at all, such as a custom backward, becomes a `MARK` node whose note says what it is.
"""

import contextlib
import dataclasses
import math
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from layerkit.interop.exporting import operators, stand_ins

_LIBRARY = torch.library.Library("layerkit", "FRAGMENT")
_LIBRARY.define("mark(Tensor(a!)[] targets, Tensor[] inputs, Tensor[] saved) -> ()")
MARK = torch.ops.layerkit.mark.default


@dataclasses.dataclass(frozen=True)
class Note:
    """Whether autograd records the node and, for a `MARK`, what happens to its targets."""

    has_gradient: bool
    event: Any = None


def note_of(node: fx.Node) -> Note | None:
    """The branches of a `torch.cond`, and decompositions, are traced apart and have none."""
    return node.meta.get("layerkit")


def contents_of(tensor: torch.Tensor) -> bytes:
    """The bytes of a real tensor, read without the running export's seeing it."""
    if isinstance(tensor, FakeTensor):
        return str(id(tensor)).encode()
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return (
            tensor.detach()
            .resolve_conj()
            .flatten()
            .contiguous()
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )


class Recorder:
    """Watches the export that is running, as a context manager.

    Attributes:
      written: the storage of each tensor that was written to.
      seeds: that of each generator that an operation was given.
    """

    def __init__(self, weights: Iterable[torch.Tensor], patience: float = math.inf) -> None:
        """An operation that takes more than `patience` seconds of the CPU ends the export."""
        self._patience = patience
        self._mode = cast(Any, get_proxy_mode())
        self._tracer = self._mode.tracer
        self._trainable = {id(weight): weight for weight in weights if weight.requires_grad}
        self._earlier_nodes: list[dict[int, tuple[torch.Tensor, Any]]] = []
        self.graph: fx.Graph = self._tracer.graph
        self.written: set[torch.UntypedStorage] = set()
        self.seeds: set[int] = set()

    def __enter__(self) -> "Recorder":
        create_node, dispatch = self._tracer.create_node, self._mode.__torch_dispatch__

        def create_noted_node(*args: Any, **kwargs: Any) -> fx.Node:
            node = create_node(*args, **kwargs)
            is_recorded = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            node.meta["layerkit"] = Note(is_recorded)
            return node

        def watch(_: Any, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._dispatch(lambda op, *a: dispatch(op, kinds, *a), op, args, kwargs or {})

        self._tracer.create_node = create_noted_node
        self._mode.__torch_dispatch__ = types.MethodType(watch, self._mode)
        return self

    def __exit__(self, *_: Any) -> None:
        del self._tracer.create_node, self._mode.__torch_dispatch__
        # The notes say the same, and export would cut the graph into pieces at each of these.
        for node in self.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
            self.graph.erase_node(node)

    def _dispatch(self, record: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "prim":
            return record(op, args, kwargs)
        leaves = tree_leaves((args, kwargs))
        operands = [x for x in leaves if isinstance(x, torch.Tensor)]
        self.seeds.update(x.initial_seed() for x in leaves if isinstance(x, torch.Generator))
        written = operators.written_by(op, args, kwargs)
        self.written.update(map(operators.memory_of, written))
        if any(map(self._is_frozen_now, operands)) and not written:

            def detached(x: torch.Tensor) -> torch.Tensor:
                return (
                    record(torch.ops.aten.detach.default, (x,), {}) if self._is_frozen_now(x) else x
                )

            args, kwargs = tree_map_only(torch.Tensor, detached, (args, kwargs))
        slots = self._tracer.tensor_tracker
        before = {id(x): (x, slots[x]) for x in operands if x in slots}
        for earlier in self._earlier_nodes:
            earlier.update({key: pair for key, pair in before.items() if key not in earlier})
        start = time.thread_time()
        result = record(stand_ins.STAND_INS.get(op, op), args, kwargs)
        if time.thread_time() - start > self._patience:
            raise TimeoutError(f"tracing {op} takes too long")
        if not op._schema.is_mutable:
            # `x.float()` may return `x` itself. The tracer then lets the new node stand for `x`,
            # and under `no_grad` every later use of `x` would lose its gradient.
            for tensor in (x for x in tree_leaves(result) if id(x) in before):
                slots[tensor] = before[id(tensor)][1]
        return result

    def is_watching(self) -> bool:
        """False inside an operation that is being recorded whole, such as `torch.cond`."""
        return get_proxy_mode() is self._mode

    def _is_frozen_now(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._trainable and not tensor.requires_grad

    def node(self, tensor: torch.Tensor) -> fx.Node | None:
        """The node that stands for a tensor, if one does yet."""
        slot = self._tracer.tensor_tracker.get(tensor)
        return None if slot is None or slot.proxy.node._erased else slot.proxy.node

    def attribute(self, node: fx.Node) -> Any:
        """The constant or the subgraph that a `get_attr` node names."""
        return getattr(self._tracer.root, str(node.target))

    def mark(
        self,
        event: Any,
        targets: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor] = (),
        saved: Sequence[fx.Node] = (),
    ) -> None:
        nodes = (
            [self.node(x) or self.node(torch.ops.aten.alias(x)) for x in tensors]
            for tensors in (targets, inputs)
        )
        node = self._tracer.create_node("call_function", MARK, (*nodes, list(saved)), {})
        node.meta.update(val=None, layerkit=Note(True, event))

    def apart(
        self, function: Callable[..., Sequence[torch.Tensor]], like: Sequence[torch.Tensor]
    ) -> tuple[fx.GraphModule, list[fx.Node]]:
        """Traces a function into a graph of its own, and leaves the export's graph as it was.

        That graph takes tensors like those of `like`, and then the results of the nodes returned,
        which the function refers to.
        """
        with self._undone() as added:
            arguments = [torch.empty(x.shape, dtype=x.dtype) for x in like]
            given = list(map(self.node, arguments))
            results = [self.node(y.clone()) for y in function(*arguments)]
            own = dict.fromkeys(node for node in added() if node not in given)
            read = (operand for node in own for operand in node.all_input_nodes)
            outer = [node for node in dict.fromkeys(read) if node not in own and node not in given]
            held = (self.attribute(node) for node in (*own, *outer) if node.op == "get_attr")
            if any(isinstance(each, FakeTensor) for each in held):
                raise NotImplementedError("it reads a tensor that autograd has saved")
            graph, copies = fx.Graph(), {}
            for node in (*given, *outer):
                assert node is not None
                copies[node] = graph.placeholder(node.name)
                copies[node].meta["val"] = node.meta.get("val")
            for node in own:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            graph.output([copies[node] for node in results if node is not None])
            return fx.GraphModule(self._tracer.root, graph), outer

    @contextlib.contextmanager
    def _undone(self) -> Iterator[Callable[[], list[fx.Node]]]:
        """Gives a function that lists the nodes added since, and removes them at the end."""
        last = next(iter(reversed(self.graph.nodes)))

        def added() -> list[fx.Node]:
            nodes, node = [], last.next
            while node.op != "root":
                nodes.append(node)
                node = node.next
            return nodes

        self._earlier_nodes.append({})
        try:
            yield added
        finally:
            removed = set(added())
            for node in reversed(added()):
                self.graph.erase_node(node)
            for tensor, slot in self._earlier_nodes.pop().values():
                if slot.proxy.node in removed:
                    self._tracer.tensor_tracker.pop(tensor, None)
                else:
                    self._tracer.tensor_tracker[tensor] = slot
