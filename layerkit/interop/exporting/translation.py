"""From an exported graph to a `Program`.

The graph is read as `torch.export` records it, with its in-place operations. Making it functional
first would double the time, split dropout and norms into parts, and lose `torch.no_grad`.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import fx

from layerkit.interop import aten, steps
from layerkit.interop.aten.table import Translation
from layerkit.interop.exporting import gradients, operators, recorder, repairs
from layerkit.interop.exporting.folding import Folder
from layerkit.interop.exporting.formulas import SYMBOLIC, Formulas
from layerkit.interop.exporting.rehearsal import STAY_IN_PYTORCH
from layerkit.interop.exporting.tensors import exact_type, to_numpy
from layerkit.interop.program import Instruction, Name, Program, SetData, SetDerivative, Step, Write
from layerkit.interop.sizes import Layout

# Translations read nothing of these but whether they are given.
_SETTINGS = torch.dtype | torch.device | torch.layout | torch.memory_format
# They run a subgraph in another mode. Each maps to the position of that subgraph.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def translate(
    exported: torch.export.ExportedProgram,
    source: torch.nn.Module,
    places: Callable[[str], list[str]],
    formulas: Formulas,
) -> tuple[Program, list[str], list[torch.Tensor]]:
    """The program, the names of the weights that are its first inputs, and its constants."""
    translator = _Translator(formulas)
    weights: dict[str, Name] = {}
    inputs = []
    placeholders: list[Any] = []
    own_names = {
        tensor.untyped_storage(): f"source.{name}"
        for name, tensor in (*source.named_parameters(), *source.named_buffers())
    }
    for spec in exported.graph_signature.input_specs:
        placeholders.append(name := Name())
        if spec.kind.name in ("PARAMETER", "BUFFER"):
            weights[str(spec.target)] = name
        elif spec.kind.name == "USER_INPUT":
            inputs.append(name)
        elif isinstance(constant := exported.constants[str(spec.target)], torch.Tensor):
            # A closure or a list may hold a weight itself, where export swaps none.
            placeholders[-1] = weights.get(
                own_names.get(operators.memory_of(constant), ""), constant
            )
    outputs = translator.graph(exported.graph_module, placeholders, _Context(_scopes(source)))
    if translator.unknown:
        raise NotImplementedError(_complaint(translator.unknown, places))
    read = translator.names_read(outputs)
    weights = {path: name for path, name in weights.items() if name in read}
    program = translator.program([*weights.values(), *inputs], outputs)
    return program, list(weights), translator.constants


def translate_graph(module: fx.GraphModule) -> Program:
    """Of a graph that takes all its tensors as inputs, and has plain sizes."""
    translator = _Translator(Formulas())
    inputs = [Name() for _ in module.graph.find_nodes(op="placeholder")]
    program = translator.subprogram(module, inputs, _Context({}))
    if translator.unknown:
        raise NotImplementedError(f"{', '.join(translator.unknown)} has no translation")
    return program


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
        "Where a shape or a Python number depends on a tensor's values, use a mask. "
        + "\n  ".join([STAY_IN_PYTORCH, *lines])
    )


@dataclasses.dataclass(frozen=True)
class _Context:
    """Where a node runs. `origin` is the operation that it is a part of, if it was decomposed."""

    scopes: dict[str, tuple[str, ...]]
    has_gradient: bool = True
    scope: tuple[str, ...] = ()
    origin: str | None = None
    is_autocast: bool = False

    def at(self, node: fx.Node) -> "_Context":
        stack, note = list(node.meta.get("nn_module_stack", {}).values()), recorder.note_of(node)
        if self.origin:
            return self
        scope = self.scopes.get(stack[-1][0], self.scope) if stack else self.scope
        has_gradient = note.has_gradient if note else self.has_gradient
        return dataclasses.replace(self, scope=scope, has_gradient=has_gradient)


class _Translator:
    def __init__(self, formulas: Formulas) -> None:
        self.formulas = formulas
        self.steps: list[Instruction] = []
        self.constants: list[torch.Tensor] = []
        self.unknown: dict[str, list[str]] = collections.defaultdict(list)
        self.views: set[Name] = set()
        self.is_random = False

    def program(self, inputs: Sequence[Name], outputs: Sequence[Any]) -> Program:
        return Program(inputs, self.steps, outputs, self.is_random)

    def names_read(self, outputs: Any) -> set[Name]:
        read = [(s.args, s.kwargs) if isinstance(s, Step) else vars(s) for s in self.steps]
        return {leaf for leaf in jax.tree.leaves((read, outputs)) if isinstance(leaf, Name)}

    def graph(self, module: fx.GraphModule, inputs: Sequence[Any], context: _Context) -> Any:
        """Appends the steps of a graph, and returns its outputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        nodes = operators.live_nodes(module.graph)
        for node in (node for node in nodes if node.op == "get_attr"):
            values[node] = operator.attrgetter(str(node.target))(module)
        constants = {node: values.pop(node) for node in nodes if torch.is_tensor(values.get(node))}
        self.constants += constants.values()
        folder = Folder([] if context.is_autocast else nodes, constants)

        def look_up(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            name = self._constant(folder[node])
            if not (node in folder.fixed and folder.may_change(node)):
                values[node] = name
            return name

        for node in nodes:
            if node in folder.fixed:
                folder.compute(node)
            elif node.op == "call_function" and node.target not in operators.ASSERTIONS:
                values[node] = self._node(node, look_up, context.at(node))
        outputs = module.graph.output_node().args[0]
        if context.origin:
            return _mapped(outputs, look_up)
        assertions = [node for node in nodes if node.target in operators.ASSERTIONS]
        return self._asserting(assertions, outputs, look_up)

    def _asserting(
        self, assertions: Sequence[Any], outputs: Any, look_up: Callable[..., Any]
    ) -> Any:
        """The outputs. The first depends on each assertion, since JAX drops what nothing reads."""
        names = list(_mapped(outputs, look_up))
        for node in assertions if names else ():
            message = f"an assertion of the source fails. {''.join(node.args[1:2])}"
            args = look_up(node.args[0]), names[0], message
            names[0] = self._step(steps.ASSERTION, args, {}, outputs[0].meta["val"], _Context({}))
        return names

    def _constant(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return [self._constant(each) for each in value]
        array = to_numpy(value[tuple(slice(1 if n == 0 else None) for n in value.stride())])
        if array.size > 1 and array.tobytes() == array.ravel()[:1].tobytes() * array.size:
            array = array.ravel()[0]
        return self._step(steps.CONSTANT, (array,), {}, value, _Context({}))

    def _mark(self, event: Any, targets: Any, inputs: Any, saved: Any, context: _Context) -> None:
        if isinstance(event, repairs.SetData):
            self.steps.append(SetData(targets[0], inputs[0]))
            return
        backward = event.graph
        if isinstance(backward, fx.GraphModule):
            own = _Translator(self.formulas)
            whole = own.subprogram(backward, [*targets, *saved], context)
            # A tensor of which it reads only a size need not be kept.
            read, count = own.names_read(whole.outputs), len(targets)
            pairs = zip(whole.inputs[count:], _tensors(saved), strict=True)
            kept = {inner: outer for inner, outer in pairs if inner in read}
            backward = dataclasses.replace(whole, inputs=[*whole.inputs[:count], *kept])
            saved = list(kept.values())
            if own.unknown:
                backward = f"{', '.join(own.unknown)} has no translation"
            self.is_random |= own.is_random
        if isinstance(backward, str):
            reason = gradients.complaint(event.name, backward)
            results = self._step(steps.NO_BACKWARD, (reason, targets, inputs), {}, None, context)
        else:
            outputs = [targets.index(name) if name in targets else None for name in saved]
            args = backward, outputs, targets, inputs, saved
            results = self._step(steps.BACKWARD, args, {}, None, context)
        for index, target in enumerate(targets):
            value = self._step(steps.ELEMENT, (results, index), {}, None, context)
            self.steps.append(SetDerivative(target, value))

    def subprogram(
        self, module: fx.GraphModule, operands: Sequence[Any], context: _Context
    ) -> Program:
        """Its inputs are the operands that are tensors. A size stands in the program itself."""
        inputs = [Name() if isinstance(x, Name) else x for x in operands]
        outputs = self.graph(module, inputs, dataclasses.replace(context, scope=()))
        return self.program(_tensors(inputs), outputs)

    def _node(self, node: fx.Node, look_up: Callable[[fx.Node], Any], context: _Context) -> Any:
        target, result = node.target, node.meta.get("val")
        args = _mapped(node.args, look_up)
        kind = getattr(target, "__name__", "")
        if target is operator.getitem:
            if not isinstance(args[0], Name):
                return args[0][args[1]]
            # The parts of a split share their base. Other results have memory of their own.
            return self._step(steps.ELEMENT, args, {}, None, context, is_view=args[0] in self.views)
        if target is recorder.MARK:
            return self._mark(node.meta["layerkit"].event, *args, context)  # type: ignore[call-arg]
        if kind in _REGIONS:
            if kind == "wrap_with_set_grad_enabled":
                context = dataclasses.replace(context, has_gradient=args[0])
            else:
                context = dataclasses.replace(context, is_autocast=args[2])
            body, *operands = args[_REGIONS[kind] :]
            return self.graph(body, operands, context)
        if kind == "cond":
            return self._cond(*args, result, context)  # type: ignore[call-arg]
        if operators.depends_on_values(result):
            # What follows from the first such operation says nothing new.
            causes = (operators.depends_on_values(n.meta.get("val")) for n in node.all_input_nodes)
            return Name() if any(causes) else self._give_up(target, context)
        if isinstance(result, bool | int | float | SYMBOLIC):
            return self.formulas(result)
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
                return self._updating(translation, op, args, kwargs, context)
            value = self._step(translation, args, kwargs, result, context, op, is_view=op.is_view)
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
        op: operators.Operation | None = None,
        *,
        is_view: bool = False,
    ) -> Name:
        shapes = _mapped_tensors(
            result, lambda t: Layout(tuple(map(self.formulas, t.shape)), exact_type(t.dtype))
        )
        # A list of views cannot be written to, so its parts are detached one by one.
        is_split = is_view and isinstance(shapes, list)
        has_gradient = (
            context.has_gradient or is_split or (translation is steps.ELEMENT and not is_view)
        )
        operation = f"{op.name}.{op.overload}" if op else translation.name
        call = operation, translation, tuple(args), kwargs
        step = Step(Name(), *call, shapes, is_view, has_gradient, context.scope)
        self.steps.append(step)
        if is_view:
            self.views.add(step.name)
        return step.name

    def _updating(
        self,
        translation: Translation,
        op: operators.Operation,
        args: Any,
        kwargs: Any,
        context: _Context,
    ) -> Name:
        """A norm writes to its running statistics, though its schema does not say so."""
        positions = translation.updates(*args) if translation.updates else ()
        results = op.node.meta.get("val"), *[None] * len(positions)
        both = self._step(translation, args, kwargs, results, context, op)
        output, *updates = (
            self._step(steps.ELEMENT, (both, index), {}, None, context)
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
            branch = _Translator(self.formulas)
            branch.unknown = self.unknown
            branches.append(branch.subprogram(body, operands, context))
            self.is_random |= branch.is_random
        return self._step(
            steps.COND, (*branches, condition, _tensors(operands)), {}, result, context
        )

    def _give_up(self, op: Any, context: _Context) -> Name:
        self.unknown[context.origin or str(op)].append(".".join(context.scope))
        return Name()


def _tensors(operands: Sequence[Any]) -> list[Name]:
    return [x for x in operands if isinstance(x, Name)]


def _mapped(tree: Any, look_up: Callable[[fx.Node], Any]) -> Any:
    """With values for its nodes, and with plain lists and dicts, which JAX can walk."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_mapped(x, look_up) for x in tree)
    if isinstance(tree, dict):
        return {key: _mapped(value, look_up) for key, value in tree.items()}
    if isinstance(tree, fx.Node):
        return look_up(tree)
    return str(tree) if isinstance(tree, _SETTINGS) else tree


def _mapped_tensors(result: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(result, list | tuple):
        return [_mapped_tensors(entry, function) for entry in result]
    return function(result) if isinstance(result, torch.Tensor) else None
