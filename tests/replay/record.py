"""A pytest plugin that saves each call of a native kernel, with its results, for `replay.cc`.

The tests check those results against independent ones. Replaying the calls then checks builds
that cannot run inside Python: those with sanitizers, and those for another CPU.

A file holds one line of text, then the bytes of each array. The line gives the kernel, the options,
the inputs and the results, each list after its length. An option is its name, and then a quoted
string or a list of integers. An array is a letter from `KINDS` or else `x`, its bytes for each
entry, and its shape.
"""

import hashlib
import pathlib

import jax
import numpy as np

from layerkit._core import native

MOST_BYTES = 4 << 20
KINDS = {"float32": "f", "bfloat16": "b", "float16": "h"}


def pytest_addoption(parser):
    parser.addoption("--record-to", type=pathlib.Path, required=True)


def counted(items):
    return " ".join(map(str, [len(items), *items]))


def describe(arrays):
    kinds = [KINDS.get(array.dtype.name, "x") for array in arrays]
    return counted(
        [f"{k} {a.itemsize} {counted(a.shape)}" for k, a in zip(kinds, arrays, strict=True)]
    )


def describe_option(name, value):
    text = f'"{value}"' if isinstance(value, str) else counted(np.array(value, np.int64, ndmin=1))
    return f"{name} {text}"


def pytest_configure(config):
    folder, call = config.getoption("record_to"), native.Library.call
    folder.mkdir(parents=True, exist_ok=True)

    def recorded(library, kernel, types, *inputs, options=None, **rest):
        def save(inputs, results):
            inputs, results = jax.tree.map(np.asarray, (inputs, results))
            arrays = [*inputs, *results]
            if any(each.size for each in results) and sum(a.nbytes for a in arrays) <= MOST_BYTES:
                settings = counted([describe_option(*each) for each in (options or {}).items()])
                line = f"{kernel} {settings} {describe(inputs)} {describe(results)}\n".encode()
                path = folder / f"{kernel}-{hashlib.sha1(line).hexdigest()[:12]}.call"
                path.write_bytes(line + b"".join(array.tobytes() for array in arrays))
            return results

        results = list(call(library, kernel, types, *inputs, options=options, **rest))
        # Plans differ between instruction sets, and so do packed weights.
        if kernel == "conv_plan" or "kept_for_samples" in (options or {}):
            return results
        return jax.pure_callback(save, list(types), inputs, results, vmap_method="sequential")

    native.Library.call = recorded
