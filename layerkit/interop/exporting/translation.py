"""From an exported graph to a `Program`.

The graph is read as `torch.export` records it, with its in-place operations. Making it functional
first would double the time, split dropout and norms into parts, and lose `torch.no_grad`.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import fx

from layerkit.interop import aten
from layerkit.interop.aten.table import Translation
from layerkit.interop.exporting import operators
from layerkit.interop.exporting.tensors import jax_type, to_numpy
from layerkit.interop.program import Name, Program, Step, Write

_ELEMENT = Translation("getitem", operator.getitem)
# They run a subgraph in another mode. Each maps to the position of that subgraph.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def translate(
    exported: torch.export.ExportedProgram,
    source: torch.nn.Module,
    places: Callable[[str], list[str]],
) -> tuple[Program, list[str]]:
    """The program, and the names of the parameters and buffers that are its first inputs."""
    translator = _Translator()
    weights, inputs, placeholders = {}, [], []
    for spec in exported.graph_signature.input_specs:
        placeholders.append(name := Name())
        if spec.kind.name in ("PARAMETER", "BUFFER"):
            weights[str(spec.target)] = name
        elif spec.kind.name == "USER_INPUT":
            inputs.append(name)
        elif isinstance(constant := exported.constants[str(spec.target)], torch.Tensor):
            translator.constants[name] = to_numpy(constant)
    outputs = translator.graph(exported.graph_module, placeholders, _Context(_scopes(source)))
    if translator.unknown:
        raise NotImplementedError(_complaint(translator.unknown, places))
    read = translator.names_read(outputs)
    weights = {path: name for path, name in weights.items() if name in read}
    return translator.program([*weights.values(), *inputs], outputs), list(weights)


def _scopes(source: torch.nn.Module) -> dict[str, tuple[str, ...]]:
    """From each path in the exported graph to the parts of that module's first name."""
    first = {id(module): name for name, module in source.named_modules()}
    paths = source.named_modules(prefix="source", remove_duplicate=False)
    return {path: tuple(filter(None, first[id(module)].split("."))) for path, module in paths}


def _complaint(unknown: dict[str, list[str]], places: Callable[[str], list[str]]) -> str:
    lines = (
        f"{op} in " + ", ".join(p or "the root module" for p in dict.fromkeys(places(op) or paths))
        for op, paths in unknown.items()
    )
    return (
        "from_torch: these operations have no translation. Write them with others in the source. "
        "Where a shape or a Python number depends on a tensor's values, use a mask.\n  "
        + "\n  ".join(lines)
    )


@dataclasses.dataclass(frozen=True)
class _Context:
    """Where a node runs. `origin` is the operation that it is a part of, if it was decomposed."""

    scopes: dict[str, tuple[str, ...]]
    has_gradient: bool = True
    scope: tuple[str, ...] = ()
    origin: str | None = None

    def at(self, node: fx.Node) -> "_Context":
        stack = list(node.meta.get("nn_module_stack", {}).values())
        if self.origin or not stack:
            return self
        return dataclasses.replace(self, scope=self.scopes.get(stack[-1][0], self.scope))


