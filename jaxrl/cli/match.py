"""`jaxrl match`, which plays the runs of a game of two sides against one another."""

from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import AsJson, Best, Greedy, MemberNumber, Seed
from jaxrl.storage.files import json_text
from jaxrl.storage.folder import RunFolder


def match(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    episodes: Annotated[
        int, typer.Option(min=2, max=10**7, metavar="N", help="Episodes for each pair of runs.")
    ] = 1000,
    member: MemberNumber = 0,
    greedy: Greedy = None,
    best: Best = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Play each pair of runs against each other, on both sides. A lone run plays `random`."""
    folders = [RunFolder.existing(folder).path for folder in folders]

    from jaxrl.cli.tables import table
    from jaxrl.display import rounded
    from jaxrl.results import matches

    results = matches.match(
        folders, episodes=episodes, member=member, best=best, greedy=greedy, seed=seed
    )
    if as_json:
        print(json_text({"matches": results}), end="")
        return
    header = ["run", "opponent", "mean_return", "95% interval", "wins", "draws", "losses"]
    rows = [
        [
            r["run"],
            r["opponent"],
            rounded(r["mean_return"]),
            " to ".join(map(rounded, r["interval"])),
            *(r[key] for key in header[4:]),
        ]
        for r in results
    ]
    print(table(header, rows))
    print(f"Each row is from the run's view, over {episodes:,} episodes on alternating sides.")
    if len(folders) > 1 and any(r["greedy"] for r in results):
        print("Greedy policies repeat their games unless the env is random. --sample varies them.")
