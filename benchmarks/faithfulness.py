"""Prints how faithful `explain` is with no options, on pretrained models and on small networks."""

import argparse
import functools
from collections.abc import Sequence

from benchmarks import blob_scores, bursts, pretrained, side_by_side, unconvolved
from benchmarks.pretrained import Task
from layerkit.relevance import Epsilon, Ranking, rank_rules
from layerkit.relevance.metrics.results import mean_and_error

REFERENCES = ["gradient × input", "integrated gradients", "random order"]


def score_default(task: Task, *, references: bool = True, **others) -> Ranking:
    options = task.options | {"candidates": {"explain": None, **others}, "references": references}
    return rank_rules(task.model, *task.inputs, **options)


def print_models(tasks: dict, names: Sequence[str], **others) -> None:
    methods = ["explain", *others, *REFERENCES]
    print(f"| Model | Inputs | {' | '.join(methods)} |\n|---|{'---:|' * (1 + len(methods))}")
    for name in names:
        scores = score_default(tasks[name](), **others).scores
        cells = " | ".join(mean_and_error(scores[method]) for method in methods)
        print(f"| {name} | {len(scores['explain'])} | {cells} |", flush=True)


def print_side_by_side() -> None:
    print("| Model | Share on the right photograph |\n|---|---:|")
    for name in ("resnet18", "vit"):
        shares = side_by_side.shares(pretrained.TASKS[name]())
        print(f"| {name} | {mean_and_error(shares)} |", flush=True)


MODELS = [(pretrained.TASKS, {}), (unconvolved.TASKS, {"Epsilon": Epsilon()})]
TABLES = {
    "pairs": print_side_by_side,
    "blobs": blob_scores.print_classifiers,
    "segmenters": blob_scores.print_segmenters,
    "bursts": functools.partial(bursts.main, []),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parts = [*(name for tasks, _ in MODELS for name in tasks), *TABLES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks faithfulness", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    names = parser.parse_args(arguments).parts or parts
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(parts)}")

    for tasks, others in MODELS:
        if chosen := [name for name in names if name in tasks]:
            print_models(tasks, chosen, **others)
            print()
    for name in (name for name in names if name in TABLES):
        TABLES[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
