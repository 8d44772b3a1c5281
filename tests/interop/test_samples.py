"""Each of PyTorch's own samples gives PyTorch's result, or an error from layerkit."""

import logging
import pathlib
import random
from unittest import mock

import jax
import pytest

from layerkit.interop import from_torch
from layerkit.interop.aten import table

pytest.importorskip("torch")

from tests.interop import samples, sampling, test_operations

pytestmark = pytest.mark.filterwarnings("ignore")

SLICE = 12


def allowed_refusals():
    lines = pathlib.Path(__file__).with_name("refusals.txt").read_text().splitlines()
    return dict(line.split() for line in lines if not line.startswith("#"))


def faults_of(name, allowed):
    faults, refusals = [], []
    # pytest listens to this log, and PyTorch then describes every tensor that it traces.
    with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        outcomes = list(sampling.outcomes(list(samples.samples_of(name))))
    for sample, outcome in outcomes:
        if not isinstance(outcome, Exception):
            faults += [f"{sample}: {fault}"] if (fault := sampling.fault(sample, *outcome)) else []
        elif sampling.is_refusal(outcome):
            refusals.append(f"{sample}: {outcome}")
        else:
            faults.append(f"{sample}: {outcome!r}")
    if allowed != "all" and len(refusals) > int(allowed):
        faults.append(f"{name} has {len(refusals)} refusals, and had {allowed}: {refusals[0]}")
    return faults


def test_a_slice_of_the_operations():
    allowed = allowed_refusals()
    names = [name for name in samples.operations() if allowed.get(name) != "all"]
    chosen = random.Random(0).sample(names, SLICE)
    faults = [fault for name in chosen for fault in faults_of(name, allowed.get(name, 0))]
    assert not faults, "\n".join(faults)


def test_a_wrong_translation_is_found(monkeypatch):
    """JAX's own absolute value has the same values, and a slope of one at zero."""
    monkeypatch.setitem(table._TABLE, "abs", table.Translation("abs", lambda x: jax.numpy.abs(x)))
    assert any("gradient" in fault for fault in faults_of("abs", 0))
    monkeypatch.setitem(table._TABLE, "abs", table.Translation("abs", lambda x: x.ravel()[:0]))
    assert any("refusals" in fault for fault in faults_of("abs", 0))


def trace_the_other_tests():
    """`test_operations.py` compares these with PyTorch."""
    for subject in test_operations.SUBJECTS:
        net, inputs, _ = test_operations.model_of(subject)
        trace(from_torch(net, *inputs), inputs)
    for subject in test_operations.IN_CORE_ATEN:
        net, inputs, _ = test_operations.model_of(subject, test_operations.NOT_IN_CORE_ATEN)
        trace(from_torch(test_operations.in_core_aten(net, inputs)), inputs)


def trace(model, inputs):
    jax.eval_shape(lambda model: model(*inputs), model)


@pytest.mark.slow
def test_every_operation_and_every_entry_of_the_table(monkeypatch):
    """It is one test, because only a single process can tell what no sample reaches."""
    reached, apply = set(), table.Translation.apply

    def recording(translation, *args, **kwargs):
        reached.add(translation.name)
        return apply(translation, *args, **kwargs)

    monkeypatch.setattr(table.Translation, "apply", recording)
    allowed, faults = allowed_refusals(), []
    for index, name in enumerate(samples.operations()):
        faults += faults_of(name, allowed.get(name, 0))
        if index % 20 == 0:
            jax.clear_caches()
    trace_the_other_tests()
    if unreached := sorted(table._TABLE.keys() - reached):
        faults.append(f"Nothing reaches {unreached}")
    assert not faults, "\n".join(faults)
