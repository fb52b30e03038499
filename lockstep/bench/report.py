"""A benchmark's results, as tables that are printed as Markdown and stored as JSON."""

import statistics
from collections.abc import Iterable

import msgspec

# Cells by their column's title. A list holds one figure for each run, and None means "not run".
Row = dict[str, str | int | float | list[float] | None]


class Table(msgspec.Struct):
    """One table of results. All its rows have the same columns."""

    title: str
    rows: list[Row]

    def markdown(self) -> str:
        columns = list(self.rows[0])
        lines = [columns, ["---"] * len(columns), *(map(_cell, row.values()) for row in self.rows)]
        return "\n".join([self.title, "", *map(_line, lines), ""])


class Report(msgspec.Struct):
    """The file that `lockstep bench --json` writes."""

    format: int
    version: str
    model: str
    threads: int
    suites: dict[str, list[Table]]


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"{_cell(statistics.median(value))} ({_cell(min(value))} to {_cell(max(value))})"
    if isinstance(value, float):
        # Three significant digits, but never an exponent for a large figure.
        return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
    return "not run" if value is None else str(value)
