"""`jaxrl report`, which plots and compares runs."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder

_FORMATS = ("html", "png", "svg", "pdf", "csv", "tex")


class Axis(enum.StrEnum):
    env_steps = "env_steps"
    iterations = "iterations"
    seconds = "seconds"


class SeveralWords(TyperCommand):
    """Lets `--metric` and `--label` take all the words up to the next option or new run folder."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words, option, folders = list[str](), None, set[str]()
        for word in args:
            is_value = bool(words) and words[-1] in ("--metric", "--label")
            if word.startswith("-") and not is_value:
                option = next(
                    (x for x in ("--metric", "--label") if word.partition("=")[0] == x), None
                )
            elif option and not is_value and (word in folders or not _is_folder(word, option)):
                words.append(option)
            elif not is_value:
                folders.add(word)
            words.append(word)
        return super().parse_args(ctx, words)


def _is_folder(word: str, option: str) -> bool:
    path = Path(os.path.expanduser(word))
    if option == "--label":
        return os.path.isfile(path / "run.json")
    return os.path.exists(
        Path(*path.parts[:1])
    )  # a metric may hold a slash, as info_reward/up does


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
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="The report's title.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME...", help="A name for each DIR. Runs of one name are one method."
        ),
    ] = None,
    aggregate: Annotated[
        bool, typer.Option("--aggregate", help="Compare the methods across all envs.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A page (.html), a figure (.png, .svg, .pdf) or tables (.csv, .tex). Default: "
            "report.html in the first DIR.",
        ),
    ] = None,
) -> None:
    """Plot each env's learning curves, and print the results and how the runs differ."""
    found, labels = [RunFolder.existing(folder) for folder in folders], label or []
    if labels and len(labels) != len({run.path.resolve() for run in found}):
        raise ConfigError(
            f"--label gives {len(labels)} names for {len(found)} runs. Give one for each run, and "
            "put quotes around a name of several words."
        )
    out = out or folders[0].expanduser() / "report.html"
    kind = out.suffix.lower().lstrip(".")
    if kind not in _FORMATS:
        raise ConfigError(
            f"{out}: report cannot write this. End --out in .html, .png, .svg, .pdf, .csv or .tex."
        )
    for run in found:
        run.prepare_output(out)

    from jaxrl.cli.tables import table
    from jaxrl.results.report import layout, page, plots, runs, tables
    from jaxrl.results.report.aggregates import Aggregates
    from jaxrl.results.report.differences import shown_config
    from jaxrl.results.report.series import results_tables

    by_name = runs.named(found)
    series, differences = runs.read(by_name, labels)
    patterns = [name for word in metric or () for name in word.split(",") if name]
    metrics, across = (
        layout.chosen_metrics(series, patterns),
        Aggregates.of(series) if aggregate else None,
    )
    results, methods = results_tables(series)
    if across:
        results |= across.tables()
        methods |= dict.fromkeys(across.tables(), across.method)
    text = "\n\n".join(
        f"{table(rows[0], rows[1:])}\n{methods[name]}" for name, rows in results.items()
    )
    compared, words = _compared(differences)
    if kind == "csv":
        content = tables.joined_csv(results)
    elif kind == "tex":
        content = tables.as_latex(
            results, {k: f"{title}: " * bool(title) + f"{k}. {x}" for k, x in methods.items()}
        )
    elif across and kind != "html":
        content = plots.across_envs(across, kind, title)
    else:
        panels, drawn, note = layout.grid(series, metrics, x.value), layout.best(series), ""
        if len(drawn) < len(series):
            note = f"Only the {len(drawn)} best of {len(series):,} settings are drawn."
            print(note, file=sys.stderr)
        if kind == "html":
            pictures = {
                "Learning curves and diagnostics": plots.figure(drawn, panels, "svg", smooth)
            }
            pictures |= {"Across envs": plots.across_envs(across, "svg")} if across else {}
            configs = {name: shown_config(run.config) for name, run in by_name.items()}
            content = page.page(title, pictures, results | compared, methods, configs, note)
        else:
            content = plots.figure(drawn, panels, kind, smooth, title)
    files.replace(out, content)
    print(f"{text}{words}\n{out}")


def _compared(differences: list[list[str]]) -> tuple[dict[str, Any], str]:
    """Return the table of how the runs differ by its title, and as text."""
    from jaxrl.cli.tables import table

    if not differences[1:]:
        return {}, "\nThe runs have the same config." * (len(differences[0]) > 2)
    what = "keys and files" if any(row[0].endswith(".py") for row in differences) else "keys"
    if len(differences[0]) > max(5, len(differences)):  # many runs read better as rows
        differences[0][0] = "run"
        differences = [list(column) for column in zip(*differences, strict=True)]
    text = f"\n\nThe runs differ in these {what}:\n{table(differences[0], differences[1:])}\n"
    return {f"{what.capitalize()} in which the runs differ": differences}, text
