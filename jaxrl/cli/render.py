"""`jaxrl render`, which draws an episode of a trained policy."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import Best, Folder, Greedy, MemberNumber, Overrides, Seed
from jaxrl.errors import ConfigError
from jaxrl.storage import files
from jaxrl.storage.folder import RunFolder

# Each format, with the package that writes it and the extra that installs that.
_FORMATS = {".gif": ("PIL", ""), ".mp4": ("imageio_ffmpeg", "render"), ".html": ("brax", "brax")}


def render(
    folder: Folder,
    overrides: Overrides = None,
    member: MemberNumber = 0,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .gif, .mp4 or .html file. Default: DIR/member-N.gif."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="The most steps to draw.")] = 500,
    greedy: Greedy = None,
    best: Best = False,
    seed: Seed = 0,
) -> None:
    """Draw one episode as a GIF or an MP4 video, or for MuJoCo and Brax as a web page."""
    out = out or folder.expanduser() / f"member-{member}.gif"
    suffix = out.suffix.lower()
    if suffix not in _FORMATS:
        raise ConfigError(f"{out}: render cannot write this. End --out in .gif, .mp4 or .html.")
    package, extra = _FORMATS[suffix]
    if importlib.util.find_spec(package) is None:
        raise ConfigError(
            f"{out}: this format needs the {extra} extra. In a clone of jaxrl, run: "
            f'pip install ".[{extra}]"'
        )
    RunFolder.existing(folder).prepare_output(out)

    from jaxrl.display import Display, rounded
    from jaxrl.plan import runtime
    from jaxrl.results.animation import animate
    from jaxrl.results.run import load
    from jaxrl.storage.code import env_notes

    run, changes = load(folder), overrides or []
    runtime.start(run.config.runtime)
    for text in env_notes(RunFolder(folder).path, changes):
        Display().warn(text)
    animation = animate(
        run, suffix, changes, member=member, best=best, greedy=greedy, seed=seed, steps=steps
    )
    files.replace(out, animation.data)
    returns = (rounded(x, 5) + f" for {name}" * bool(name) for name, x in animation.returns.items())
    print(f"{out}: {animation.frames} frames, return {', '.join(returns)}")
