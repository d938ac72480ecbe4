"""`jaxrl record`, which writes a trained policy's episodes as demonstrations."""

from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import Best, Folder, Greedy, MemberNumber, Overrides, Seed
from jaxrl.errors import ConfigError
from jaxrl.storage.folder import RunFolder


def record(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="An .npz file.")],
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(min=1, max=10**7, metavar="N", help="Episodes.")] = 100,
    member: MemberNumber = 0,
    greedy: Greedy = None,
    best: Best = False,
    seed: Seed = 0,
) -> None:
    """Record a policy's episodes on its training env, for demonstrations.source."""
    if out.suffix.lower() != ".npz":
        raise ConfigError(f"{out}: record writes NumPy's format. End --out in .npz.")
    found = RunFolder.existing(folder)
    found.prepare_output(out)

    from jaxrl.config.values import counted
    from jaxrl.display import Display, rounded
    from jaxrl.plan import runtime
    from jaxrl.results import recording
    from jaxrl.results.run import load
    from jaxrl.storage import datasets
    from jaxrl.storage.code import env_notes

    run, changes = load(folder), overrides or []
    runtime.start(run.config.runtime, join=False)
    for text in env_notes(found.path, changes):
        Display().warn(text)
    arrays, mean = recording.record(
        run, changes, episodes=episodes, member=member, best=best, greedy=greedy, seed=seed
    )
    datasets.write(out, arrays)
    steps = counted(len(arrays["reward"]), "step")
    print(f"{out}: {counted(episodes, 'episode')}, {steps}, mean return {rounded(mean, 5)}")
