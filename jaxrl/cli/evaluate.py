"""`jaxrl eval`, which measures the returns of a run's saved policies."""

from typing import Annotated

import typer

from jaxrl.cli.arguments import AsJson, Best, Folder, Greedy, Overrides, Seed
from jaxrl.storage.files import json_text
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
) -> None:
    """Evaluate a run's policies. env.KEY=VALUE tests them on other data or parameters."""
    found = RunFolder.existing(folder)

    from jaxrl.cli.tables import table
    from jaxrl.config.values import label
    from jaxrl.display import Display
    from jaxrl.results.scoring import score
    from jaxrl.results.stored import open_policies
    from jaxrl.storage.code import env_notes

    policies = open_policies(found, Display().warn)
    for text in env_notes(found.path, overrides or []):
        Display().warn(text)
    results = score(
        policies,
        overrides or [],
        episodes=episodes,
        greedy=greedy,
        best=best,
        member=member,
        seed=seed,
    )
    if as_json:
        kind = {"policy": "best" if best else "final", "greedy": all(r["greedy"] for r in results)}
        print(json_text({**kind, "members": results}), end="")
        return
    rows = [
        [
            r["member"],
            r["seed"],
            r["episodes"],
            f"{r['mean_return']:.5g}",
            "{:.5g} to {:.5g}".format(*r["interval"]) if r["interval"] else "-",
            label(r["settings"]),
        ]
        for r in results
    ]
    print(table(["member", "seed", "episodes", "mean_return", "95% interval", "setting"], rows))
