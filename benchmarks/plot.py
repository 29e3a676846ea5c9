"""Draw the workload table of docs/benchmarks.md, which is the only place that holds its figures.

python -m benchmarks.plot
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cpu import WORKLOADS

DOCS = Path(__file__).parents[1] / "docs"
WEIGHTS = {"16-bit": "16-bit weights: bf16 against f16", "int8": "8-bit weights: int8 against Q8_0"}


def speeds(page: str, workload: str, weights: str) -> tuple[float, float]:
    """Moot's tokens a second, and llama.cpp's."""
    row = re.findall(rf"^\| `{workload}` \| {weights} \|(.*)\|$", page, re.MULTILINE)[0]
    ours, _, _, theirs, *_ = row.split("|")
    return float(ours), float(theirs)


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    figure, places = Figure(figsize=(10, 3.6), layout="constrained"), range(len(WORKLOADS))
    names = [f"{name}\n{w.samples} \N{MULTIPLICATION SIGN} {w.new_tokens}" for name, w in WORKLOADS.items()]
    for axes, (weights, title) in zip(figure.subplots(1, 2, sharey=True), WEIGHTS.items(), strict=True):
        ours, theirs = zip(*(speeds(page, name, weights) for name in WORKLOADS), strict=True)
        axes.bar([place - 0.2 for place in places], theirs, 0.4, label="llama.cpp", color="#b8bcc4")
        bars = axes.bar([place + 0.2 for place in places], ours, 0.4, label="Moot", color="#2f62c9")
        axes.bar_label(
            bars, [f"{a / b:.1f}\N{MULTIPLICATION SIGN}" for a, b in zip(ours, theirs, strict=True)]
        )
        axes.set(title=title, xticks=places, xticklabels=names)
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("generated tokens a second")
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.supxlabel("workload: samples and new tokens each. SmolLM2-360M on two cores", fontsize="medium")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
