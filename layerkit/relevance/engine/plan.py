"""What grouping makes of a graph: a plan, which lists its layers from input to output."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax

from layerkit._graph.graph import Graph, Node, Value
from layerkit.relevance.engine.folding import FoldedLayer
from layerkit.relevance.engine.forward import Values

Backward = Callable[[Values, Sequence[jax.Array]], Sequence[jax.Array]]


@dataclasses.dataclass(eq=False)
class Layer:
    """Equations that relevance crosses in one step.

    Attributes:
      kind: what the account calls it, or None if it only moves data and is not listed there.
      rule: the name of its treatment.
      backward: maps the relevance at `outputs` to that at `inputs`.
      node: its last equation.
      folded: for a weighted layer, its product and what folds into it.
      conserves: it never absorbs anything, so the account need not show rounding errors for it.
      view: the reshapes and transposes that bring its output to the layout that users know.
      refusal: what to raise if relevance has to cross it, since it has no rule.
    """

    kind: str | None
    rule: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    backward: Backward
    node: Node | None
    folded: FoldedLayer | None = None
    conserves: bool = False
    name: str = ""
    view: tuple[Node, ...] = ()
    refusal: ValueError | None = None

    @property
    def result(self) -> Value:
        """Its output as users know it."""
        return self.view[-1].output if self.view else self.outputs[0]


@dataclasses.dataclass(eq=False)
class Block:
    """A `scan` or a `cond`.

    Attributes:
      plans: one for the body, or for each branch.
      entries: the positions of the node's outputs that relevance arrives at.
      exits: the positions of the inputs that it leaves by.
    """

    node: Node
    plans: list["Plan"]
    entries: list[int]
    exits: list[int]

    @property
    def inputs(self) -> list[Value]:
        return [self.node.inputs[index] for index in self.exits]

    @property
    def outputs(self) -> list[Value]:
        return [self.node.outputs[index] for index in self.entries]


@dataclasses.dataclass(eq=False)
class Plan:
    """The way through a graph, for relevance that starts at `outputs` and reaches `reached`."""

    graph: Graph
    outputs: list[Value]
    steps: list[Layer | Block]
    reached: set[Value]

    def layers(self) -> Iterator[Layer]:
        """The layers that the account lists, in its order."""
        for step in self.steps:
            if isinstance(step, Block):
                for plan in step.plans:
                    yield from plan.layers()
            elif step.kind:
                yield step

    def refusal(self) -> ValueError | None:
        """That of the step nearest the output which has no rule."""
        for step in reversed(self.steps):
            found = map(Plan.refusal, step.plans) if isinstance(step, Block) else [step.refusal]
            if refusal := next(filter(None, found), None):
                return refusal
        return None
