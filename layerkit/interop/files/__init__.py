"""A module from `from_torch` as one safetensors file, which opens without torch."""

import json
import os
import tempfile
from pathlib import Path

import safetensors.numpy
from flax import nnx

from layerkit.interop.files import contents
from layerkit.interop.files.encoding import UnknownOperationError
from layerkit.interop.modules import TorchModule

# Every later release must open each version.
_VERSION = 1
_VERSION_KEY, _CONTENTS_KEY = "layerkit.version", "layerkit.model"


def save(module: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Writes a module from `from_torch` or `load` into one file, which `load` opens without torch.

    The file has the weights under PyTorch's names, and a program for the module's present modes,
    for training and for eval mode. Each takes the arguments of the example, or of a later call,
    in every size for which PyTorch's export holds. Those exports take some seconds.

    Args:
      module: the module, with its weights as they are now.
      path: the file, which is replaced only once the new one is whole.

    Examples:
      >>> import numpy as np, torch
      >>> from layerkit.interop import from_torch
      >>> path = Path(tempfile.mkdtemp(), "model.safetensors")
      >>> save(from_torch(torch.nn.Conv1d(2, 4, 3), torch.zeros(2, 2, 8)), path)
      >>> load(path)(np.ones((3, 2, 20), np.float32)).shape
      (3, 4, 18)
    """
    if not isinstance(module, TorchModule):
        raise TypeError(
            f"save: module is a {type(module).__name__}. Pass what from_torch or load returned. "
            "Store any other Flax model with Orbax."
        )
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise FileNotFoundError(f"save: path is {path}. Name a file, in a folder that exists.")
    described, arrays = contents.describe(module)
    text = json.dumps(described, allow_nan=False, separators=(",", ":"))
    data = safetensors.numpy.save(arrays, {_VERSION_KEY: str(_VERSION), _CONTENTS_KEY: text})
    # A temporary file would be readable by its owner alone, unlike one in a temporary folder.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        with (new := Path(folder, target.name)).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            new.chmod(target.stat().st_mode)
        new.replace(target)


def load(path: str | os.PathLike[str]) -> nnx.Module:
    """The module that `save` wrote. It needs neither torch nor the model's code.

    The module has the modes that it was saved in, and can be frozen, explained, fine-tuned and
    saved again. Nothing in the file is run as code.

    Raises:
      ValueError: if the file is truncated, damaged, not from `save`, or from a newer layerkit.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"load: there is no file {path}. Pass one that save has written.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"load: {path} is truncated, or is no safetensors file ({error}). Copy it again, or "
            "write it with interop.save."
        ) from error
    try:
        return contents.build(os.fspath(path), json.loads(metadata[_CONTENTS_KEY]), arrays)
    except UnknownOperationError as error:
        raise ValueError(
            f"load: {path} uses {error}, which this release does not know. Upgrade layerkit."
        ) from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"load: {path} is damaged ({type(error).__name__}: {error}). Save it again."
        ) from error


def _check_version(path: object, version: str | None) -> None:
    if version is None:
        raise ValueError(
            f"load: {path} holds weights, but no program: interop.save has not written it. Convert "
            "the PyTorch model with from_torch, or fill a Flax model with load_torch."
        )
    if version != str(_VERSION):
        raise ValueError(
            f"load: {path} has version {version} of the format, and this release reads only up to "
            f"{_VERSION}. Upgrade layerkit."
        )
