"""The manual's chart: the ratios of the main rows, which are those that have a goal."""

from matplotlib import rc_context
from matplotlib.figure import Figure

_WON, _LOST = "#4c86b8", "#d9662b"


def draw(results, path):
    results = [result for result in results if result.ratio is not None and result.row.goal is not None]
    places = range(len(results))
    ratios = [each.ratio for each in results]
    figure = Figure(figsize=(9, 0.8 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    colours = [_LOST if result.behind else _WON for result in results]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.55, color=colours)
    axes.axvline(1, color="grey", linewidth=0.8)

    axes.set_yticks(places, [f"{result.row.title}\nagainst {result.others[0].label}" for result in results], size=9)
    figures = axes.secondary_yaxis("right")
    figures.set_yticks(places, [f"{each.ratio:.2f}x" for each in results], size=9)
    for side in (axes, figures):
        side.tick_params(axis="y", length=0)
        side.spines[["top", "left", "right"]].set_visible(False)
    everything = [1, *ratios]
    axes.set(xlim=(min(everything) / 1.3, max(everything) * 1.3), ylim=(len(results) - 0.5, -0.5))
    axes.set_xlabel("wsqueue's speed as a multiple of the other's (log scale)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", alpha=0.25)

    path.parent.mkdir(exist_ok=True)
    with rc_context({"svg.hashsalt": ""}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None})
