"""What a recognised layer is to the code that runs a graph."""

import dataclasses
from collections.abc import Callable, Sequence

from layerkit._graph.graph import Node, Value
from layerkit.acceleration.views import View


class DeclinedError(Exception):
    """A layer stays as it is. The message says why."""


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Another way to compute the output of `last`.

    Attributes:
      kind: what the report calls it, or None if it is a part of a layer that is listed anyway.
      subject: the equation that the report describes it by.
      run: maps views of `inputs` to one of the output. It may raise `DeclinedError`.
      covers: the other equations that it makes needless. They still run if something reads them.
    """

    kind: str | None
    subject: Node
    last: Node
    inputs: Sequence[Value]
    run: Callable[..., View]
    covers: Sequence[Node] = ()


def declined(kind: str, node: Node, reason: str) -> Replacement:
    def run() -> View:
        raise DeclinedError(reason)

    return Replacement(kind, node, node, (), run)
