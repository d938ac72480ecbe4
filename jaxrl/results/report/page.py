"""The report as one self-contained HTML page."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from html import escape

from jaxrl.results.report.statistics import METHOD
from jaxrl.results.report.tables import Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
img { width: 100%; }
.scroll, pre { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .35rem .8rem; border-bottom: 1px solid #d8dee4;
         white-space: nowrap; }
td:first-child { white-space: normal; min-width: 10rem; overflow-wrap: break-word; }
pre { background: #f6f8fa; padding: 1rem; }
summary { cursor: pointer; }
"""


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _table(title: str, rows: Table, method: str) -> str:
    cells = _row("th", rows[0]) + "".join(_row("td", row) for row in rows[1:])
    return (
        f'<h2>{title}</h2>\n<div class="scroll"><table>{cells}</table></div><p>{escape(method)}</p>'
    )


def _picture(description: str, svg: bytes) -> str:
    data = base64.b64encode(svg).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'


def page(
    title: str | None,
    pictures: Mapping[str, bytes],
    tables: Mapping[str, Table],
    methods: Mapping[str, str],
    configs: Mapping[str, str],
    note: str,
) -> bytes:
    """Return the page as UTF-8.

    Args:
        title: None takes the runs' names.
        pictures: Each figure as SVG, by what it shows.
        tables: Each table by its title.
        methods: How some of them were made, by the same titles.
        configs: The text of each run's config, by the run's name.
        note: A sentence to add above the figures, or "".
    """
    title = escape(title or ", ".join(configs))
    details = (
        f"<details><summary>{escape(name)}</summary><pre>{escape(text)}</pre></details>"
        for name, text in configs.items()
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1>
<p>{METHOD} A member that has stopped leaves its curve. {escape(note)}</p>
{"".join(_picture(*each) for each in pictures.items())}
{"".join(_table(name, rows, methods.get(name, "")) for name, rows in tables.items())}
<h2>Configs</h2>
{"".join(details)}
</body></html>
""".encode()
