"""Finds out whether what a call changes in Python bears on later calls.

Many models keep a table of positions, or their last attention weights. So a change alone proves
nothing. The source is called several times in one trace, and must compute the same each time.
"""

import contextlib
from collections.abc import Collection, Hashable, Sequence

from layerkit.interop.exporting.fingerprints import Fingerprints
from layerkit.interop.exporting.python_state import Draws, WriteOnly
from layerkit.interop.exporting.tracing import Trace

_MOST_NAMES = 4


def draws_in_python(origin: str) -> str:
    return (
        f"the source draws random numbers from {origin}, and every call would get the same ones. "
        "Draw them with torch.rand or its like, and choose with torch.where."
    )


def _keeps_state(paths: Sequence[str], consequence: str) -> str:
    names = ", ".join(paths[:_MOST_NAMES]) + ", ..." * (len(paths) > _MOST_NAMES)
    return (
        f"the source's forward changes {names}, and {consequence}. Only parameters and buffers "
        "are carried from call to call. Keep that state in a buffer that holds a tensor from the "
        "start, or pass it in and return it. If it is set only once, call the source before you "
        "convert it. If it is a cache, empty it first."
    )


class Rehearsal:
    """`changing` names the weights that a call writes to."""

    def __init__(self, trace: Trace, changing: Collection[str]) -> None:
        self._trace, self._modes = trace, trace.signature.modes
        self._fingerprints = Fingerprints(trace.recorder, changing)
        self._weight_names = list(trace.weights())

    def complaint(self, paths: Sequence[str], libraries: Sequence[str]) -> str | None:
        """Why one graph cannot stand for every call, given what the first changed and drew from."""
        before = self._trace.snapshot(id)
        try:
            return self._of_state(paths, libraries)
        finally:
            before.restore(self._trace.snapshot(id))

    def _of_state(self, paths: Sequence[str], libraries: Sequence[str]) -> str | None:
        in_eval, eval_modes = None, (False,) * len(self._modes)
        if paths and any(self._modes):
            in_eval = self._call(eval_modes)
        first = self._call(self._modes)
        if paths:
            once = self._trace.snapshot(self._fingerprints)
            if self._call() != first and not libraries:
                return _keeps_state(paths, "its next call then computes something else")
            twice = self._trace.snapshot(self._fingerprints)
        if libraries and any(self._call(extreme=end) != first for end in (None, 0, 1)):
            return draws_in_python(f"{' and '.join(libraries)}'s generator")
        if not paths:
            return None
        # A counter may decide a branch a thousand calls later. So it must never be read.
        reads: list[str] = []
        for path in (unsettled := once.changes(twice)):
            twice.replace(path, WriteOnly(path, reads))
        if unsettled and (self._call() != first or reads):
            return _keeps_state(reads[:1] or unsettled, "reads it in a later call")
        if in_eval is not None and self._call(eval_modes) != in_eval:
            return _keeps_state(paths, "after training it computes something else in eval mode")
        return None

    def _call(self, modes: Sequence[bool] | None = None, extreme: int | None = None) -> Hashable:
        """All that a call computes, or None if it fails."""
        trace = self._trace
        inputs = {f"input {index}": x for index, x in enumerate(trace.inputs)}
        with contextlib.suppress(Exception), Draws().watching(extreme):
            if modes is not None:
                self._fingerprints.start_call(inputs, trace.weights())
                trace.set_modes(modes)
            self._fingerprints.start_call(inputs, trace.weights())
            results, outputs = trace.call()
            weights = [x for name, x in trace.weights().items() if name in self._weight_names]
            return repr(results), tuple(map(self._fingerprints, (*outputs, *weights)))
        return None
