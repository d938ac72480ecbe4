"""`jaxrl eval`, which measures the returns of a run's saved policies."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxrl.cli.arguments import AsJson, Best, Folder, Greedy, Overrides, Seed
from jaxrl.storage.files import json_text, replace
from jaxrl.storage.folder import RunFolder


def evaluate(
    folder: Folder,
    overrides: Overrides = None,
    episodes: Annotated[
        int, typer.Option(min=1, max=10**7, metavar="N", help="Episodes per member.")
    ] = 100,
    member: Annotated[int | None, typer.Option(metavar="N", help="Only this member.")] = None,
    greedy: Greedy = None,
    best: Best = False,
    seed: Seed = 0,
    as_json: AsJson = False,
    episodes_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a CSV row for each episode.")
    ] = None,
) -> None:
    """Evaluate a run's policies. env.KEY=VALUE tests them on other data or parameters."""
    found = RunFolder.existing(folder)
    if episodes_out:
        found.prepare_output(episodes_out, "--episodes-out")

    from jaxrl.cli.tables import baseline_lines, table
    from jaxrl.config.values import label
    from jaxrl.display import Display, rounded
    from jaxrl.results.report.tables import as_csv
    from jaxrl.results.scoring import score
    from jaxrl.storage.code import env_notes
    from jaxrl.storage.stored import open_policies

    policies = open_policies(found, Display().warn)
    for text in dict.fromkeys(env_notes(found.path, overrides or [])):
        Display().warn(text)
    scores = score(
        policies,
        overrides or [],
        episodes=episodes,
        greedy=greedy,
        best=best,
        member=member,
        seed=seed,
    )
    results = [each.entry for each in scores]
    if episodes_out:
        replace(episodes_out, as_csv(_episode_rows(scores)))
    if as_json:
        kind = {"policy": "best" if best else "final", "greedy": all(r["greedy"] for r in results)}
        print(json_text({**kind, "members": results}), end="")
        return
    figures = list(dict.fromkeys(key for r in results for key in r if key.startswith("eval_")))
    rows = [
        [
            r["member"],
            r["seed"],
            r["episodes"],
            rounded(r["mean_return"], 5),
            " to ".join(rounded(end, 5) for end in r["interval"]) if r["interval"] else "-",
            *(rounded(r.get(key, math.nan)) for key in figures),
            label(r["settings"]),
        ]
        for r in results
    ]
    print(
        table(
            ["member", "seed", "episodes", "mean_return", "95% interval", *figures, "setting"], rows
        )
    )
    for line in baseline_lines(results):
        print(line)


def _episode_rows(scores: Sequence[Any]) -> list[list[Any]]:
    """Return the header, and a row for each episode of each member and of its baselines."""
    names = list(dict.fromkeys(name for each in scores for name in each.episodes[None]))
    rows: list[list[Any]] = [["member", "seed", "baseline", "episode", *names]]
    for entry, policies in scores:
        for baseline, columns in policies.items():
            blank = [None] * entry["episodes"]
            cells = zip(
                *(columns[name].tolist() if name in columns else blank for name in names),
                strict=True,
            )
            rows += [
                [entry["member"], entry["seed"], baseline, i, *row] for i, row in enumerate(cells)
            ]
    return rows
