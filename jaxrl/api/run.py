"""Training a run, and opening one."""

from __future__ import annotations

import functools
import io
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.config.loading import Overrides, Source
from jaxrl.config.names import resolve
from jaxrl.config.schema import Config
from jaxrl.errors import ConfigError
from jaxrl.learn.build import make_actor
from jaxrl.results.policy import Policy
from jaxrl.results.saved import Policies
from jaxrl.run import training
from jaxrl.run.callbacks import Callback
from jaxrl.run.display import Display
from jaxrl.run.resuming import open_policies
from jaxrl.storage import documents
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.table import read_metrics

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """The results of a run: its config, its metrics and its policies.

    `train` and `load` return one.
    """

    def __init__(
        self, summary: dict[str, Any], policies: Policies, metrics: Path | io.BytesIO
    ) -> None:
        self._summary, self._policies, self._metrics = summary, policies, metrics

    @property
    def path(self) -> Path | None:
        """The run folder, or None if the run was trained without `out`."""
        return self._metrics.parent if isinstance(self._metrics, Path) else None

    @property
    def config(self) -> Config:
        """The run's config, with every default filled in."""
        return self._policies.config

    @property
    def summary(self) -> list[dict[str, Any]]:
        """A dict for each member, as in `summary.json`.

        It holds the member's seed, its swept settings, its counts, why it stopped, and its returns.
        """
        return self._summary["members"]

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """The table of `metrics.csv`, with a row for each member at each log point."""
        return read_metrics(self._metrics)

    def policy(self, member: int = 0, *, best: bool = False) -> Policy:
        """Return a member's trained policy. This needs no env.

        Args:
            member: The member's number, as in `summary`.
            best: Take the policy with the best evaluation in place of the final one.

        Raises:
            ConfigError: There is no such member, it has no checkpoint yet, or `best` is set and
                it was never evaluated.
        """
        saved = self._policies.get(member, best)
        actor = make_actor(self._configs[member], saved.spec)
        return Policy(actor, saved.weights(actor), saved.settings, saved.bounds)

    @functools.cached_property
    def _configs(self) -> list[Config]:
        """Each member's config with its network's classes, which a later edit does not change."""
        configs = {id(member.config): member.config for member in self._policies.members}
        for key, config in configs.items():
            network = config.network
            own = {"torso": network.has_custom_torso, "core": network.has_custom_core}
            found = {n: resolve(getattr(network, n), f"network.{n}") for n in own if own[n]}
            configs[key] = config.model_copy(update={"network": network.model_copy(update=found)})
        return [configs[id(member.config)] for member in self._policies.members]

    def __repr__(self) -> str:
        return f"Run({len(self.summary)} members, path={self.path})"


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


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, even one that is still being written.

    This imports none of the code that the run's config names, and unpickles nothing.

    Args:
        path: The run folder.

    Returns:
        The run, with the policies of its newest checkpoint.

    Raises:
        ConfigError: The folder holds no run, or its files are damaged.
    """
    folder = RunFolder.existing(path)
    return Run(
        documents.read(folder.summary, documents.Summary),
        open_policies(folder, Display().warn),
        folder.metrics,
    )
