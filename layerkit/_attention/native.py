"""Attention as calls of the C++ kernels in `csrc/attention`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from layerkit._attention.definition import AttentionSpec, Operands
from layerkit._core.native import Library, Options, float_bits

Array = jax.Array

_KINDS = "add", "mask", "order"
# The backward pass is cut into about so many tasks, if the batch alone has fewer.
_ENOUGH_TASKS = 8
_FEWEST_QUERIES_IN_A_PART = 256


def forward(
    library: Library, spec: AttentionSpec, q: Array, k: Array, v: Array, operands: Operands
) -> Sequence[Array]:
    inputs = jax.tree.leaves((q, k, v, operands))
    results = [_floats(*q.shape[:-1], width) for width in (v.shape[-1], 2)]
    batch_axes = (_batch_axes(q, inputs), [0, 0]) if spec.token_axis else None
    return library.call(
        "attention", results, *inputs, options=_options(spec), batch_axes=batch_axes
    )


def backward(
    library: Library,
    described: tuple[AttentionSpec, tuple[int, ...]],
    inputs: Any,
    saved: Any,
    dy: Array,
) -> list[Array]:
    """The kernel gives several copies of each sum that its tasks share. Their number follows from
    the shapes, so the threads do not change the result.
    """
    (spec, wanted), (q, k, v, operands) = described, inputs
    biases, axis = [operands[index][0] for index in wanted], spec.token_axis
    batch = q.shape[:axis] + q.shape[axis + 1 : -1]
    shared = math.prod(n for i, n in enumerate(batch) if any(b.shape[i] == 1 for b in biases))
    tasks = -(-_ENOUGH_TASKS * shared // math.prod(batch))
    slices = min(tasks, shared)
    parts = 1 if biases else max(min(tasks, q.shape[axis] // _FEWEST_QUERIES_IN_A_PART), 1)

    results = [_floats(*q.shape)]
    results += [
        _floats(parts, *q.shape[:axis], x.shape[axis], *q.shape[axis + 1 : -1], x.shape[-1])
        for x in (k, v)
    ]
    results += [_floats(slices, *bias.shape) for bias in biases]
    arrays = jax.tree.leaves((inputs, saved, dy))
    of_biases = _batch_axes(q, biases, along=1)
    batch_axes = (_batch_axes(q, arrays), [0, 1, 1, *of_biases]) if axis else None
    options = {**_options(spec), "wanted": [i in wanted for i in range(len(spec.of_scores))]}
    dq, *copies = library.call(
        "attention_backward", results, *arrays, options=options, batch_axes=batch_axes
    )
    return [dq, *map(_summed_like, copies, (k, v, *biases))]


def _summed_like(copies: Array, x: Array) -> Array:
    axes = [1 + axis for axis, size in enumerate(x.shape) if size == 1]
    return copies.sum((0, *axes)).reshape(x.shape)


def _batch_axes(q: Array, arrays: Sequence[Array], along: int = 0) -> list[int | None]:
    return [along if len(array) == len(q) else None for array in arrays]


def _options(spec: AttentionSpec) -> Options:
    edits = *spec.of_scores, *spec.of_weights
    return {
        "token_axis": spec.token_axis,
        "edits": [_KINDS.index(edit.kind) for edit in edits],
        "fills": float_bits(*(edit.fill for edit in edits)),
        "score_edits": len(spec.of_scores),
    }


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)
