"""Prints how faithful `explain` and three references are to four pretrained models."""

import argparse
from collections.abc import Sequence

from benchmarks.pretrained import TASKS, Task
from layerkit.relevance import Ranking, rank_rules
from layerkit.relevance.metrics.results import mean_and_error

METHODS = ["explain", "gradient × input", "integrated gradients", "random order"]


def score_default(task: Task, *, references: bool = True) -> Ranking:
    options = task.options | {"candidates": {"explain": None}, "references": references}
    return rank_rules(task.model, *task.inputs, **options)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks faithfulness", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
    names = parser.parse_args(arguments).models or list(TASKS)
    if unknown := [name for name in names if name not in TASKS]:
        parser.error(f"there is no model {unknown[0]}. Choose from {', '.join(TASKS)}")

    print(f"| Model | Inputs | {' | '.join(METHODS)} |\n|---|{'---:|' * (1 + len(METHODS))}")
    for name in names:
        scores = score_default(TASKS[name]()).scores
        cells = " | ".join(mean_and_error(scores[method]) for method in METHODS)
        print(f"| {name} | {len(scores['explain'])} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
