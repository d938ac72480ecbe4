"""A run's results, in memory or from its folder."""

from __future__ import annotations

import functools
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.config.names import resolve
from jaxrl.config.schema import Config
from jaxrl.display import Display
from jaxrl.learn.actor import WeightLayout
from jaxrl.results.policy import Policy, policy_of
from jaxrl.storage import documents
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.saved import Policies
from jaxrl.storage.stored import open_policies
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

    def policy(
        self, member: int = 0, *, best: bool = False, player: str | int | None = None
    ) -> Policy:
        """Return a member's trained policy. This needs no env.

        Args:
            member: The member's number, as in `summary`.
            best: Take the policy with the best evaluation in place of the final one.
            player: In an env with several, the one whose policy it is.

        Raises:
            ConfigError: There is no such member or player, it has no checkpoint yet, or `best` is
                set and it was never evaluated.
        """
        return policy_of(*self._loaded(member, best), player)

    def _loaded(self, member: int, best: bool) -> tuple[Any, Any, Any, Any]:
        """Return the arguments of a `Policy`. In a game, that acts for all players."""
        from jaxrl.learn.build import make_players  # it imports Flax, which training may not need

        saved = self._policies.get(member, best)
        actor = make_players(self._configs[member], saved.spec)
        return actor, saved.weights(WeightLayout.of(actor)), saved.settings, saved.bounds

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
