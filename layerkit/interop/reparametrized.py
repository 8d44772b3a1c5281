"""Weights that PyTorch saves as several arrays, and computes anew at every call."""

import re
from collections.abc import Callable, Collection

import numpy as np
from flax import nnx

from layerkit.conv3d.modules import ConvTranspose3D
from layerkit.interop.entries import EntriesByKey, as_numpy
from layerkit.interop.layouts import walk


def _pruned(weight: np.ndarray, mask: np.ndarray, *, output_axis: int) -> np.ndarray | None:
    return weight * mask.astype(weight.dtype) if weight.shape == mask.shape else None


def _weight_norm(
    length: np.ndarray, direction: np.ndarray, *, output_axis: int
) -> np.ndarray | None:
    """`g·v / ‖v‖`. The norm runs over the axes along which `g` does not vary."""
    sizes = length.shape or (1,) * direction.ndim
    if len(sizes) != direction.ndim:
        return None
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    norm = np.sqrt(np.square(direction).sum(axes, keepdims=True))
    return direction * (length / norm) if norm.shape == sizes else None


def _spectral_norm(
    weight: np.ndarray, u: np.ndarray, v: np.ndarray, *, output_axis: int
) -> np.ndarray | None:
    """`W / (uᵀ W v)`. The axis of the rows is not saved, so PyTorch's default is tried first."""
    for axis in sorted(range(weight.ndim), key=lambda axis: axis != output_axis):
        matrix = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
        if matrix.shape == u.shape + v.shape:
            return weight / (u @ matrix @ v)
    return None


# The keys that stand for the weight `{}` of a module. Pruning is first, since it wraps the others.
_FORMS: dict[tuple[str, ...], Callable[..., np.ndarray | None]] = {
    ("{}_orig", "{}_mask"): _pruned,
    ("{}_g", "{}_v"): _weight_norm,
    ("parametrizations.{}.original0", "parametrizations.{}.original1"): _weight_norm,
    ("{}_orig", "{}_u", "{}_v"): _spectral_norm,
    (
        "parametrizations.{}.original",
        "parametrizations.{}.0._u",
        "parametrizations.{}.0._v",
    ): _spectral_norm,
}


def fold(entries: EntriesByKey, known: Collection[str], module: nnx.Module) -> None:
    """Replaces each such group of entries by one, unless the module holds the parts themselves."""
    transposed = {
        prefix
        for prefix, node in walk(module)
        if isinstance(node, ConvTranspose3D | nnx.ConvTranspose)
    }
    for form, compute in _FORMS.items():
        first = re.compile(r"(.*\.|)" + re.escape(form[0]).replace(r"\{\}", r"([^.]+)"))
        for match in list(filter(None, map(first.fullmatch, entries))):
            owner, name = match.groups()
            keys = [owner + part.format(name) for part in form]
            if not all(key in entries and key not in known for key in keys):
                continue
            stored, values = zip(*(next(iter(entries[key].items())) for key in keys), strict=True)
            weight = compute(*map(as_numpy, values), output_axis=int(owner in transposed))
            if weight is not None:
                for key in keys:
                    del entries[key]
                entries[owner + name][" and ".join(stored)] = weight
