"""Says what `accelerate` replaces in a function, what it leaves, and why."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from layerkit._core.tables import table
from layerkit._graph import sources
from layerkit._graph.equations import CautiousWalker
from layerkit._graph.graph import Node, Value, scan_parts
from layerkit._graph.views import as_array
from layerkit.acceleration import staging, state, torch_modules
from layerkit.acceleration.rewriting import Rewriter


class Row(NamedTuple):
    layer: str
    input: str
    place: str
    replaced: bool
    reason: str


class Report(tuple[Row, ...]):
    """A row for each costly part, in the order in which they run, and one for each fusion."""

    def __str__(self) -> str:
        rows = [(*row[:3], "replaced" if row.replaced else f"left: {row.reason}") for row in self]
        count = sum(row.replaced for row in self)
        total = f"{count} replaced, {len(self) - count} left."
        return "\n".join([table([("layer", "input", "place", "outcome"), *rows], "<<<<"), total])

    __repr__ = __str__


def report(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `accelerate(function)` does to this call on a CPU. Nothing is run or changed.

    Returns:
      A tuple that prints as a table. Each row has the fields `layer`, `input`, `place`, `replaced`
      and `reason`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> rows = report(nnx.Conv(1, 8, (3, 3), rngs=nnx.Rngs(0)), jnp.ones((2, 16, 16, 1)))
      >>> [(row.layer, row.input, row.replaced) for row in rows]
      [('convolution', 'float32[2,16,16,1]', True)]
    """
    if not callable(function):
        raise TypeError(
            f"report: function must be callable, got {type(function).__name__}. "
            "Pass the function first, and then its arguments."
        )
    torch_modules.refuse_module("report", function)
    # Outside this scope, a Keras model would keep the trace's values in its variables.
    stateless = getattr(sys.modules.get("keras"), "StatelessScope", contextlib.nullcontext)
    with stateless(), state.traced(function, args, kwargs) as call:
        graph = CautiousWalker("meaning", accelerated="original").graph(call.jaxpr)
    if staging.has_symbolic_shapes(graph):
        return Report([Row("all", "", "", False, "its shapes are symbolic")])
    rows: dict[Hashable, Row] = {}

    def note(node: Node, reason: str) -> None:
        if not (node.layer and node.layer.is_listed):
            return
        # A layer may be tried in several ways. Unless one of them ran, the first gives the reason.
        key = node.layer.kind, node.equations
        if key not in rows or not reason:
            rows[key] = Row(node.layer.kind, _input(node), _place(node), not reason, reason)

    rewriter = Rewriter(note)
    jax.make_jaxpr(lambda *a: list(map(as_array, rewriter.run(graph, a))))(*call.arrays)
    return Report(rows.values())


def _input(node: Node) -> str:
    """Its first operand, or for a loop the largest that it steps through."""
    operands = node.inputs[:1]
    if node.primitive.name == "scan":
        own = [Value(variable.aval) for variable in node.equations[0].invars]
        _, carries, sequences = scan_parts(node, own)
        operands = sequences or carries
    return str(max(operands, key=lambda value: math.prod(value.shape), default=""))


def _place(node: Node) -> str:
    line = sources.line(node)
    return "/".join(sources.scopes(node)) or (
        f"{os.path.basename(line[0])}:{line[1]}" if line else ""
    )
