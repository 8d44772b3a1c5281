"""PyTorch's own samples of its operations, from its OpInfo database, with hard values planted."""

import dataclasses
import functools
import random
import warnings
import zlib
from unittest import mock

import hypothesis
import torch
from torch.utils import _pytree as pytree

# How many samples an operation gets in each type, for each way of planting values.
_OF_A_FLOAT = {"plain": 2, "ties": 1, "nan": 1}
COUNTS = {
    torch.float32: {"plain": 6, "ties": 3, "nan": 2, "large": 1},
    torch.float16: _OF_A_FLOAT,
    torch.bfloat16: {"plain": 1, "nan": 1},
    torch.complex64: _OF_A_FLOAT,
    torch.int64: {"plain": 2},
    torch.uint8: {"plain": 2},
}
MOST_ENTRIES = 5000
# PyTorch leaves open what a factorisation makes of NaN, and ties make its matrices singular.
_FACTORISATIONS = ("linalg.", "cholesky", "logdet", "matrix_exp", "lu", "triangular_solve")
_NOT_FACTORISATIONS = ("norm", "cross", "diagonal", "vecdot", "multi_dot", "vander")

# In any other operand PyTorch's treatment of NaN is an accident of its algorithm, as when a sorted
# row holds one, or when a kernel's NaN meets the zeros of padding or does not.
_NAN_IN_FIRST_OPERAND = ("conv", "bucketize", "grid_sample")
# A factorisation or a Fourier transform spreads a NaN as its algorithm has it. The integer that NaN
# becomes depends on the CPU.
_NO_NAN = ("fft.", "searchsorted", "byte", "char", "short", "int", "long")


@functools.cache
def operations():
    """The database by name. Importing it changes settings that other tests rely on."""
    profile = hypothesis.settings.get_current_profile_name()
    with (
        mock.patch.object(torch.backends, "disable_global_flags"),
        warnings.catch_warnings(action="ignore"),
    ):
        from torch.testing._internal import common_methods_invocations as database
    hypothesis.settings.load_profile(profile)
    # It would hide from `Sample.run` that an operation draws random numbers.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in database.op_db if "jiterator" not in op.name}


def _of_tensors(function, leaves, structure):
    """The call as a function of its tensors. It holds little, as `from_torch` reads it all."""
    moving = {i: leaf.requires_grad for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)}
    others = [None if i in moving else leaf for i, leaf in enumerate(leaves)]

    def call(tensors):
        given = list(others)
        for (index, has_gradient), tensor in zip(moving.items(), tensors, strict=True):
            given[index] = tensor if has_gradient else tensor.detach()
        args, kwargs = pytree.tree_unflatten(given, structure)
        return list(filter(torch.is_tensor, pytree.tree_leaves(function(*args, **kwargs))))

    return call


@dataclasses.dataclass
class Sample:
    """One call, and what PyTorch makes of it."""

    op: object
    dtype: torch.dtype
    planting: str
    leaves: list
    structure: object

    def __post_init__(self):
        self.tensors = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]
        self.call = _of_tensors(self.op.op, self.leaves, self.structure)
        state = torch.get_rng_state()
        self.outputs, self.gradients = self.run()
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def __str__(self):
        def brief(leaf):
            is_tensor = torch.is_tensor(leaf)
            return f"{str(leaf.dtype)[6:]}{list(leaf.shape)}" if is_tensor else leaf

        args, kwargs = pytree.tree_unflatten(map(brief, self.leaves), self.structure)
        return f"{self.op.full_name}{args} {kwargs or ''} ({self.planting})".replace("'", "")

    def run(self, retype=lambda tensor: tensor):
        """The outputs, and the gradient of each tensor that asks for one."""
        tensors = [retype(t.detach()).requires_grad_(t.requires_grad) for t in self.tensors]
        outputs = self.call([t.clone() if t.requires_grad else t.detach().clone() for t in tensors])
        moving = {index: t for index, t in enumerate(tensors) if t.requires_grad}
        terms = [
            (y * torch.from_numpy(weights(y.shape, y.is_complex()))).sum().real
            for y in outputs
            if y.requires_grad
        ]
        gradients = {}
        if moving and terms:
            gradients = torch.autograd.grad(sum(terms), moving, materialize_grads=True)
        return [y.detach() for y in outputs], dict(gradients)


def weights(shape, is_complex):
    """The loss is the real part of the outputs' sum under these."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.complex64 if is_complex else torch.float32
    return torch.randn(tuple(shape), generator=generator, dtype=dtype).numpy()


def _planted(tensor, planting):
    """Whole numbers tie with each other, and lie on the kinks."""
    result = tensor.detach().clone(memory_format=torch.contiguous_format).resolve_conj()
    if result.is_floating_point() or result.is_complex():
        parts = torch.view_as_real(result) if result.is_complex() else result
        if planting == "ties" and parts.numel():
            parts.copy_((parts / max(parts.abs().max() / 2, 1)).round() + 0.0)
        elif planting == "large":
            parts.mul_(12)
        elif planting == "nan":
            result[torch.rand(result.shape) < 0.2] = torch.nan
    return result.requires_grad_(tensor.requires_grad and planting not in ("nan", "clean"))


def _is_ordinary(leaves):
    tensors = list(filter(torch.is_tensor, leaves))
    return all(t.layout == torch.strided and t.numel() <= MOST_ENTRIES for t in tensors)


def samples_of(name, seed=0, counts=COUNTS):
    """A seeded choice among the samples that PyTorch itself can run."""
    op = operations()[name]
    is_factorisation = name.startswith(_FACTORISATIONS) and not any(
        word in name for word in _NOT_FACTORISATIONS
    )
    is_first_only = any(word in name for word in _NAN_IN_FIRST_OPERAND)
    chooser = random.Random(zlib.crc32(name.encode()) + seed)
    for dtype in (dtype for dtype in counts if op.supports_dtype(dtype, "cpu")):
        torch.manual_seed(seed)
        has_gradient = dtype == torch.float32 and op.supports_autograd
        given = op.sample_inputs("cpu", dtype, requires_grad=has_gradient, set_seed=False)
        calls = [pytree.tree_flatten(((s.input, *s.args), s.kwargs)) for s in given]
        calls = [call for call in calls if _is_ordinary(call[0])]
        for planting, count in counts[dtype].items():
            if (is_factorisation and planting != "plain") or (
                planting == "nan" and name.startswith(_NO_NAN)
            ):
                continue
            # Only a tensor of several entries has room for ties.
            suited = [c for c in calls if planting == "plain" or _most_entries(c[0]) > 1]
            for leaves, structure in chooser.sample(suited, min(count, len(suited))):
                rest = "clean" if planting == "nan" and is_first_only else planting
                leaves = [
                    _planted(x, rest if index else planting) if torch.is_tensor(x) else x
                    for index, x in enumerate(leaves)
                ]
                try:
                    sample = Sample(op, dtype, planting, leaves, structure)
                except (RuntimeError, ValueError, IndexError):
                    continue
                if sample.outputs and _is_ordinary(sample.outputs):
                    yield sample


def _most_entries(leaves):
    return max((leaf.numel() for leaf in leaves if torch.is_tensor(leaf)), default=0)
