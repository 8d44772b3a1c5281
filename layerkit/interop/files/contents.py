"""What a file holds: a module's tree, its weights and its programs, as JSON and as arrays."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerkit.interop import widths
from layerkit.interop.files.encoding import Encoder, as_type
from layerkit.interop.files.stored import Stored
from layerkit.interop.modules import Buffer, Frozen, Submodule, TorchModule, Unsaved, attach

_KINDS = {
    "parameter": nnx.Param,
    "frozen": Frozen,
    "statistic": nnx.BatchStat,
    "buffer": Buffer,
    "unsaved": Unsaved,
}
_FLAGS = "use_running_average", "deterministic"
# No name of PyTorch's starts with a dot.
_CONSTANT = ".constant."


def describe(module: TorchModule) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    exporter = module._exporter
    variables, modes = module._variables_and_modes()
    weights = {name: _value(name, variable) for name, variable in variables.items()}
    types = dict(zip(weights, exporter.types(weights), strict=True))
    encoder, calls = Encoder(), dict[str, Any]()
    for general in exporter.general_calls(modes, weights):
        data = encoder.general(general)
        calls.setdefault(json.dumps(data), data | {"modes": []})["modes"].append(general.modes)
    names = {id(variable): name for name, variable in variables.items()}
    stream = getattr(module, "rngs", None)
    contents = {
        "modules": list(_modules("", module, names, exporter)),
        "variables": [
            {"name": name, "kind": _kind(name, x), "shape": x.shape, "type": types[name].name}
            for name, x in variables.items()
        ],
        "aliases": exporter.aliases,
        "modes_of": exporter.modules,
        "stream": _stream(stream) if isinstance(stream, nnx.RngStream) else None,
        "calls": list(calls.values()),
    }
    arrays = {name: np.array(x, types[name], order="C") for name, x in weights.items()}
    arrays |= {f"{_CONSTANT}{i}": np.array(x, order="C") for i, x in enumerate(encoder.constants)}
    return contents, arrays


def _value(name: str, variable: nnx.Variable) -> Any:
    if isinstance(value := variable.get_value(), jax.ShapeDtypeStruct | jax.core.Tracer):
        raise ValueError(
            f"save: {name} has no value. Call it outside nnx.jit, on a module that is not abstract."
        )
    return value


def _kind(name: str, variable: nnx.Variable) -> str:
    for word, kind in _KINDS.items():
        if type(variable) is kind:
            return word
    raise TypeError(f"save: {name} is a {type(variable).__name__}. Give it the type that it had.")


def _modules(
    path: str, module: Submodule, names: Mapping[int, str], exporter: Any
) -> Iterator[Any]:
    members = vars(module)
    children = {name: x for name, x in members.items() if isinstance(x, Submodule)}
    held = {name: x for name, x in members.items() if isinstance(x, nnx.Variable)}
    added = [name for name, variable in held.items() if id(variable) not in names]
    added += [n for n, x in members.items() if isinstance(x, nnx.Module) and n not in children]
    if added:
        raise TypeError(f"save: {added[0]} was added to {path or 'the module'}. Store it apart.")
    yield {
        "path": path,
        "flags": {name: bool(members[name]) for name in _FLAGS if name in members},
        "variables": {name: names[id(variable)] for name, variable in held.items()},
        "settings": sorted(name for name in exporter.settings(path) if not name.startswith("_")),
    }
    for name, child in children.items():
        yield from _modules(f"{path}.{name}" if path else name, child, names, exporter)


def _stream(stream: nnx.RngStream) -> dict[str, Any]:
    key, count = stream.key.get_value(), stream.count.get_value()
    data = jax.random.key_data(key).tolist()
    return {"key": data, "generator": str(jax.random.key_impl(key)), "count": count.tolist()}


def build(name: str, contents: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> TorchModule:
    """It empties `arrays`, so that no weight is held twice for long."""
    variables = {}
    for each in contents["variables"]:
        dtype = jax.dtypes.canonicalize_dtype(as_type(each["type"]))
        value = widths.as_type(each["name"], arrays.pop(each["name"]), dtype)
        variables[each["name"]] = _KINDS[each["kind"]](jax.device_put(value))
    modules: dict[str, Any] = {}
    for each in contents["modules"]:
        path, flags = each["path"], each["flags"]
        training = next((not flag for flag in flags.values()), None)
        kind = Submodule if path else TorchModule
        modules[path] = kind(training=training, has_statistics="use_running_average" in flags)
        if path:
            owner, _, attribute = path.rpartition(".")
            attach(modules[owner], attribute, modules[path])
        for attribute, first in each["variables"].items():
            attach(modules[path], attribute, variables[first])
    model = modules[""]
    constants = {int(key.removeprefix(_CONSTANT)): array for key, array in arrays.items()}
    model._exporter = Stored(name, contents, constants)
    model._exporter.types({name: variable.get_value() for name, variable in variables.items()})
    if saved := contents["stream"]:
        data = jax.device_put(np.array(saved["key"], np.uint32))
        key = jax.random.wrap_key_data(data, impl=saved["generator"])
        attach(model, "rngs", nnx.RngStream(key, tag="dropout"))
        model.rngs.count.set_value(jax.device_put(np.array(saved["count"], np.uint32)))
    return model
