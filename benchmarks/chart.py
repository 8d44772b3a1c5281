"""Draws the table of whole networks in docs/speed.md as docs/images/speed.png."""

import pathlib

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parents[1] / "docs"
# A longer bar is cut off.
LONGEST = 4.6
# By the table's column.
TITLES = {
    3: "Training, against PyTorch at its best",
    6: "Inference, against the fastest of\nOpenVINO, ONNX Runtime and PyTorch",
}

if __name__ == "__main__":
    page = (DOCS / "speed.md").read_text("utf-8")
    table = page[page.index("| Network | Training") :].partition("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    figure, panels = plt.subplots(1, 2, figsize=(9, 5.2), sharey=True, layout="constrained")
    for axes, (column, title) in zip(panels, TITLES.items(), strict=True):
        ratios = [float(row[column]) for row in rows]
        bars = axes.barh([row[0] for row in rows], [min(ratio, LONGEST) for ratio in ratios])
        labels = (f"{ratio:.2f}×" if ratio < LONGEST else f"{ratio:.0f}× →" for ratio in ratios)
        axes.bar_label(bars, list(labels), padding=6)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xlabel="Times as fast", xlim=(0, LONGEST + 0.8))
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)
