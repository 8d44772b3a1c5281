"""Finds out whether what a call changes in Python bears on later calls.

Many models keep a table of positions, or their last attention weights. So a change alone proves
nothing. The source is called several times in one trace, and must compute the same each time.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from layerkit.interop.exporting.draws import noting_draws, unknown_draws
from layerkit.interop.exporting.fingerprints import Fingerprints
from layerkit.interop.exporting.python_state import Snapshot
from layerkit.interop.exporting.tracing import Trace
from layerkit.interop.exporting.unknowns import Branches, Unknown

_MOST_NAMES = 4
# A source with more ways through its branches on unknown values is refused.
_MOST_RUNS = 8
STAY_IN_PYTORCH = "Or use torch.compile(source, backend='layerkit'), which runs Python as it is."


def draws_in_python(origin: str) -> str:
    return (
        f"the source draws random numbers from {origin}, and every call would get the same ones. "
        f"Draw them with torch.rand or its like, and choose with torch.where. {STAY_IN_PYTORCH}"
    )


def keeps_state(paths: Sequence[str], consequence: str) -> str:
    names = ", ".join(paths[:_MOST_NAMES]) + ", ..." * (len(paths) > _MOST_NAMES)
    return (
        f"the source's forward changes {names}, and {consequence}. Only parameters and buffers "
        "are carried from call to call. Keep that state in a buffer that holds a tensor from the "
        "start, or pass it in and return it. If it is set only once, call the source before you "
        f"convert it. If it is a cache, empty it first. {STAY_IN_PYTORCH}"
    )


@dataclasses.dataclass
class Findings:
    """What a rehearsal shows.

    Attributes:
      tables: the weights whose values after a call do not vary with its inputs.
      activations: the paths at which a call leaves a tensor that does.
      refusal: why one graph cannot stand for every call, if it cannot.
    """

    tables: set[str]
    activations: set[str]
    refusal: str | None = None


class Rehearsal:
    """`changing` names the weights that differ from call to call, `paths` what Python changes."""

    def __init__(self, trace: Trace, changing: Collection[str], paths: Sequence[str]) -> None:
        self._trace, self._modes, self._paths = trace, trace.signature.modes, paths
        self._fingerprints = Fingerprints(trace.recorder, changing)
        self._weight_names = list(trace.weights())

    def findings(self, libraries: Sequence[str]) -> Findings:
        """`libraries` are those that the call may draw random numbers from."""
        before = self._trace.snapshot(id)
        try:
            with noting_draws():
                return self._findings(libraries)
        finally:
            before.restore(self._trace.snapshot(id))

    def _findings(self, libraries: Sequence[str]) -> Findings:
        eval_modes = (False,) * len(self._modes)
        in_eval = self._call(eval_modes) if self._paths and any(self._modes) else None
        first = self._call(self._modes)
        once = self._trace.snapshot(self._fingerprints)
        varies = self._fingerprints.varies
        found = Findings(
            {name for name, x in self._trace.weights().items() if not varies(x)},
            {path for path, each in once.members.items() if varies(each.value)},
        )
        if libraries and not self._is_always(first, unknown_draws):
            found.refusal = draws_in_python(f"{' and '.join(libraries)}'s generator")
        elif self._paths:
            found.refusal = self._state_that_is_read(first, once)
        if not found.refusal and in_eval is not None and self._call(eval_modes) != in_eval:
            consequence = "after training it computes something else in eval mode"
            found.refusal = keeps_state(self._paths, consequence)
        return found

    def _state_that_is_read(self, first: Hashable, once: Snapshot) -> str | None:
        if self._call() != first:
            return keeps_state(self._paths, "its next call then computes something else")
        # A counter may decide a branch a thousand calls later.
        twice = self._trace.snapshot(self._fingerprints)
        unsettled = once.changes(twice)

        @contextlib.contextmanager
        def unknown_state(branches: Branches) -> Iterator[None]:
            for path in unsettled:
                twice.replace(path, Unknown(branches))
            yield

        if unsettled and not self._is_always(first, unknown_state):
            return keeps_state(unsettled, "a later call depends on that")
        return None

    def _is_always(self, expected: Hashable, unknowns: Callable[[Branches], Any]) -> bool:
        """Whether a call computes the same, whatever some values are."""
        branches = Branches()
        for count, _ in enumerate(branches.runs()):
            with unknowns(branches):
                if count == _MOST_RUNS or self._call() != expected:
                    return False
        return True

    def _call(self, modes: Sequence[bool] | None = None) -> Hashable:
        """All that a call computes, or None if it fails."""
        trace = self._trace
        inputs = {f"input {index}": x for index, x in enumerate(trace.inputs)}
        with contextlib.suppress(Exception):
            if modes is not None:
                self._fingerprints.start_call(inputs, trace.weights())
                trace.set_modes(modes)
            self._fingerprints.start_call(inputs, trace.weights())
            results, outputs = trace.call()
            weights = [x for name, x in trace.weights().items() if name in self._weight_names]
            return repr(results), tuple(map(self._fingerprints, (*outputs, *weights)))
        return None
