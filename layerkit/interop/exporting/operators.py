"""What PyTorch's schemas say about a node, and its own ways to split one into simpler ones."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map_only

from layerkit.interop import aten
from layerkit.interop.exporting import stand_ins
from layerkit.interop.exporting.formulas import SYMBOLIC

# A translation is told the type of its result, and JAX has no use for the rest.
_DROPPED_KEYWORDS = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
)
# They write to their running statistics, though their schemas do not say so.
_NORMS = ("batch_norm", "instance_norm", "native_batch_norm")
ASSERTIONS = (torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg)
_AUGMENTED_ASSIGNMENTS = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}


@dataclasses.dataclass(frozen=True)
class Operation:
    """A node as a call that writes nothing, with every default filled in.

    Attributes:
      name: that of the functional form: `add` for `add_`.
      written: the tensor that then receives the result, if the node works in place.
      is_view: the result shares memory with the first argument.
    """

    node: fx.Node
    name: str
    overload: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    written: fx.Node | None
    is_view: bool

    @classmethod
    def of(cls, node: fx.Node) -> "Operation":
        target: Any = stand_ins.ORIGINALS.get(node.target, node.target)
        schema = target._schema
        given = dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
        args, kwargs = [], {}
        written: Any = None
        for argument in schema.arguments:
            value = given.get(argument.name, argument.default_value)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            # `squeeze_` and its like change a tensor's shape, and none of its memory.
            if is_written and written is None and torch.Tag.inplace_view not in target.tags:
                written = value
            if not argument.kwarg_only:
                args.append(value)
            elif not is_written and argument.name not in _DROPPED_KEYWORDS:
                kwargs[argument.name] = value
        name = schema.name.removeprefix("aten::")
        name = _AUGMENTED_ASSIGNMENTS.get(name, name if "__" in name else name.removesuffix("_"))
        is_view = written is None and bool(args) and _shares_memory(node, args[0])
        overload = schema.overload_name or "default"
        return cls(node, name, overload, tuple(args), kwargs, written, is_view)

    def fake_arguments(self) -> tuple[Any, Any]:
        return fx.node.map_arg((self.args, self.kwargs), lambda node: node.meta.get("val"))

    def operands(self) -> list[fx.Node]:
        nodes = self.node.all_input_nodes
        return [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor | SYMBOLIC)]


def _shares_memory(node: fx.Node, operand: Any) -> bool:
    base = operand.meta.get("val") if isinstance(operand, fx.Node) else None
    result = next(iter(tree_leaves(node.meta.get("val"))), None)
    if not (isinstance(base, torch.Tensor) and isinstance(result, torch.Tensor)):
        return False
    return memory_of(base) == memory_of(result)


def memory_of(tensor: torch.Tensor) -> Any:
    """Its storage. A sparse or a batched tensor has none, and shares nothing."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else id(tensor)


def storages(node: fx.Node) -> list[torch.UntypedStorage]:
    """The memory of a node's results."""
    results = tree_leaves(node.meta.get("val"))
    return [memory_of(x) for x in results if isinstance(x, torch.Tensor)]


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors, or the nodes, among an operation's arguments whose memory it writes to."""
    if not _may_write(op) or torch.Tag.inplace_view in op.tags:
        return []
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    names = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    if op._opname in _NORMS and (given.get("training") or given.get("use_input_stats")):
        names = ["running_mean", "running_var"]
    return [x for x in tree_leaves([given.get(name) for name in names]) if x is not None]


def depends_on_values(result: Any) -> bool:
    """Whether a shape or a number in it does not follow from the inputs' shapes."""
    return any(map(has_free_unbacked_symbols, _symbols(result)))


def has_symbols(result: Any) -> bool:
    return bool(_symbols(result))


def _symbols(result: Any) -> list[Any]:
    leaves = tree_leaves(result)
    numbers = (n for leaf in leaves for n in (leaf.shape if torch.is_tensor(leaf) else (leaf,)))
    return [number for number in numbers if isinstance(number, SYMBOLIC)]


def live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Those that an output needs, that write to a tensor, or that check its values."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        has_effect = node.op == "output" or node.target in ASSERTIONS or _may_write(node.target)
        if has_effect or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _may_write(target: Any) -> bool:
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.is_mutable or target._opname in _NORMS
    return isinstance(target, torch._ops.HigherOrderOperator)


def decomposition(op: Operation) -> fx.GraphModule | None:
    """A graph from `op.operands()` to its result, in other operations, if PyTorch has one."""
    function: Any = op.node.target
    if op.written is not None:
        function = getattr(torch.ops.aten, op.name, None)
    operands = op.operands()

    def call(*tensors: torch.Tensor) -> Any:
        given = dict(zip(operands, tensors, strict=True))
        keywords = op.node.kwargs if op.written is None else op.kwargs
        arguments = (op.node.args if op.written is None else op.args, keywords)
        args, kwargs = fx.node.map_arg(arguments, lambda node: given.get(node, node.meta["val"]))
        return function(*args, **kwargs)

    fakes = [operand.meta["val"] for operand in operands]
    if function is None or depends_on_values(fakes):
        return None
    is_symbolic = has_symbols(fakes)
    # Symbols belong to the export's own fake tensors, which also note what is assumed about them.
    own = detect_fake_mode([*fakes, op.node.meta["val"]]) if is_symbolic else None
    with own or nullcontext():
        blanks = tree_map_only(
            torch.Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), fakes
        )
    try:
        return make_fx(call, _decompositions(), "symbolic" if is_symbolic else "fake")(*blanks)
    except (RuntimeError, NotImplementedError):
        return None


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Only those for what has no translation."""
    return {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and not aten.entry(op._opname.removesuffix("_"), op._overloadname)
    }
