"""Where in the user's program an equation comes from."""

import os
import re
import sys
import sysconfig

from layerkit._graph.graph import Node
from layerkit._graph.tracing import ACCELERATED

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "jaxtyping", "haiku", "keras", "layerkit")
# `from_torch` runs each of PyTorch's operations in a scope that has this name and a number.
TORCH_OPERATION = "torch#"
# `einsum` opens a scope named for its subscripts, and Equinox one named for the module's class.
_UNSPECIFIC_SCOPE = re.compile(rf",|->|^eqx\.|^{ACCELERATED}$|^{TORCH_OPERATION}")


def line(node: Node) -> tuple[str, int] | None:
    """The user's innermost frame. A jitted library function has none, but its call has."""
    folders = tuple(
        folder + os.sep
        for name in _LIBRARIES
        for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    standard = sysconfig.get_path("stdlib")
    for equation in node.equations:
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            file = frame.file_name
            if not file.startswith((*folders, "<frozen")) and os.path.dirname(file) != standard:
                return file, frame.line_num
    return None


def scopes(node: Node) -> list[str]:
    """The name scopes around an equation, less those that do not tell one layer from another."""
    return [name for name in _all_scopes(node) if not _UNSPECIFIC_SCOPE.search(name)]


def torch_operation(node: Node) -> list[str]:
    """What tells the PyTorch operation that an equation is part of from the others, if any."""
    return [name for name in _all_scopes(node) if name.startswith(TORCH_OPERATION)]


def _all_scopes(node: Node) -> list[str]:
    return [
        scope.name
        for equation in reversed(node.equations)
        for scope in equation.source_info.name_stack.stack
        if type(scope).__name__ == "Scope"
    ]
