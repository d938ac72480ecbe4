"""`jaxrl export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import Best, Folder, MemberNumber
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file to write.")],
    member: MemberNumber = 0,
    best: Best = False,
) -> None:
    """Write one member's greedy policy as a file that JAX runs without jaxrl."""
    RunFolder.existing(folder).prepare_output(out)

    from jaxrl.api.policy import exported
    from jaxrl.api.run import load
    from jaxrl.config.values import label

    run = load(folder)
    files.replace(out, exported(run.policy(member, best=best)))
    if len(run.summary) > 1:
        settings = label(run.summary[member]["settings"])
        print(f"Member {member} of {len(run.summary)} {settings}".strip(), file=sys.stderr)
    print(out)
