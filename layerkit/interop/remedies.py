"""Finds where a checkpoint that does not fit keeps its weights, and the call that reads them."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

# What `torch.compile` and `DataParallel` put into the keys of the module that they wrap.
_WRAPPERS = ("_orig_mod.", "module.")


def better_call(
    state_dict: Mapping[str, Any],
    known: Collection[str],
    prefix: str,
    rename: Callable[[str], str] | None,
) -> str | None:
    """Advice, if another entry or prefix has over twice as many of the module's keys."""
    found: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for entry, mapping in _mappings(state_dict, "state_dict"):
        for key in map(str, mapping):
            for start in [0, *(i + 1 for i, letter in enumerate(key) if letter == ".")]:
                for wrapper in ("",) if rename else ("", *_WRAPPERS):
                    own = key[start:].replace(wrapper, "")
                    # `rename` was written for other keys than these.
                    with contextlib.suppress(LookupError, ValueError, AttributeError):
                        found[entry, key[:start], wrapper] += (rename or str)(own) in known
    most = max(found.values(), default=0)
    if most <= 2 * found["state_dict", prefix, ""]:
        return None
    best = [call for call, count in found.items() if count == most]
    best = [call for call in best if not call[2]] or best[:1]
    calls = (
        f"load_torch(module, {entry}"
        + f", prefix={start!r}" * bool(start)
        + f", rename=lambda key: key.replace({wrapper!r}, '')" * bool(wrapper)
        + ", rename=rename" * bool(rename)
        + ")"
        for entry, start, wrapper in best[:3]
    )
    return f"Write {' or '.join(calls)}."


def _mappings(mapping: Mapping[str, Any], name: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield name, mapping
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _mappings(value, f"{name}[{key!r}]")


def for_unused(key: str) -> str:
    if "parametrizations." not in key:
        return ""
    return (
        ". A parametrization computes the weight from it: save the model after "
        "torch.nn.utils.parametrize.remove_parametrizations(layer, name)"
    )
