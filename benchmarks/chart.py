"""Draws the table of whole networks in docs/speed.md as docs/images/speed.png."""

import pathlib
import re

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"
TITLES = {
    "training": "Training, against PyTorch at its best",
    "inference": "Inference, against the fastest of\nOpenVINO, ONNX Runtime and PyTorch",
}

if __name__ == "__main__":
    page = (DOCS / "speed.md").read_text("utf-8")
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axes, (mode, title) in zip(panels, TITLES.items(), strict=True):
        rows = re.findall(rf"^\| ([^|]+), {mode} \|.*\| ([\d.]+) \|$", page, re.MULTILINE)
        names, ratios = [name for name, _ in rows], [float(ratio) for _, ratio in rows]
        axes.bar_label(axes.barh(names, ratios), fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xlabel="Times as fast", xlim=(0, 5))
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)
