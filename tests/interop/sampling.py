"""Converts many samples as one model, and judges each result by PyTorch's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from layerkit.interop import from_torch
from tests.interop.samples import weights

# As a share of an entry's own size, and of the array's largest.
TOLERANCES = {"float16": (4e-3, 1e-3), "bfloat16": (3e-2, 8e-3)}
FULL_PRECISION = (1e-4, 2e-5)
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_WIDER |= {torch.float16: torch.float32, torch.bfloat16: torch.float32}


class _Call(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.call = sample.call

    def forward(self, tensors):
        return self.call(tensors)


class _SideBySide(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = torch.nn.ModuleList(map(_Call, samples))

    def train(self, mode=True):
        # This spares `from_torch` its second export, in eval mode.
        assert mode
        return self

    def forward(self, inputs):
        outputs = []
        for index, (call, tensors) in enumerate(zip(self.samples, inputs, strict=True)):
            try:
                outputs.append(call(tensors))
            except Exception as error:
                raise RuntimeError(f"samples.{index} {error}") from error
        return outputs


def as_numpy(tensor):
    tensor = tensor.detach().clone().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(jnp.bfloat16)
    return (tensor.cfloat() if tensor.dtype == torch.complex32 else tensor).numpy()


def _converted(samples):
    """Each sample's outputs and gradients, from one export and one compilation."""
    model = from_torch(_SideBySide(samples), [[t.detach() for t in s.tensors] for s in samples])
    inputs = [list(map(as_numpy, sample.tensors)) for sample in samples]

    def loss(moving, inputs):
        pairs = zip(moving, inputs, strict=True)
        outputs = nnx.clone(model)(
            [list((dict(enumerate(fixed)) | own).values()) for own, fixed in pairs]
        )
        terms = [
            (y * weights(y.shape, jnp.iscomplexobj(y))).real.ravel()
            for own, results in zip(moving, outputs, strict=True)
            for y in results
            if own and jnp.issubdtype(y.dtype, jnp.inexact)
        ]
        return jnp.concatenate([jnp.zeros(1), *terms]).sum(), outputs

    moving = [{i: own[i] for i in s.gradients} for s, own in zip(samples, inputs, strict=True)]
    gradients, outputs = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(moving, inputs))
    return list(zip(outputs, gradients, strict=True))


def outcomes(samples):
    """Yields each sample with its outputs and gradients, or with the error that it causes."""
    if not samples:
        return
    try:
        results = _converted(samples)
    except Exception as error:
        named = {int(index) for index in re.findall(r"samples\.(\d+)", str(error))}
        if named or len(samples) == 1:
            yield from ((samples[index], error) for index in named or [0])
            yield from outcomes([s for i, s in enumerate(samples) if i not in (named or [0])])
        else:
            yield from outcomes(samples[: len(samples) // 2])
            yield from outcomes(samples[len(samples) // 2 :])
    else:
        yield from zip(samples, results, strict=True)


def is_refusal(error):
    return "from_torch: " in str(error)


def _agreeing(ours, theirs, tolerances, least_scale, slack=0.0):
    if theirs.dtype.kind in "biu":
        return ours == theirs
    ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    relative, absolute = tolerances
    absolute = absolute * max(largest, least_scale) + slack
    return np.isclose(ours, theirs, relative, absolute, equal_nan=True)


def _is_left_open(sample, name):
    """Whether PyTorch promises nothing about an output or a gradient."""
    op, planting = sample.op.name, sample.planting
    has_ties = planting in ("ties", "nan") or not sample.dtype.is_floating_point
    return (
        sample.is_random
        or "empty" in op
        # Which of several equal entries is named, or of several NaNs in a window.
        or (op in ("topk", "kthvalue") and has_ties and name != "output 0")
        or ("max_pool" in op and planting == "nan" and (name == "output 1" or "backward" in op))
        # At a pole it gives the rounding error of a sine, where we give infinity.
        or (op == "digamma" and planting == "ties" and "gradient" in name)
        # It casts minus infinity to an integer.
        or (op == "masked.logsumexp" and not sample.outputs[0].is_floating_point())
    )


def fault(sample, outputs, gradients):
    """Says how a result differs from PyTorch's, if it does.

    An entry may instead match what PyTorch gives in a wider type, with twice PyTorch's own error
    against that to spare. A gradient is free where PyTorch's is not finite.
    """
    expected = list(map(as_numpy, sample.outputs))
    ours, theirs = (
        [(y.shape, jax.dtypes.canonicalize_dtype(y.dtype).name) for y in each]
        for each in (outputs, expected)
    )
    if ours != theirs:
        return f"gives {ours} for {theirs}"
    names = [f"output {i}" for i in range(len(outputs))] + [f"gradient {i}" for i in gradients]
    actual = [*outputs, *gradients.values()]
    expected += [as_numpy(sample.gradients[index]) for index in gradients]
    for index, (name, ours, theirs) in enumerate(zip(names, actual, expected, strict=True)):
        if _is_left_open(sample, name):
            continue
        if theirs.dtype.kind in "fc":
            # Without `jax_enable_x64`, float64 becomes float32.
            theirs = theirs.astype(ours.dtype)
        narrowest = min(theirs.dtype.name, str(sample.dtype)[6:], key=lambda n: "16" not in n)
        tolerances = TOLERANCES.get(narrowest, FULL_PRECISION)
        # A gradient that cancels keeps the rounding of the loss's weights, which are near 1.
        least_scale = 1 if "gradient" in name else 0.1
        with np.errstate(all="ignore"):
            agrees = np.array(_agreeing(ours, theirs, tolerances, least_scale))
            if "gradient" in name:
                agrees |= ~np.isfinite(theirs)
            if not agrees.all() and (wide := _in_wider_types(sample, gradients)):
                exact = wide[index].astype(theirs.dtype)
                own_error = np.abs(theirs.astype(complex) - exact.astype(complex))
                slack = own_error[np.isfinite(own_error)].max(initial=0)
                agrees |= _agreeing(ours, exact, tolerances, least_scale, 2 * slack)
        if not agrees.all():
            wrong = f"{(~agrees).sum()} of {agrees.size}"
            return f"{name}, {wrong}: {ours[~agrees][:3]} for {theirs[~agrees][:3]}"
    return None


def _in_wider_types(sample, positions):
    try:
        outputs, gradients = sample.run(lambda t: t.to(_WIDER.get(t.dtype, t.dtype)))
    except RuntimeError:
        return None
    return list(map(as_numpy, [*outputs, *(gradients[index] for index in positions)]))
