"""Draws the ratios in the first table of docs/speed.md as docs/images/speed.png."""

import pathlib
import re

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    page = (DOCS / "speed.md").read_text("utf-8")
    table = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0]
    rows = [line.strip("|").split("|") for line in table.splitlines()[2:]]
    names, ratios = [row[0].strip() for row in rows], [float(row[-1]) for row in rows]

    figure, axes = plt.subplots(figsize=(8.5, 5.6), layout="constrained")
    axes.bar_label(axes.barh(names, ratios), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(xlabel="Times as fast as PyTorch at its best", title="Forward and backward, AVX-512")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)
