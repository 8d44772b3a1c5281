"""Records the gradients that a model writes itself: in an `autograd.Function`, or in a hook.

`torch.export` keeps only the forward. Here each such backward is traced into a graph of its own.
Where that cannot be done, the model still runs, and differentiating it is an error.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch.autograd.function import BackwardCFunction, FunctionCtx, _SingleLevelFunction
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from layerkit.interop.exporting.recorder import Recorder

_REMEDY = "Write the rule as an autograd.Function of plain tensor operations, or with detach()."


@dataclasses.dataclass(frozen=True)
class Backward:
    """The gradient of a mark's inputs comes from that of its targets by this rule.

    `graph` leads from the targets' gradients and the saved tensors to the inputs' gradients. If it
    is a string, it says why there is no such graph.
    """

    name: str
    graph: fx.GraphModule | str


def complaint(name: str, reason: str) -> str:
    return f"{name} cannot be carried over: {reason}. {_REMEDY}"


class CustomGradients(torch.overrides.TorchFunctionMode):
    """Marks each custom gradient in the recorder's graph, while `watching`."""

    def __init__(
        self, recorder: Recorder, weights: Mapping[str, torch.Tensor], inputs_require_grad: bool
    ) -> None:
        super().__init__()
        self._inputs_require_grad = inputs_require_grad
        self._recorder, self._weights = recorder, weights
        self._is_in_backward = False
        self._unseen: str | None = None
        self._exposed: list[Any] = []

    @contextlib.contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        thread = threading.get_ident()

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            # `Function.apply` calls this one, even where a model has kept it under another name.
            original = super(_SingleLevelFunction, kind).apply  # type: ignore[misc]
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            if not self._recorder.is_watching():
                if not kind.__module__.startswith("torch._higher_order_ops"):
                    self._unseen = complaint("an autograd.Function", "it is inside torch.cond")
                return original(*args, **kwargs)
            return self._apply(kind, lambda: original(*args, **kwargs), args)

        for path, layer in module.named_modules():
            self._take_hooks(path, layer)
        with (
            self,
            mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)),
            mock.patch.object(FunctionCtx, "save_for_backward", _save_for_backward),
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            self._hook(args[0], *args[1:], **(kwargs or {}))
            return RemovableHandle(_Hooks())
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise NotImplementedError("it calls backward(), which fills .grad outside the model")
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is torch.Tensor.grad_fn and result is not None:
            self._exposed.append(result)
        return result

    def unseen(self) -> str | None:
        """A complaint, if the model has a custom gradient whose place in the graph is unknown."""
        for node in self._exposed:
            for register in (node.register_hook, node.register_prehook):
                with register(lambda *_: None) as handle:
                    # A handle shows all the hooks beside its own.
                    if len(handle.hooks_dict_ref()) > 1:
                        return complaint("a hook on a grad_fn", "it has no graph")
        return self._unseen

    def _apply(self, kind: Any, run: Callable[[], Any], args: Sequence[Any]) -> Any:
        places = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor) and x.requires_grad]
        if kind is CheckpointFunction and places:
            # It only saves memory, and its backward calls autograd again.
            return args[0](*args[2:])
        if not (places or self._inputs_require_grad) and torch.is_grad_enabled():
            floats = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
            self._refuse(f"the backward of {kind.__name__}", "no input takes a gradient", floats)
        if not (places and torch.is_grad_enabled()):
            return run()
        # The function may overwrite an input, and the gradient belongs to what that was.
        inputs = [args[i].clone() for i in places]
        result = run()
        results = result if isinstance(result, tuple) else (result,)
        targets = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
        if not targets:
            return result

        def backward(*gradients: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(map(id, targets), gradients, strict=True))
            whole = [
                given.get(id(y), torch.zeros_like(y)) if isinstance(y, torch.Tensor) else None
                for y in results
            ]
            context = _Context(targets[0].grad_fn)
            found = type(context.node).apply(context, *whole)
            found = found if isinstance(found, tuple | list) else (found,)
            return [found[i] for i in places]

        name = f"the backward of {kind.__name__}"
        views = (y for y in targets if not isinstance(y.grad_fn, BackwardCFunction))
        if bases := [y._base for y in views if y._base is not None]:
            self._refuse(name, "it overwrites a view", bases)
        else:
            self._mark(name, backward, targets, inputs)
        return result

    def _mark(
        self,
        name: str,
        backward: Callable[..., Sequence[torch.Tensor | None]],
        targets: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> None:
        def conformed(*gradients: torch.Tensor) -> list[torch.Tensor]:
            # JAX's gradient of a complex number is the conjugate of PyTorch's.
            found = backward(*(gradient.conj().clone() for gradient in gradients))
            return [_like(x, gradient).conj() for x, gradient in zip(inputs, found, strict=True)]

        graph, saved = self._traced(conformed, targets)
        self._recorder.mark(Backward(name, graph), targets, inputs, saved)

    def _traced(
        self, backward: Callable[..., Sequence[torch.Tensor]], like: Sequence[torch.Tensor]
    ) -> tuple[fx.GraphModule | str, list[fx.Node]]:
        """The graph and the nodes that it reads, or else the reason why there is none."""
        if self._is_in_backward:
            return "it is itself a part of a backward", []
        written, self._recorder.written = self._recorder.written, set()
        self._is_in_backward = True
        try:
            with self, torch.enable_grad():
                traced = self._recorder.apart(backward, like)
        except Exception as error:
            return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}", []
        finally:
            self._is_in_backward = False
            written, self._recorder.written = self._recorder.written, written
        changed = [name for name, x in self._weights.items() if x.untyped_storage() in written]
        return (f"it writes to {', '.join(changed)}", []) if changed else traced

    def only_reads(self, hook: Callable[..., Any], like: Sequence[torch.Tensor]) -> bool:
        """Whether a hook leaves the gradients alone, as those of Grad-CAM and of loggers do."""
        verdicts = []

        def call(*gradients: torch.Tensor) -> list[torch.Tensor]:
            returned = [x for x in tree_leaves(hook(*gradients)) if x is not None]
            is_written = any(x.untyped_storage() in self._recorder.written for x in gradients)
            verdicts.append(not returned and not is_written)
            return []

        self._traced(call, like)
        return verdicts == [True]

    def _hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
        if self.only_reads(hook, [tensor]):
            return
        name, node = "a hook on a tensor's gradient", self._recorder.node(tensor)
        if node is None or node.users:
            self._refuse(name, "the tensor was used before the hook was put on it", [tensor])
            return

        def backward(gradient: torch.Tensor) -> list[torch.Tensor]:
            changed = hook(gradient)
            return [gradient if changed is None else changed]

        self._mark(name, backward, [tensor], [tensor])

    def _take_hooks(self, path: str, layer: nn.Module) -> None:
        """Replaces a module's backward hooks by a look at what they would do."""
        after, before = list(layer._backward_hooks.values()), [*layer._backward_pre_hooks.values()]
        if not (after or before):
            return
        layer._backward_hooks.clear()
        layer._backward_pre_hooks.clear()

        def look(_: nn.Module, args: Any, result: Any) -> None:
            inputs, outputs = (
                [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]
                for tree in (args, result)
            )

            def call(*gradients: torch.Tensor) -> list[Any]:
                of_inputs, of_outputs = gradients[: len(inputs)], gradients[len(inputs) :]
                found = [hook(layer, of_outputs) for hook in before]
                return found + [hook(layer, of_inputs, of_outputs) for hook in after]

            if outputs and not self.only_reads(call, [*inputs, *outputs]):
                name = f"the backward hook of {path or 'the root module'}"
                self._refuse(name, "it changes the gradient, or reads its values", outputs)

        layer.register_forward_hook(look)

    def _refuse(self, name: str, reason: str, targets: Sequence[torch.Tensor]) -> None:
        self._recorder.mark(Backward(name, reason), targets, targets)


class _Hooks(dict[int, Any]):
    """A handle needs a dict that it can refer to weakly."""


def _save_for_backward(context: Any, *tensors: torch.Tensor) -> None:
    context.to_save = context.saved_originals = tensors


class _Context:
    """A function's `ctx`, with the very tensors that it saved. Autograd's copies are not traced."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.saved_tensors = self.saved_variables = getattr(node, "saved_originals", ())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)


def _like(x: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """Autograd sums a gradient down to its tensor's shape, and casts it to that type."""
    if gradient is None:
        return torch.zeros_like(x)
    return (gradient if x.is_complex() else gradient.real).sum_to_size(x.shape).to(x.dtype)
