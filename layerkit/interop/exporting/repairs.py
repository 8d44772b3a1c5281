"""Habits of PyTorch code that `torch.export` refuses, or would drop without a word."""

import functools
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointFunction


class DataAsDetach(torch.overrides.TorchFunctionMode):
    """Records what goes through `tensor.data`, as in EEGNet's limit on its weights' norm."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not torch.Tensor.data:
            return func(*args, **(kwargs or {}))
        if func.__name__ == "__get__":
            return args[0].detach()
        args[0].detach().copy_(args[1].detach())
        return None


def without_reentrant_checkpoints() -> Any:
    """Such a checkpoint runs its part under `no_grad`, which would leave that without gradients."""
    return mock.patch.object(CheckpointFunction, "apply", lambda part, _, *args: part(*args))


def average_without_reading_counts(module: nn.Module) -> None:
    """A batch norm with `momentum=None` reads its count in Python, which export cannot."""
    for norm in module.modules():
        is_plain = type(norm).forward is nn.BatchNorm1d.forward
        if is_plain and norm.momentum is None and norm.training and norm.track_running_stats:
            norm.forward = functools.partial(_cumulative_batch_norm, norm)


def _cumulative_batch_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    mean, var = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    y = functional.batch_norm(x, mean, var, norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    norm.running_mean.add_((mean - norm.running_mean) / count)
    norm.running_var.add_((var - norm.running_var) / count)
    return y


def custom_gradients(outputs: Iterable[torch.Tensor]) -> set[str]:
    """The `autograd.Function`s behind some tensors. Export keeps their forward only."""
    pending = [output.grad_fn for output in outputs]
    seen: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    functions = (node._forward_cls for node in seen if hasattr(node, "_forward_cls"))
    return {each.__name__ for each in functions if not each.__module__.startswith("torch.")}
