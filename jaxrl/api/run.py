"""Training a run, and opening one."""

from __future__ import annotations

import functools
import io
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.api.policy import Policy
from jaxrl.build.agents import make_actor
from jaxrl.config.loading import Overrides, Source
from jaxrl.config.schema import Config
from jaxrl.errors import ConfigError
from jaxrl.running import training
from jaxrl.running.context import Callbacks
from jaxrl.running.display import Display
from jaxrl.running.resuming import open_policies
from jaxrl.running.saved import Policies
from jaxrl.storage import documents
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.table import read_metrics

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """The results of a run. `train` and `load` make one."""

    def __init__(
        self, summary: dict[str, Any], policies: Policies, metrics: Path | io.BytesIO
    ) -> None:
        self._summary, self._policies, self._metrics = summary, policies, metrics

    @property
    def path(self) -> Path | None:
        """The run folder, if there is one."""
        return self._metrics.parent if isinstance(self._metrics, Path) else None

    @property
    def config(self) -> Config:
        return self._policies.config

    @property
    def summary(self) -> list[dict[str, Any]]:
        """The members of `summary.json`."""
        return self._summary["members"]

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """`metrics.csv`."""
        return read_metrics(self._metrics)

    def policy(self, member: int = 0, *, best: bool = False) -> Policy:
        """A member's final policy, or its best evaluated one."""
        saved = self._policies.get(member, best)
        actor = make_actor(self._policies.members[member].config, saved.spec)
        return Policy(actor, saved.weights(actor), saved.settings, saved.bounds)

    def __repr__(self) -> str:
        return f"Run({len(self.summary)} members, path={self.path})"


def train(
    config: Source,
    overrides: Overrides | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callbacks: Callbacks = (),
    progress: bool = True,
) -> Run:
    """Train a preset, a config file, a dict or a `Config`. Without `out`, nothing is written.

    Each callback is called at each log point, and stops the run by returning True. On Ctrl-C or
    SIGTERM the run is saved, and then KeyboardInterrupt or SystemExit is raised. If an env, an
    evaluation or a callback fails, the run is saved too, and the error has it as `error.run`.
    """
    if resume and out is None:
        raise ConfigError("resume needs the run's folder. Pass it as out=.")
    folder = None if out is None else RunFolder(out)
    outcome = training.run(
        config, overrides, folder, resume=resume, callbacks=callbacks, progress=progress
    )
    run = Run(outcome.summary, outcome.policies, folder.metrics if folder else outcome.metrics)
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


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, also while it is written. This imports no env and unpickles nothing."""
    folder = RunFolder.existing(path)
    return Run(
        documents.read(folder.summary, documents.Summary),
        open_policies(folder, Display().warn),
        folder.metrics,
    )
