"""`jaxrl render`, which draws an episode of a trained policy."""

from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import Best, Folder, MemberNumber, Overrides, Seed
from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder


def render(
    folder: Folder,
    overrides: Overrides = None,
    member: MemberNumber = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.gif", help="Default: DIR/member-N.gif.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="The most steps to draw.")] = 500,
    best: Best = False,
    seed: Seed = 0,
) -> None:
    """Draw one greedy episode as a GIF."""
    out = out or folder.expanduser() / f"member-{member}.gif"
    if out.suffix.lower() != ".gif":
        raise ConfigError(f"{out}: render writes a GIF. End --out in .gif.")
    RunFolder.existing(folder).prepare_output(out)

    from jaxrl.api.animation import animate
    from jaxrl.api.run import load

    gif, frames, episode_return = animate(load(folder), member, best, overrides or [], seed, steps)
    files.replace(out, gif)
    print(f"{out}: {frames} frames, return {episode_return:.5g}")
