"""`jaxrl train` and `jaxrl resume`."""

import itertools
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from jaxrl.cli.arguments import ConfigArgument, Folder, OutFolder, Overrides
from jaxrl.errors import ConfigError
from jaxrl.storage.folder import RunFolder

DIVERGED = 3
AcceptEdits = Annotated[
    bool,
    typer.Option("--accept-edits", help="Resume although your code has changed, with new envs."),
]


def new_folder(config: str) -> Path:
    """Return an unused path under `runs/`, named after the config and the time."""
    name = f"runs/{Path(config).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    out: OutFolder = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue if DIR has a checkpoint, else start.")
    ] = False,
    accept_edits: AcceptEdits = False,
) -> None:
    """Train a population and write its run folder."""
    from jaxrl.plan.loading import load_to_run

    if resume and out is None:
        raise ConfigError("--resume needs the run's folder. Add --out DIR.")
    folder = RunFolder(out or new_folder(config))
    folder.require_unused(resume)
    is_new = not (resume and folder.holds_run)
    if is_new and load_to_run(config, overrides, join=bool(out)).runtime.distributed and not out:
        raise ConfigError("All processes of a run share one folder. Add --out DIR.")
    _run(config, overrides, folder, resume, accept_edits)


def resume(folder: Folder, overrides: Overrides = None, accept_edits: AcceptEdits = False) -> None:
    """Continue a run from its newest checkpoint. A larger stop.KEY extends it."""
    found = RunFolder.existing(folder)
    _run(str(found.config), overrides, found, True, accept_edits)


def _run(
    config: str, overrides: list[str] | None, folder: RunFolder, resume: bool, accept_edits: bool
) -> None:
    import jax

    from jaxrl.cli.tables import closing_table
    from jaxrl.run import training

    outcome = training.run(config, overrides, folder, resume=resume, accept_edits=accept_edits)
    if outcome.error:
        raise outcome.error
    members = outcome.summary["members"]
    if jax.process_index() == 0:
        print(closing_table(outcome.summary))
        if outcome.signal:
            print(
                "Interrupted and saved. Continue with: jaxrl resume "
                f"{shlex.quote(str(folder.path))}"
            )
        else:
            print(f"Run folder: {folder.path}")
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)
    if any(member["stopped_by"] == "diverged" for member in members):
        raise typer.Exit(DIVERGED)
