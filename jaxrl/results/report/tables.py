"""Tables as CSV and as LaTeX. A table is a list of rows, with its header first."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl.display import rounded

Table = Sequence[Sequence[Any]]
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}


class Figure(str):
    """A number as a table shows it, which also knows its exact value and any interval."""

    parts: dict[str, Any]  # by the ending of its column in a CSV file

    @classmethod
    def of(cls, value: float | None, interval: Sequence[float] | None = None) -> Figure:
        """A measured number. With an `interval`, even an empty one, CSV gets its two ends too."""
        ends = [x for x in interval or () if not math.isnan(x)]
        value = None if value is None or math.isnan(value) else value
        between = " [{}, {}]".format(*map(rounded, ends)) if ends else ""
        figure = cls("-" if value is None else rounded(value) + between)
        figure.parts = {"": value}
        if interval is not None:
            figure.parts |= dict(zip(("_low", "_high"), ends or (None, None), strict=True))
        return figure

    @classmethod
    def extent(cls, values: Sequence[int]) -> Figure:
        """The range of some counts. CSV gets the largest."""
        figure = cls(
            f"{min(values):,}" + (f" to {max(values):,}" if max(values) > min(values) else "")
        )
        figure.parts = {"": int(max(values))}
        return figure


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """Write plain values. Text that a spreadsheet would run as a formula gets a quote first."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return "'" * value.startswith(("=", "+", "-", "@", "\t", "\r")) + value
        return None if value != value else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue().encode(errors="surrogateescape")


def joined_csv(tables: Mapping[str, Table]) -> bytes:
    """Write tables under one header. With several, a first column names each row's table."""
    records = [
        ({"table": title} if len(tables) > 1 else {})
        | {
            name + ending: value
            for name, cell in zip(header, row, strict=True)
            for ending, value in getattr(cell, "parts", {"": cell}).items()
        }
        for title, (header, *rows) in tables.items()
        for row in rows
    ]
    names = list(dict.fromkeys(name for record in records for name in record))
    return as_csv([names, *([record.get(name) for name in names] for record in records)])


def as_latex(tables: Mapping[str, Table], captions: Mapping[str, str]) -> bytes:
    """Write each table as a `table` environment, for a document that loads booktabs."""

    def text(value: str) -> str:
        return "".join(_LATEX.get(char, char) for char in value)

    def cell(value: str) -> str:
        if not isinstance(value, Figure):
            return text(value)
        number = re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", value).replace(
            " to ", r"\mbox{ to }"
        )
        return (
            "--"
            if value == "-"
            else "$" + re.sub(r",(?=\d)", "{,}", number).replace(" [", r"\ [") + "$"
        )

    blocks = []
    for title, table in tables.items():
        header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in table)
        columns = "".join("r" if isinstance(x, Figure) else "l" for x in table[-1])
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{text(captions[title])}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        blocks.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]))
    return "\n".join(blocks).encode(errors="surrogateescape")
