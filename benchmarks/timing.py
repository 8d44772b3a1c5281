"""Times layerkit beside its peers, in turns, in one process."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

ROUNDS = 5
TURN_SECONDS = 0.15
# After a turn, a thread pool spins for a while, and would slow the next contender.
PAUSE_SECONDS = 0.05
# A peer this many times behind the best one cannot catch up, and sits out the later rounds.
HOPELESS = 3.0


@dataclasses.dataclass(frozen=True)
class Contender:
    """`run` is what is timed. `results` turns its value into arrays in layerkit's layout.

    It is None for a peer that does the same work on other numbers, and so is not compared.
    """

    run: Callable[[], Any]
    results: Callable[[Any], Any] | None = lambda value: value


@dataclasses.dataclass(frozen=True)
class Row:
    """`build` returns our contender and the peers by name. Their results must agree."""

    name: str
    build: Callable[[], tuple[Contender, Mapping[str, Contender]]]
    # Rows that share a group also get a geometric mean.
    groups: tuple[str, ...] = ()
    # Relative to the largest entry of each result.
    tolerance: float = 1e-3


@dataclasses.dataclass(frozen=True)
class Timing:
    ours: float
    peers: dict[str, float]

    @property
    def ratio(self) -> float:
        return min(self.peers.values(), default=np.nan) / self.ours


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
    args = jax.device_put(args)
    compiled = jax.jit(function).lower(*args).compile()
    return Contender(lambda: jax.block_until_ready(compiled(*args)))


def measure(row: Row, *, without: tuple[str, ...] = ()) -> Timing:
    """Checks that all agree, then returns each one's least time in seconds."""
    ours, peers = row.build()
    peers = {name: peer for name, peer in peers.items() if not name.startswith(without)}
    expected = jax.tree.leaves(ours.results(ours.run()))
    for name, peer in peers.items():
        if peer.results is None:
            continue
        for mine, theirs in zip(expected, jax.tree.leaves(peer.results(peer.run())), strict=True):
            limit = row.tolerance * np.abs(mine).max()
            np.testing.assert_allclose(theirs, mine, 0, limit, err_msg=f"{row.name}: {name}")
    del expected

    our_times, times = take_turns({"ours": ours}, peers)
    return Timing(our_times["ours"], times)


def take_turns(
    ours: Mapping[str, Contender],
    peers: Mapping[str, Contender],
    *,
    rounds: int = ROUNDS,
    hopeless: float = HOPELESS,
) -> tuple[dict[str, float], dict[str, float]]:
    """The least seconds of each of ours, which take every turn, and of each peer."""
    our_times, times = dict.fromkeys(ours, np.inf), dict.fromkeys(peers, np.inf)
    for _ in range(rounds):
        for name, contender in ours.items():
            our_times[name] = min(our_times[name], _turn(contender))
        limit = hopeless * min(times.values(), default=0)
        for name, peer in peers.items():
            if times[name] <= limit:
                times[name] = min(times[name], _turn(peer))
    return our_times, times


def _turn(contender: Contender) -> float:
    time.sleep(PAUSE_SECONDS)
    least, deadline = np.inf, time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < deadline:
        contender.run()
        least = min(least, time.perf_counter() - start)
    return least
