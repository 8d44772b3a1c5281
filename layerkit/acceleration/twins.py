"""Gives a model a twin: an object of a subclass, with the very same attributes.

Whatever is done to either of them later, such as `eval()`, is done to both.
"""

from typing import Any


def with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", attributes)
    return twin


def names_of(original: type) -> dict[str, Any]:
    """The members that let a subclass pass for the original, and that mark it as a twin's."""
    names = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    return names | {"_unaccelerated": None}


def is_twin_class(kind: type) -> bool:
    return "_unaccelerated" in vars(kind)
