"""A PyTorch model as contenders: in PyTorch itself, in ONNX Runtime and in OpenVINO."""

import copy
import functools
import io
import os
import sys
import warnings

import torch

from benchmarks.networks.results import Results
from benchmarks.timing import Contender

# By the input's rank. PyTorch has no such format for signals.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def contenders(model, x, weights, *, without=()):
    """Those that train if there are `weights` for the output, and otherwise those that infer."""
    found = builders(model, x, weights)
    return {name: build() for name, build in found.items() if not name.startswith(without)}


def builders(model, x, weights):
    formats = {"PyTorch": torch.contiguous_format}
    if x.ndim in CHANNELS_LAST:
        formats["PyTorch channels-last"] = CHANNELS_LAST[x.ndim]
    found = {
        name: functools.partial(in_pytorch, model, x, weights, memory_format)
        for name, memory_format in formats.items()
    }
    if weights is None:
        exported = functools.cache(lambda: _export(model, x))
        found["ONNX Runtime"] = lambda: _onnx_runtime(exported(), x)
        found["OpenVINO"] = lambda: _openvino(exported(), x)
    return found


def in_pytorch(model, x, weights, memory_format=torch.contiguous_format, *, backend=None):
    def tensor(array):
        value = torch.tensor(array)
        return value.clone(memory_format=memory_format) if value.ndim > 2 else value

    model = copy.deepcopy(model).to(memory_format=memory_format).train(weights is not None)
    call = torch.compile(model, backend=backend) if backend else model
    x = tensor(x)
    if weights is None:
        return Contender(torch.inference_mode()(lambda: call(x)), lambda y: Results(y.numpy()))
    weights, parameters = tensor(weights), dict(model.named_parameters())

    def step():
        output = call(x)
        loss = (output * weights).sum()
        return output, torch.autograd.grad(loss, parameters.values(), materialize_grads=True)

    def results(value):
        output, gradients = value
        state = dict(zip(parameters, gradients, strict=True))
        state |= {key: each for key, each in model.named_buffers() if each.is_floating_point()}
        arrays = {key: each.detach().numpy() for key, each in state.items()}
        return Results(output.detach().numpy(), arrays)

    return Contender(step, results)


def _export(model, x):
    """To ONNX. From opset 20, GELU is one operation."""
    file, model = io.BytesIO(), copy.deepcopy(model).eval()
    options = {"input_names": ["x"], "opset_version": 20, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.tensor(x),), file, **options)
    return file.getvalue()


def _onnx_runtime(exported, x):
    # It sends telemetry from its start, unless this is set before.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads may spin during a run, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    return Contender(lambda: session.run(None, {"x": x})[0], Results)


def _openvino(exported, x):
    # Importing OpenVINO sends telemetry, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(core.read_model(exported), "CPU", options).create_infer_request()
    return Contender(lambda: request.infer(x, share_inputs=True, share_outputs=True)[0], Results)