class _Translator:
    def __init__(self) -> None:
        self.steps: list[Step | Write] = []
        self.constants: dict[Name, Any] = {}
        self.unknown: dict[str, list[str]] = collections.defaultdict(list)
        self.views: set[Name] = set()
        self.is_random = False

    def program(self, inputs: Sequence[Name], outputs: Sequence[Any]) -> Program:
        return Program(inputs, self.constants, self.steps, outputs, self.is_random)

    def names_read(self, outputs: Any) -> set[Name]:
        read = [(s.args, s.kwargs) if isinstance(s, Step) else s.target for s in self.steps]
        return {leaf for leaf in jax.tree.leaves((read, outputs)) if isinstance(leaf, Name)}

    def graph(self, module: fx.GraphModule, inputs: Sequence[Any], context: _Context) -> Any:
        """Appends the steps of a graph, and returns its outputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in operators.live_nodes(module.graph):
            if node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(str(node.target))(module))
            elif node.op == "call_function":
                values[node] = self._node(node, values.__getitem__, context.at(node))
        return _mapped(module.graph.output_node().args[0], values.__getitem__)

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        self.constants[name := Name()] = to_numpy(value)
        return name

    def _node(self, node: fx.Node, look_up: Callable[[fx.Node], Any], context: _Context) -> Any:
        target, result = node.target, node.meta.get("val")
        args = _mapped(node.args, look_up)
        kind = getattr(target, "__name__", "")
        if target is operator.getitem:
            if not isinstance(args[0], Name):
                return args[0][args[1]]
            # The parts of a split share their base. Other results have memory of their own.
            return self._step(_ELEMENT, args, {}, None, context, is_view=args[0] in self.views)
        if kind in _REGIONS:
            if kind == "wrap_with_set_grad_enabled":
                context = dataclasses.replace(context, has_gradient=args[0])
            body, *operands = args[_REGIONS[kind] :]
            return self.graph(body, operands, context)
        if kind == "cond":
            return self._cond(*args, result, context)  # type: ignore[call-arg]
        if isinstance(result, bool | int | float):
            return result
        if operators.depends_on_values(result):
            # What follows from the first such operation says nothing new.
            causes = (operators.depends_on_values(n.meta.get("val")) for n in node.all_input_nodes)
            return Name() if any(causes) else self._give_up(target, context)
        if not isinstance(target, torch._ops.OpOverload):
            return self._give_up(target, context)
        return self._operation(node, operators.Operation.of(node), look_up, context)

    def _operation(
        self, node: fx.Node, op: operators.Operation, look_up: Callable[..., Any], context: _Context
    ) -> Any:
        result = node.meta.get("val")
        if op.name == "detach":
            context = dataclasses.replace(context, has_gradient=False)
        translation = aten.find(op.name, op.overload, *op.fake_arguments())
        if translation is None:
            value = self._decomposed(node, op, look_up, context)
        else:
            args, kwargs = _mapped((op.args, op.kwargs), look_up)
            self.is_random |= translation.draws(*op.fake_arguments())
            if translation.updates:
                return self._updating(translation, args, kwargs, result, context)
            value = self._step(translation, args, kwargs, result, context, is_view=op.is_view)
        if op.written is None:
            return value
        self.steps.append(Write(look_up(op.written), value, context.has_gradient))
        return look_up(op.written)

    def _step(
        self,
        translation: Translation,
        args: Any,
        kwargs: Any,
        result: Any,
        context: _Context,
        *,
        is_view: bool = False,
    ) -> Name:
        shapes = _mapped_tensors(result, lambda t: jax.ShapeDtypeStruct(t.shape, jax_type(t.dtype)))
        has_gradient = context.has_gradient or translation is _ELEMENT
        step = Step(Name(), translation, args, kwargs, shapes, is_view, has_gradient, context.scope)
        self.steps.append(step)
        if is_view:
            self.views.add(step.name)
        return step.name

    def _updating(
        self, translation: Translation, args: Any, kwargs: Any, result: Any, context: _Context
    ) -> Name:
        """A norm writes to its running statistics, though its schema does not say so."""
        positions = translation.updates(*args) if translation.updates else ()
        both = self._step(translation, args, kwargs, (result, *[None] * len(positions)), context)
        output, *updates = (
            self._step(_ELEMENT, (both, index), {}, None, context)
            for index in range(1 + len(positions))
        )
        for position, update in zip(positions, updates, strict=True):
            self.steps.append(Write(args[position], update, has_gradient=False))
        return output

    def _decomposed(
        self, node: fx.Node, op: operators.Operation, look_up: Callable[..., Any], context: _Context
    ) -> Any:
        origin = context.origin or str(node.target)
        parts = None if context.origin else operators.decomposition(op)
        if parts is None:
            return self._give_up(origin, context)
        inputs = [look_up(operand) for operand in op.operands()]
        return self.graph(parts, inputs, dataclasses.replace(context, origin=origin))

    def _cond(
        self, condition: Any, true: Any, false: Any, operands: Any, result: Any, context: _Context
    ) -> Name:
        branches = []
        for body in (true, false):
            branch, inputs = _Translator(), [Name() for _ in operands]
            branch.unknown = self.unknown
            outputs = branch.graph(body, inputs, dataclasses.replace(context, scope=()))
            branches.append(branch.program(inputs, outputs))
            self.is_random |= branch.is_random
        translation = Translation("cond", functools.partial(_either, *branches))
        return self._step(translation, (condition, operands), {}, result, context)

    def _give_up(self, op: Any, context: _Context) -> Name:
        self.unknown[context.origin or str(op)].append(".".join(context.scope))
        return Name()


def _either(true: Program, false: Program, condition: Any, operands: Any, *, key: Any) -> Any:
    branches = (lambda branch=branch: branch(operands, key)[0] for branch in (true, false))
    return jax.lax.cond(jax.numpy.reshape(condition, ()), *branches)


def _mapped(tree: Any, look_up: Callable[[fx.Node], Any]) -> Any:
    """With values for its nodes, and with plain lists and dicts, which JAX can walk."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_mapped(x, look_up) for x in tree)
    if isinstance(tree, dict):
        return {key: _mapped(value, look_up) for key, value in tree.items()}
    return look_up(tree) if isinstance(tree, fx.Node) else tree


def _mapped_tensors(result: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(result, list | tuple):
        return [_mapped_tensors(entry, function) for entry in result]
    return function(result) if isinstance(result, torch.Tensor) else None
