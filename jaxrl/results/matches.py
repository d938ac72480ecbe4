"""Playing the policies of several runs against one another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.config.guidance import RANDOM, RunPolicy
from jaxrl.config.sweeps import to_data
from jaxrl.core import games
from jaxrl.display import Display
from jaxrl.errors import ConfigError
from jaxrl.results.report.statistics import t_interval
from jaxrl.results.scoring import score
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.stored import open_policies


def match(
    folders: Sequence[Path],
    *,
    episodes: int,
    member: int,
    best: bool,
    greedy: bool | None,
    seed: int,
) -> list[dict[str, Any]]:
    """Let each pair of runs play some episodes, with each on either side in half of them.

    The game is the evaluation env of the pair's first run. A lone run plays `random`.

    Returns:
        For each pair: the first one's mean return with a 95% t interval, the second one's, and the
        episodes in which the first got more than the second, as much, and less.
    """
    runs = [open_policies(RunFolder.existing(folder), Display().warn) for folder in folders]
    for folder, run in zip(folders, runs, strict=True):
        if games.sides(run.get(member, best).spec) is None:
            raise ConfigError(
                f"{folder} did not train on a game of two sides. A match needs two players, or two "
                "teams. To compare other runs, use jaxrl report."
            )
    results = []
    for first, second in itertools.combinations(range(max(len(runs), 2)), 2):
        other: Any = RANDOM
        if second < len(runs):
            other = to_data(RunPolicy(run=str(folders[second].resolve()), member=member, best=best))
        changes = {"evaluate.opponent": other, "evaluate.baselines": {}}
        try:
            (found,) = score(
                runs[first],
                changes,
                episodes=episodes,
                greedy=greedy,
                best=best,
                member=member,
                seed=seed,
                opponent_alike=True,
            )
        except ConfigError as error:
            if error.key != "evaluate.opponent":
                raise
            raise ConfigError(
                f"{folders[second]} cannot play {folders[first]}: {error.problem}"
            ) from None
        own, theirs = (found.episodes[None][name] for name in ("return", "opponent_return"))
        results.append(
            {
                "run": str(folders[first]),
                "opponent": str(folders[second]) if second < len(runs) else RANDOM,
                "episodes": episodes,
                "greedy": found.entry["greedy"],
                "mean_return": float(own.mean()),
                "interval": t_interval(own),
                "opponent_return": float(theirs.mean()),
                "wins": int(np.sum(own > theirs)),
                "draws": int(np.sum(own == theirs)),
                "losses": int(np.sum(own < theirs)),
            }
        )
    return results
