"""`jaxrl export`, which writes a policy to a file of its own."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import Best, Folder, MemberNumber
from jaxrl.results.export import files


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="PATH", help="Such as policy.onnx or policy.bin.")],
    member: MemberNumber = 0,
    best: Best = False,
    batch: Annotated[
        int | None,
        typer.Option(metavar="N", help="Fix the batch size. Default: the file takes any size."),
    ] = None,
    player: Annotated[
        str | None, typer.Option(metavar="NAME", help="The player, in an env with several.")
    ] = None,
) -> None:
    """Write one member's greedy policy as a file for ONNX or JAX, which runs without jaxrl."""
    from jaxrl.config.secrets import masked
    from jaxrl.config.values import label

    summary = files.export(
        folder, out, member=member, best=best, batch=batch, player=player
    ).summary
    if len(summary) > 1:
        settings = label(masked(summary[member]["settings"]))
        print(f"Member {member} of {len(summary)} {settings}".strip(), file=sys.stderr)
    print(out)
