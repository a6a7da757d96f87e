"""Results as a table, for the terminal and for the manual."""

from rich import box
from rich.console import Console
from rich.table import Table

HEADINGS = ["Work", "wsqueue", "Beside", "Ratio", "Floor", "Goal", "Verdict"]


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
        *([] if target is None else [result.target_unit.show(target)] for target in (row.floor, row.goal)),
        [result.verdict],
    ]


def show(results):
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD, show_edge=False)
    for result in results:
        table.add_row(*map("\n".join, _cells(result)), style="red" if result.lost else None)
    console = Console(markup=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def rst(results):
    """The same table in reStructuredText, with the losses in bold."""
    rows = [HEADINGS]
    for result in results:
        *cells, [verdict] = _cells(result)
        blocks = ["\n       ".join(f"| {line}" for line in lines) if lines[1:] else "".join(lines) for lines in cells]
        rows.append([*blocks, f"**{verdict}**" if result.lost else verdict])
    items = [f"   {' ' if column else '*'} - {cell}".rstrip() for row in rows for column, cell in enumerate(row)]
    return "\n".join([".. list-table::", "   :header-rows: 1", "   :widths: 24 14 32 7 7 7 9", "", *items])
