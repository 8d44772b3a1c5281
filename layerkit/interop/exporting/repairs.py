"""Habits of PyTorch code that `torch.export` refuses, or would drop without a word."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from layerkit.interop.exporting.recorder import Recorder

_FOR_EACH = [
    getattr(torch, f"_foreach_{name}_") for name in ("add", "sub", "mul", "div", "lerp", "copy")
]


class SetData:
    """A mark's target takes the memory of its input, as after `target.data = input`."""


class TensorAttributes(torch.overrides.TorchFunctionMode):
    """Records what goes through `tensor.data`, `tensor.requires_grad` and `_foreach_`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute, is_set = getattr(func, "__self__", None), func.__name__ == "__set__"
        if attribute is torch.Tensor.data:
            return self._set_data(*args) if is_set else args[0].detach()
        if (is_set and attribute is torch.Tensor.requires_grad) or (
            func is torch.Tensor.requires_grad_
        ):
            tensor, wanted = args[0], (*args[1:], *(kwargs or {}).values(), True)[0]
            # The model takes its input for a leaf, but it gets a copy, whose flag is fixed.
            if not tensor.is_leaf:
                if not wanted:
                    tensor.detach_()
                return None if is_set else tensor
        if func in _FOR_EACH:
            return _for_each(func.__name__.removeprefix("_foreach_"), args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _set_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        old, new = ((tuple(x.shape), x.dtype) for x in (tensor, value))
        if old != new:
            raise NotImplementedError(
                f"it sets .data of a tensor of {old} to one of {new}. Keep its shape and type, or "
                "compute with the new tensor itself"
            )
        self._recorder.mark(SetData(), [tensor], [value])
        self._recorder.written.add(tensor.untyped_storage())


def _for_each(method: str, args: Any, kwargs: Any) -> Any:
    """A moving average updates a whole list of tensors in one call."""
    for index, tensor in enumerate(args[0]):
        own = (x[index] if isinstance(x, list | tuple) else x for x in args[1:])
        getattr(tensor, method)(*own, **kwargs)
    return args[0]


def prepare(module: nn.Module) -> None:
    """Call it inside the export, once the module holds the tensors that are traced."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            # It would notice the new weights in its forward, which then seems to change its state.
            layer._update_flat_weights()
        is_plain_norm = type(layer).forward is nn.BatchNorm1d.forward
        if is_plain_norm and layer.momentum is None and "forward" not in vars(layer):
            layer.forward = functools.partial(_cumulative_batch_norm, layer)


def _cumulative_batch_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """With `momentum=None` a batch norm reads its count in Python, which export cannot."""
    if not (norm.training and norm.track_running_stats):
        return nn.BatchNorm1d.forward(norm, x)
    mean, var = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    y = functional.batch_norm(x, mean, var, norm.weight, norm.bias, True, 1.0, norm.eps)
    count = norm.num_batches_tracked.add_(1)
    norm.running_mean.add_((mean - norm.running_mean) / count)
    norm.running_var.add_((var - norm.running_var) / count)
    return y
