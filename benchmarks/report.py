"""Results as a table for the terminal."""

from tabulate import tabulate

HEADINGS = ["Work", "wsqueue", "Beside", "Ratio", "Floor", "Goal", "Verdict"]


def cells(result):
    """The lines of each cell of a row."""
    row = result.row

    def figure(summary):
        return row.unit.show(summary.median) + (f" ±{summary.spread:.0%}" if summary.spread else "")

    return [
        [row.title],
        [figure(result.ours)],
        [f"{other.label}: {figure(other)}" for other in result.others],
        [] if result.ratio is None else [f"{result.ratio:.2f}x"],
        *([] if target is None else [result.target_unit.show(target)] for target in (row.floor, row.goal)),
        [result.verdict],
    ]


def text(results):
    rows = [["\n".join(lines) for lines in cells(result)] for result in results]
    return tabulate(rows, HEADINGS, disable_numparse=True)
