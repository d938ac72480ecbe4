"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigArgument = Annotated[
    str, typer.Argument(help="A YAML, TOML or JSON file, or a preset's name.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
OutFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME-TIME.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MemberNumber = Annotated[int, typer.Option("--member", metavar="N", help="The member.")]
Best = Annotated[bool, typer.Option("--best", help="The best evaluated policy, not the final one.")]
Seed = Annotated[int, typer.Option(min=0, max=2**30, metavar="N", help="Chooses the episodes.")]
Greedy = Annotated[
    bool | None,
    typer.Option(
        "--greedy/--sample",
        help="Take the best action, or draw one as in training. Default: evaluate.greedy.",
        show_default=False,
    ),
]
