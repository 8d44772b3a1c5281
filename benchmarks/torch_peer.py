"""PyTorch as a peer on volumes, in both of its memory formats."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.timing import Contender, jitted

FORMATS = {"PyTorch": torch.contiguous_format, "PyTorch channels-last": torch.channels_last_3d}

# Permutations from layerkit's layouts to PyTorch's.
VOLUME, KERNEL, VECTOR = (0, 4, 1, 2, 3), (4, 3, 0, 1, 2), (0,)


def normal(*shapes: Sequence[int], seed: int = 0) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def to_torch(array: Any, layout: Sequence[int], memory_format: torch.memory_format) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(array)).permute(*layout)
    return tensor.clone(memory_format=memory_format) if tensor.ndim == 5 else tensor


def from_torch(tensor: torch.Tensor, layout: Sequence[int]) -> np.ndarray:
    return tensor.detach().numpy().transpose(np.argsort(layout))


def jax_step(function: Callable[..., Any], inputs: Sequence[Any], cotangent: Any) -> Contender:
    """The output, and the gradient of every input."""

    def step(inputs: Sequence[Any], cotangent: Any) -> Any:
        output, pullback = jax.vjp(function, *inputs)
        return output, *pullback(cotangent)

    return jitted(step, inputs, cotangent)


def torch_steps(
    function: Callable[..., torch.Tensor],
    inputs: Sequence[Any],
    layouts: Sequence[Sequence[int]],
    cotangent: Any,
) -> dict[str, Contender]:
    """As `jax_step`, once for each memory format."""

    def contender(memory_format: torch.memory_format) -> Contender:
        tensors = [
            to_torch(array, layout, memory_format).requires_grad_()
            for array, layout in zip(inputs, layouts, strict=True)
        ]
        weights = to_torch(cotangent, VOLUME, memory_format)

        def run() -> tuple[torch.Tensor, ...]:
            output = function(*tensors)
            return output, *torch.autograd.grad(output, tensors, weights)

        return Contender(run, lambda results: list(map(from_torch, results, (VOLUME, *layouts))))

    return {name: contender(memory_format) for name, memory_format in FORMATS.items()}


def contenders(
    ours: Any, stock: Any, theirs: Any, inputs: Any, layouts: Any, counted: Any = 1
) -> Any:
    """Ours and the peers, for a `Row`: the same function in layerkit, stock JAX and PyTorch.

    Only the `counted` entries of the output have a gradient.
    """
    cotangent = counted * normal(jax.eval_shape(ours, *inputs).shape, seed=1)[0]
    peers = torch_steps(theirs, inputs, layouts, cotangent)
    return jax_step(ours, inputs, cotangent), peers | {"JAX": jax_step(stock, inputs, cotangent)}
