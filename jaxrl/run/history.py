"""What the host knows of each member of a batch. It is saved with the device's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.types import Weights
from jaxrl.engine.evaluation import Evaluation


class Latest(NamedTuple):
    """Each member's last evaluation, `[P]`."""

    iteration: np.ndarray
    columns: dict[str, np.ndarray]

    def at(self, iteration: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return these columns, with NaN for the members that were not evaluated at `iteration`."""
        return {
            k: np.where(self.iteration == iteration, self.columns.get(k, np.nan), np.nan)
            for k in names
        }


@dataclasses.dataclass
class MemberHistory:
    """Each member's training time, last evaluation and best policy. Every array is `[P, ...]`.

    Checkpoints store these arrays under the prefix "ledger".
    """

    seconds: np.ndarray
    logged: np.ndarray  # the iteration of the last row
    evaluated: np.ndarray  # the iteration of the last evaluation
    eval_return: np.ndarray
    best_return: np.ndarray
    best_iteration: np.ndarray
    best: Weights
    figures: dict[str, np.ndarray] = dataclasses.field(
        default_factory=dict
    )  # of the last evaluation

    @classmethod
    def blank(cls, members: int, like: Weights) -> MemberHistory:
        """Return the history before training. `like` has the shapes of one member's weights."""

        def full(value: Any) -> np.ndarray:
            return np.full(members, value)

        best = jax.tree.map(lambda x: np.zeros((members, *x.shape), x.dtype), like)
        return cls(full(0.0), full(0), full(-1), full(np.nan), full(np.nan), full(-1), best)

    def note(
        self,
        result: Evaluation,
        iterations: np.ndarray,
        weights: Weights,
        which: np.ndarray,
        contends: np.ndarray,
    ) -> None:
        """Record an evaluation of the members in the mask `which`, and keep any new best policy.

        Of two equally good policies the later is kept. If the best policy is evaluated again, its
        new return replaces the old one. A policy outside the mask `contends` is the best only until
        the next evaluation, and only if none has contended yet; its `best_return` is NaN.
        """
        mean = result.mean[: len(which)]
        again = self.best_iteration == iterations
        wins = np.isnan(self.best_return) | (contends & (mean >= self.best_return))
        better = which & np.isfinite(mean) & (again | wins)
        self.evaluated[which], self.eval_return[which] = iterations[which], mean[which]
        for name, values in result.figures().items():
            self.figures[name] = np.where(
                which, values[: len(which)], self.figures.get(name, np.nan)
            )
        self.best_return[better] = np.where(contends, mean, np.nan)[better]
        self.best_iteration[better] = iterations[better]
        for best, new in zip(jax.tree.leaves(self.best), jax.tree.leaves(weights), strict=True):
            np.copyto(best.T, new.T, where=better)

    def latest(self) -> Latest:
        """Copy each member's last evaluation."""
        columns = {"eval_return": self.eval_return, **self.figures}
        return Latest(self.evaluated.copy(), {name: x.copy() for name, x in columns.items()})

    def to_named(self) -> dict[str, np.ndarray]:
        """Return the arrays by their names in a checkpoint. Orbax copies them before it writes."""
        return trees.to_named("ledger", vars(self))

    @classmethod
    def from_named(
        cls, arrays: Mapping[str, np.ndarray], members: int, like: Weights
    ) -> MemberHistory:
        """Read the history back from a checkpoint's arrays."""
        plain = {
            f.name: np.array(arrays[f"ledger.{f.name}"])
            for f in dataclasses.fields(cls)
            if f.name not in ("best", "figures")
        }
        best = trees.from_named("ledger.best", arrays, cls.blank(1, like).best, members)
        prefix = "ledger.figures."
        names = {
            k: k.removeprefix(prefix).replace("|", "/") for k in arrays if k.startswith(prefix)
        }
        return cls(
            **plain, best=best, figures={name: np.array(arrays[k]) for k, name in names.items()}
        )
