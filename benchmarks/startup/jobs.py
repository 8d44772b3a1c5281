"""What is timed, each in a new process. A job imports only what a user's program would.

It yields a label after each stage, and the process prints the clock and its peak of memory there.
"""

import json
import pathlib
import re
import runpy
import sys
import time

import numpy as np

SCANS = (96, 96, 96), (80, 96, 104), (104, 88, 96), (88, 112, 80), (96, 104, 88)
BRAIN_EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "extract_brain.py"


def _noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def _segresnet():
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3).eval()


def _masks(segment):
    for count, size in enumerate(SCANS, 1):
        np.asarray(segment(_noise(1, 4, *size))).argmax(1)
        yield f"mask {count}"


def save_segresnet(path):
    from layerkit.interop import from_torch, save

    model = from_torch(_segresnet(), _noise(1, 4, *SCANS[0]))
    yield "converted"
    save(model, path)
    yield "saved"


def segment_in_layerkit(path):
    from layerkit.interop import load

    yield from _masks(load(path))


def segment_in_pytorch(path, memory_format):
    import torch
    from safetensors.torch import load_file

    net, layout = _segresnet(), {"memory_format": getattr(torch, memory_format)}
    net.load_state_dict(load_file(path))
    net.to(**layout)
    with torch.inference_mode():
        yield from _masks(lambda x: net(torch.from_numpy(x).to(**layout)))


def extract_brain(*options):
    sys.argv[1:] = options
    runpy.run_path(str(BRAIN_EXAMPLE), run_name="__main__")
    yield "mask"


def convert_recurrent(kind, steps):
    import torch

    from layerkit.interop import from_torch

    net, x = getattr(torch.nn, kind)(32, 64, batch_first=True), _noise(4, int(steps), 32)
    yield "ready"
    from_torch(net, x)(x)[0].block_until_ready()
    yield "result"


def convert_network(name, mode):
    import jax
    from flax import nnx

    from benchmarks.networks.catalogue import NETWORKS
    from layerkit.interop import from_torch

    ((network, (shape, width)),) = ((each, each.full) for each in NETWORKS if each.name == name)
    net = network.in_torch(shape if network.fixes_size else shape[1], width)
    x = _noise(*shape)
    yield "ready"
    model = from_torch(net.train(mode == "training"), x)
    if mode == "training":
        jax.block_until_ready(nnx.jit(nnx.grad(lambda model, x: model(x).sum()))(model, x))
        yield "first"
        return
    model(x).block_until_ready()
    yield "first"
    model(_noise(shape[0] + 1, *shape[1:])).block_until_ready()
    yield "second"


def construct(library):
    import jax
    from flax import nnx

    import layerkit

    rngs = nnx.Rngs(0)
    yield "ready"
    if library == "layerkit":
        layers = [
            layerkit.Conv3D(1, 8, 3, rngs=rngs),
            layerkit.BatchNorm(8, rngs=rngs),
            layerkit.LSTM(8, 16, rngs=rngs),
            layerkit.NTM(16, 32, rngs=rngs),
        ]
    else:
        layers = [
            nnx.Conv(1, 8, (3, 3, 3), rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.RNN(nnx.OptimizedLSTMCell(8, 16, rngs=rngs)),
        ]
    jax.block_until_ready(nnx.state(nnx.List(layers)))
    yield "made"


def many_shapes(path):
    from layerkit.interop import load

    model = load(path)
    for count in range(1, 1001):
        model(_noise(1, 2, 8 + count)).block_until_ready()
        if count % 250 == 0:
            yield f"{count:,}"


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    stages = {}
    for label in globals()[job](*arguments):
        # Unlike `getrusage`, this leaves out the memory of the process that started this one.
        peak = re.findall(r"VmHWM:\s*(\d+) kB", pathlib.Path("/proc/self/status").read_text())
        stages[label] = time.time(), int(peak[0]) / 2**10
    print(json.dumps(stages))
