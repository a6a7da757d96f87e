"""Results as a table: with the targets for the terminal, and without them for the manual."""

from rich import box
from rich.console import Console
from rich.table import Table

HEADINGS = ["Work", "wsqueue", "Beside", "Ratio"]


def _cells(result):
    """The lines of each cell of a row."""
    row = result.row

    def figure(summary):
        return row.unit.show(summary.median) + (f" ±{summary.spread:.0%}" if summary.rounds > 1 else "")

    return [
        [row.title],
        [figure(result.ours)],
        [f"{other.label}: {figure(other)}" for other in result.others],
        [] if result.ratio is None else [f"{result.ratio:.2f}x"],
    ]


def show(results):
    table = Table(*HEADINGS, "Floor", "Goal", "Verdict", box=box.SIMPLE_HEAD, show_edge=False)
    for result in results:
        targets = [
            "" if each is None else result.target_unit.show(each) for each in (result.row.floor, result.row.goal)
        ]
        table.add_row(*map("\n".join, _cells(result)), *targets, result.verdict, style="red" if result.lost else None)
    console = Console(markup=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def rst(results):
    """The table in reStructuredText, with each ratio below 1 in bold."""
    rows = [HEADINGS]
    for result in results:
        cells = _cells(result)
        *blocks, ratio = (
            "\n       ".join(f"| {line}" for line in lines) if lines[1:] else "".join(lines) for lines in cells
        )
        rows.append([*blocks, f"**{ratio}**" if result.behind else ratio])
    items = [f"   {' ' if column else '*'} - {cell}".rstrip() for row in rows for column, cell in enumerate(row)]
    return "\n".join([".. list-table::", "   :header-rows: 1", "   :widths: 34 18 40 8", "", *items])
