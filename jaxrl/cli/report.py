"""`jaxrl report`, which plots and compares runs."""

import enum
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder

if TYPE_CHECKING:
    from jaxrl.results.report.series import Series


class Axis(enum.StrEnum):
    env_steps = "env_steps"
    iterations = "iterations"
    seconds = "seconds"


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    x: Annotated[
        Axis, typer.Option("--x", case_sensitive=False, help="The x axis.")
    ] = Axis.env_steps,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME...",
            help="Columns of metrics.csv to plot; * stands for any text. Default: returns and "
            "diagnostics.",
        ),
    ] = None,
    smooth: Annotated[
        int, typer.Option(metavar="N", min=1, help="Average each curve over N log rows.")
    ] = 1,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help=".html, .png or .svg. Default: report.html in the first DIR."
        ),
    ] = None,
) -> None:
    """Plot each env's learning curves, and print the results and how the runs differ."""
    # An option takes one word, so the further words of `--metric a b` arrive among the folders.
    # A metric's name may hold a slash, as info_reward/upright does.
    words = [f for f in folders[1:] if metric and not _begins_on_disk(f)]
    folders = folders[:1] + [folder for folder in folders[1:] if folder not in words]
    patterns = [name for word in (*(metric or ()), *words) for name in str(word).split(",") if name]
    runs = _named([RunFolder.existing(folder) for folder in folders])
    out = out or folders[0].expanduser() / "report.html"
    kind = out.suffix.lower().lstrip(".")
    if kind not in ("html", "png", "svg"):
        raise ConfigError(f"{out}: a report is HTML, PNG or SVG. End --out in .html, .png or .svg.")
    for run in runs.values():
        run.prepare_output(out)

    from jaxrl.cli.tables import table
    from jaxrl.results.report import layout, page, plots
    from jaxrl.results.report.differences import shown_config
    from jaxrl.results.report.series import results_table
    from jaxrl.results.report.statistics import METHOD

    series, differences = _read(runs)
    panels = layout.grid(series, layout.chosen_metrics(series, patterns), x.value)
    drawn, note = layout.best(series), ""
    if len(drawn) < len(series):
        note = f"Only the {len(drawn)} best of {len(series):,} settings are drawn."
        print(note, file=sys.stderr)
    picture = plots.figure(drawn, panels, "svg" if kind == "html" else kind, smooth)
    results = results_table(series)
    if len(layout.by_env(series)) > 1:
        envs = ["env", *(each.env for each in series)]
        results = [[env, *row] for env, row in zip(envs, results, strict=True)]
    tables, text = {"Results": results}, f"{table(results[0], results[1:])}\n{METHOD}"
    if differences[1:]:
        what = "keys and files" if any(row[0].endswith(".py") for row in differences) else "keys"
        if len(differences[0]) > max(5, len(differences)):  # many runs read better as rows
            differences[0][0] = "run"
            differences = [list(column) for column in zip(*differences, strict=True)]
        tables[f"{what.capitalize()} in which the runs differ"] = differences
        text += f"\n\nThe runs differ in these {what}:\n{table(differences[0], differences[1:])}\n"
    elif len(differences[0]) > 2:
        text += "\nThe runs have the same config."
    configs = {name: shown_config(run.config) for name, run in runs.items()}
    files.replace(out, page.page(picture, tables, configs, note) if kind == "html" else picture)
    print(f"{text}\n{out}")


def _begins_on_disk(path: Path) -> bool:
    return os.path.exists(os.path.expanduser(Path(*path.parts[:1])))


def _read(runs: dict[str, RunFolder]) -> tuple["list[Series]", list[list[str]]]:
    """The series of these runs, and the table of how they differ, with its header."""
    from jaxrl.config.kept import differing_files
    from jaxrl.results.report.differences import differences, env_names, keys_by_member
    from jaxrl.results.report.series import NEEDED, split_run
    from jaxrl.storage import documents
    from jaxrl.storage.table import read_metrics

    keys, series = {}, []
    for name, run in runs.items():
        try:
            keys[name] = keys_by_member(run.config)
        except ConfigError as error:  # its curves are still of use
            print(f"The config of {name} is left out of the comparison. {error}", file=sys.stderr)
    names = env_names(each["env.id"] for run in keys.values() for each in run)
    for name, run in runs.items():
        members = documents.read(run.summary, documents.Summary)["members"]
        known = {number: names[each["env.id"]] for number, each in enumerate(keys.get(name, ()))}
        envs = [known.get(member["member"], "unknown env") for member in members]
        prefix = name if len(runs) > 1 or not members[0]["settings"] else ""
        series += split_run(prefix, members, read_metrics(run.metrics, NEEDED), envs)
    edited = differing_files([runs[name].path for name in keys])
    return series, [["key", *keys], *differences(keys), *([x, *y] for x, y in edited.items())]


def _named(runs: list[RunFolder]) -> dict[str, RunFolder]:
    """Name each run by its folder, or by a longer part of its path if two names are the same."""
    by_path = {run.path.resolve(): run for run in runs}
    parent = os.path.commonpath([path.parent for path in by_path])
    unique = len({path.name for path in by_path}) == len(by_path)
    return {
        path.name if unique else os.path.relpath(path, parent): run for path, run in by_path.items()
    }
