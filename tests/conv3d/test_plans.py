"""Which plans the native convolutions choose, and that every plan they might choose is right."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from layerkit._core import native
from layerkit.conv3d.convolution import native as kernels
from layerkit.conv3d.convolution.checks import Options
from tests.conv3d.oracles import Conv, torch_output_and_gradients
from tests.support import assert_close

KERNELS = "conv", "conv_transpose", "conv_kernel_grad"
NO_PADS = ((0, 0),) * 3
DENSE = Conv(1, (32, 32, 32), 32, 32)


@pytest.fixture
def library(instruction_set):
    return native.load(instruction_set)


def spec_of(conv, precision=None):
    options = Options.check("test", *conv.options.values(), precision, "native")
    return options.spec(conv.size, conv.window, np.float32)


def plan(library, conv, of="conv", threads=2, precision=None):
    channels = {"inputs": conv.groups * conv.inputs, "outputs": conv.groups * conv.outputs}
    spec = spec_of(conv, precision)
    return kernels.plan(library, spec, of, batch=conv.batch, threads=threads, **channels)


def field(name, text):
    (value,) = re.findall(rf"\b{name}=(\S+)", text)
    return value


def run_all_three(library, conv, arrays=None):
    """Returns the output, and the gradients of `x` and the kernel. Each call compiles anew."""
    spec = spec_of(conv)

    def run(inputs, dy):
        x, kernel, bias = inputs
        return (
            kernels.conv(library, spec, x, kernel, bias),
            kernels.transpose(library, spec, dy, kernel, None),
            kernels.kernel_grad(library, spec, x, dy),
        )

    return jax.block_until_ready(jax.jit(run)(*(arrays or conv.arrays())))


@functools.cache
def torch_results(conv):
    y, (dx, dkernel, _) = torch_output_and_gradients(conv.torch, *conv.arrays())
    return y, dx, dkernel


CHOICES = {
    "dense": (DENSE, "winograd tile=4x4 taps=3x3 axes=HW weights=shared"),
    "spatial": (Conv(1, (1, 64, 64), 64, 64, (1, 3, 3)), "winograd tile=4x4 taps=3x3 axes=HW"),
    "sequence": (
        Conv(8, (1, 1, 512), 128, 128, (1, 1, 3), pads=((0, 0), (0, 0), (1, 1))),
        "winograd tile=1x6 taps=1x3 axes=HW",
    ),
    "one input": (Conv(1, (32, 32, 32), 1, 16), "direct lanes=outputs weights=shared"),
    "one output": (Conv(1, (32, 32, 32), 64, 1, (1, 1, 1), pads=NO_PADS), "direct lanes=inputs"),
    "depthwise": (Conv(1, (16, 16, 16), 1, 1, groups=48), "direct lanes=groups"),
    "more weights than voxels": (
        Conv(1, (2, 2, 2), 512, 512),
        "direct lanes=outputs weights=local",
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_kind_of_layer_gets_its_method(name, library):
    conv, choice = CHOICES[name]
    assert plan(library, conv).startswith(choice)


@pytest.mark.parametrize("of", KERNELS)
def test_highest_precision_goes_direct(of, library):
    assert plan(library, DENSE, of, precision="highest").startswith("direct")


def test_a_transpose_chooses_for_each_phase(library):
    lines = plan(library, Conv(1, (32, 32, 32), 64, 64, strides=(2, 2, 2)), "conv_transpose")
    *tiled, direct = lines.splitlines()
    assert tiled
    assert all(line.startswith("winograd") for line in tiled)
    assert len(tiled) + int(field("phases", direct)) == 8


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("of", KERNELS)
def test_threads_change_the_tasks_and_no_sum(of, precision, library):
    one, many = (plan(library, DENSE, of, threads, precision) for threads in (1, 64))
    assert int(field("tasks", many)) >= 64
    of_sums = r"^\w+|(?:lanes|tile|taps|axes|slices)=\S+"
    assert re.findall(of_sums, one) == re.findall(of_sums, many)


ODD = Conv(2, (7, 9, 10), 19, 35)
FORCED = {
    "direct lanes=outputs weights=shared": ODD,
    "direct lanes=outputs weights=local": Conv(1, (9, 14, 15), 19, 100),
    "direct lanes=inputs weights=shared": Conv(1, (5, 6, 7), 19, 100),
    "direct lanes=inputs weights=local": Conv(2, (7, 9, 10), 1, 1, groups=5),
    "direct lanes=groups weights=local": Conv(2, (7, 9, 10), 1, 1, groups=70),
    "winograd tile=4x4 taps=3x3 axes=HW weights=shared": ODD,
    "winograd tile=4x4 taps=3x3 axes=WH weights=local": Conv(3, (9, 14, 15), 16, 16),
    "winograd tile=3x3 taps=3x3 axes=DW": ODD,
    "winograd tile=2x2 taps=3x3 axes=DH": ODD,
    "winograd tile=4x4 taps=2x2 axes=WD": Conv(2, (9, 8, 11), 5, 18, strides=(2, 2, 2)),
    "winograd tile=3x3 taps=4x4": ODD,
    "winograd tile=2x2 taps=5x5": Conv(1, (6, 7, 8), 3, 5, (5, 4, 5), groups=2),
    "winograd tile=1x4 taps=1x3": Conv(2, (7, 9, 10), 19, 35, (3, 1, 2), dilation=(2, 1, 3)),
    "winograd tile=1x6 taps=1x3": Conv(2, (3, 4, 23), 19, 35, (3, 1, 3)),
    "winograd tile=1x5 taps=1x4": Conv(2, (3, 4, 23), 19, 35, (1, 1, 4)),
    "winograd tile=1x4 taps=1x5": Conv(2, (3, 4, 23), 19, 35, (2, 1, 5)),
    "winograd tile=1x2 taps=1x7": Conv(2, (3, 4, 23), 19, 35, (1, 2, 7)),
    "winograd tile=1x7 taps=1x2": Conv(2, (3, 4, 23), 19, 35, (1, 1, 2)),
    "winograd tile=1x2 taps=1x3": Conv(2, (7, 9, 10), 19, 35, (3, 1, 1)),
}
WINOGRAD = [words for words in FORCED if words.startswith("winograd")]


@pytest.mark.parametrize("words", FORCED)
def test_forced_plans_run_and_match_torch(words, library, monkeypatch, capfd):
    """The cost model would choose few of these, so no other test reaches them at such shapes."""
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", words)
    monkeypatch.setenv("LAYERKIT_DEBUG_PRINT_PLANS", "1")
    assert_close(run_all_three(library, FORCED[words]), torch_results(FORCED[words]))
    ran = dict(re.findall(r"^(conv\w*) .*:\n(.*)", capfd.readouterr().err, re.MULTILINE))
    assert ran["conv"].startswith(words)
    assert ran["conv_transpose"].startswith(words)
    assert ran["conv_kernel_grad"].startswith(words.split(" weights")[0])


@pytest.mark.parametrize(("inputs", "groups"), [(1, 1), (2, 2), (3, 1)])
def test_the_phases_of_few_channels_share_vectors(inputs, groups, library, monkeypatch):
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", "winograd tile=3x3 taps=4x4 axes=HW")
    pads = (1, 1), (3, 2), (2, 3)
    conv = Conv(2, (3, 15, 70), inputs, 19, (3, 7, 7), strides=(1, 2, 2), pads=pads, groups=groups)
    assert_close(run_all_three(library, conv), torch_results(conv))


@pytest.mark.parametrize("words", WINOGRAD)
def test_every_tile_keeps_a_flat_background_flat(words, library, monkeypatch):
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", words)
    conv = dataclasses.replace(FORCED[words], batch=1, size=(24, 24, 24), pads=NO_PADS)
    (x, kernel, bias), _ = conv.arrays()
    x[:] = x[0, 0, 0, 0]
    y = jax.jit(lambda x: kernels.conv(library, spec_of(conv), x, kernel, bias))(x)
    # The last tile along an axis may reach past the volume.
    whole_tiles = np.asarray(y)[0, :8, :8, :8]
    np.testing.assert_array_equal(whole_tiles - whole_tiles[0, 0, 0], 0)


@pytest.mark.parametrize(("words", "precision"), [("winograd", "highest"), ("tile=9x9", None)])
def test_a_plan_that_cannot_be_forced_lists_the_candidates(words, precision, monkeypatch):
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", words)
    with pytest.raises(Exception, match=f"(?s)forced words '{words}'.*direct lanes=outputs"):
        plan(native.load(), DENSE, precision=precision)


def test_there_is_no_plan_for_an_empty_batch():
    with pytest.raises(ValueError, match="batch=0"):
        plan(native.load(), Conv(0, (4, 4, 4), 8, 8))
