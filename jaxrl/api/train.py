"""`jaxrl.train`."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence

from jaxrl.config.loading import Overrides, Source
from jaxrl.errors import ConfigError
from jaxrl.results.run import Run
from jaxrl.run import training
from jaxrl.run.callbacks import Callback
from jaxrl.storage.folder import RunFolder


def train(
    config: Source,
    overrides: Overrides | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    accept_edits: bool = False,
    callbacks: Sequence[Callback | str] = (),
    progress: bool = True,
) -> Run:
    """Train every member of a config, as `jaxrl train` does.

    On Ctrl-C or SIGTERM the run is saved, and then `KeyboardInterrupt` or `SystemExit` is raised.
    If an env, an evaluation or a callback fails, the run is saved too, and the error carries the
    `Run` as `error.run`.

    Args:
        config: The name of a preset, the path of a config file or a run folder, a dict, or a
            `Config`.
        overrides: Keys to change, as a dict like `{"agent.gamma": 0.9}` or as words like
            `["agent.gamma=0.9"]`.
        out: The run folder to write. Without one, the results stay in memory.
        resume: Continue from the newest checkpoint in `out`, or start if there is none.
        accept_edits: Resume although your code has changed since. Every env is then built anew.
        callbacks: Functions that are called with a `Progress` at each log point, after those that
            the config names. One that returns True stops the run.
        progress: Print the plan, and show a progress bar.

    Returns:
        The run, finished or stopped by a callback.

    Raises:
        ConfigError: The config or a callback cannot work, `out` holds a run already and
            `resume` is not set, or that run's code has been edited. This is found out before
            training.
    """
    if resume and out is None:
        raise ConfigError("resume needs the run's folder. Pass it as out=.")
    folder = None if out is None else RunFolder(out)
    outcome = training.run(
        config,
        overrides,
        folder,
        resume=resume,
        accept_edits=accept_edits,
        callbacks=callbacks,
        progress=progress,
    )
    run = Run(outcome.summary, outcome.policies, folder.metrics if folder else outcome.metrics)
    _ = run._configs  # now, while the code is that of this run
    if outcome.error:
        vars(outcome.error)["run"] = run
        raise outcome.error
    if outcome.signal:
        raise (
            KeyboardInterrupt
            if outcome.signal == signal.SIGINT
            else SystemExit(128 + outcome.signal)
        )
    return run
