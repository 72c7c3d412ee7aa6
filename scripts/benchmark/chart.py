"""The fits' median seconds as a bar chart, with a panel for each workload."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmark.ratios import EXACT
from benchmark.running import Tally

_MOST_BARS = 7
_LEFT_OUT = ("-scores", "-one-thread", "-partial-fit", "-blas")


def draw(results: dict[str, dict[str, Tally]], path: Path) -> None:
    figure = Figure((8, 1.75 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for axes, (workload, tallies) in zip(panels, results.items(), strict=True):
        timed = [(n, t) for n, t in tallies.items() if t.seconds and not n.endswith(_LEFT_OUT)]
        for name, tally in sorted(timed, key=lambda pair: pair[1].median)[:_MOST_BARS][::-1]:
            is_exact = name == "floor" or tally.error <= EXACT
            colour = "#2b6cb0" if "streampca" in name else "#444" if name == "floor" else "#a0aab8"
            bars = axes.barh(name, tally.median, color=colour, alpha=1 if is_exact else 0.5)
            text = f"{tally.median:.1f} s" + f", error {tally.error:.0e}" * (not is_exact)
            axes.bar_label(bars, [text], padding=3, fontsize=8)
        axes.set_title(workload, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(labelsize=8, length=0)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
