"""Turns a PyTorch model into an NNX module."""

from typing import Any

from flax import nnx

from layerkit.interop.modules import TorchModule


def from_torch(
    source: Any, /, *example_inputs: Any, rngs: nnx.Rngs | None = None, **example_keywords: Any
) -> TorchModule:
    """An NNX module that computes what a PyTorch model does, on layerkit's kernels.

    The module takes and returns what `source` does, in PyTorch's layout, with JAX or NumPy arrays
    for tensors. Its variables have PyTorch's names and shapes: parameters are `nnx.Param`, or
    `Frozen` if PyTorch would not train them, and running statistics `nnx.BatchStat`. It starts in
    the source's mode, and obeys `train()` and `eval()`. A new shape may need a new export, and so
    torch. `save` writes a file that does without.

    Args:
      source: a `torch.nn.Module`, a TorchScript module or an `ExportedProgram`. It is left
        unchanged, and the module does not follow later changes to it.
      *example_inputs: the arguments of one call, as tensors or arrays. Their values play no part.
        An `ExportedProgram` needs none, if it holds its own.
      rngs: seeds the module's `dropout` stream, which it has if the source draws random numbers.
        By default `nnx.Rngs(0)`.
      **example_keywords: the keyword arguments of that call.

    Raises:
      NotImplementedError: lists every operation that has no translation, with its module's path.
      ValueError: if PyTorch cannot export the source for these inputs, or if its calls depend on
        state or random numbers in Python.

    Examples:
      >>> import torch
      >>> net = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 3), torch.nn.ReLU())
      >>> model = from_torch(net, torch.zeros(1, 1, 8, 8, 8))
      >>> model(torch.ones(2, 1, 6, 6, 6).numpy()).shape
      (2, 4, 4, 4, 4)
      >>> model[0].weight.shape
      (4, 1, 3, 3, 3)
    """
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"from_torch: rngs is {rngs!r}. Pass nnx.Rngs(seed).")
    # It imports torch, which the rest of layerkit does without.
    from layerkit.interop.exporting.building import build

    return build(source, example_inputs, example_keywords, rngs)
