"""`jaxrl report`, which plots and compares runs."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder


class Axis(enum.StrEnum):
    env_steps = "env_steps"
    iterations = "iterations"
    seconds = "seconds"


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    x: Annotated[
        Axis, typer.Option("--x", case_sensitive=False, help="The x axis.")
    ] = Axis.env_steps,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help=".html, .png or .svg. Default: report.html in the first DIR."
        ),
    ] = None,
) -> None:
    """Plot learning curves and diagnostics, and print the final table."""
    runs = _named([RunFolder.existing(folder) for folder in folders])
    out = out or folders[0].expanduser() / "report.html"
    kind = out.suffix.lower().lstrip(".")
    if kind not in ("html", "png", "svg"):
        raise ConfigError(f"{out}: a report is HTML, PNG or SVG. End --out in .html, .png or .svg.")
    for run in runs.values():
        run.prepare_output(out)

    from jaxrl.cli.tables import table
    from jaxrl.report import page, plots
    from jaxrl.report.series import HEADER, NEEDED, split_run
    from jaxrl.report.statistics import METHOD
    from jaxrl.storage import documents
    from jaxrl.storage.table import read_metrics

    series = []
    for name, run in runs.items():
        members = documents.read(run.summary, documents.Summary)["members"]
        prefix = name if len(runs) > 1 or not members[0]["settings"] else ""
        series += split_run(prefix, members, read_metrics(run.metrics, NEEDED))
    note = ""
    if len(series) > plots.MOST_CURVES:
        note = f"Only the {plots.MOST_CURVES} best of {len(series):,} settings are drawn."
        print(note, file=sys.stderr)
    best = sorted(series, key=lambda each: -each.final_return())[: plots.MOST_CURVES]
    picture = plots.overview(best if note else series, x.value, "svg" if kind == "html" else kind)
    rows = [each.table_row() for each in series]
    configs = {name: run.config.read_text("utf-8", "replace") for name, run in runs.items()}
    files.replace(out, page.page(picture, rows, configs, note) if kind == "html" else picture)
    print(f"{table(HEADER, rows)}\n{METHOD}\n{out}")


def _named(runs: list[RunFolder]) -> dict[str, RunFolder]:
    """Name each run by its folder, or by a longer part of its path if two names are the same."""
    by_path = {run.path.resolve(): run for run in runs}
    parent = os.path.commonpath([path.parent for path in by_path])
    unique = len({path.name for path in by_path}) == len(by_path)
    return {
        path.name if unique else os.path.relpath(path, parent): run for path, run in by_path.items()
    }
