"""What the host learns of a population at a log point, and the window of metrics behind it."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import counters
from jaxrl.core.counters import Counts
from jaxrl.core.schedules import rounded
from jaxrl.core.types import AnyArray, Settings
from jaxrl.engine import stopping
from jaxrl.engine.state import State


class Names(NamedTuple):
    """The names of a member's settings `[S]` and of the rows of its log window, in their order."""

    settings: tuple[str, ...]
    metrics: tuple[str, ...]

    def named(self, values: AnyArray) -> Settings:
        """Return the settings by name, from their values `[S, ...]`."""
        return {name: values[i] for i, name in enumerate(self.settings)}


class StatusPoint(NamedTuple):
    """An iteration at which the device records its status, and what else happens there."""

    until: np.ndarray  # [padded] iterations; 0 holds a member still
    flush: np.ndarray  # [padded] bool: start a new log window
    select: np.bool_ = np.False_  # a round of population-based training


class Status(NamedTuple):
    """The members' numbers at a status point, in only two arrays, since each transfer has a price.

    A chunk's status has a second axis, `[P, points, ...]`.
    """

    whole: AnyArray  # [P, 4 + 2 * counts] iteration, stop code, fault, parent, the counts' words
    real: AnyArray  # [P, 1 + S + 2 * metrics] the recent return, the settings, then the window

    @classmethod
    def of(cls, state: State, code: Array) -> Status:
        """Read the status of a population whose members have these stop codes `[P]`."""
        parent = jnp.full_like(code, -1) if state.evolution is None else state.evolution.parent
        whole = [jnp.stack([state.iteration, code, state.fault, parent], 1), *state.counts]
        recent, _ = jax.vmap(stopping.recent_return)(state.recent)
        real = [recent[:, None], state.settings, state.window.reshape(len(code), -1)]
        return cls(jnp.concatenate(whole, 1), jnp.concatenate(real, 1))

    def at(self, point: int) -> Status:
        return Status(self.whole[:, point], self.real[:, point])

    @property
    def iteration(self) -> AnyArray:
        return self.whole[..., 0]

    @property
    def stop_code(self) -> AnyArray:
        return self.whole[..., 1]


class MemberStats(NamedTuple):
    """A status by name, `[P]` each."""

    iteration: AnyArray
    stop_code: AnyArray
    fault: AnyArray
    parent: AnyArray
    counts: dict[str, AnyArray]  # [P, 2] words
    recent_return: AnyArray
    settings: dict[str, AnyArray]
    metrics: dict[str, AnyArray]  # NaN where nothing was counted

    @classmethod
    def of(cls, names: Names, status: Status, xp: ModuleType = np) -> MemberStats:
        """Unpack a status. `xp` is NumPy, or `jax.numpy` for one that is traced."""
        whole, real = status
        counts = {name: whole[:, 4 + 2 * i : 6 + 2 * i] for i, name in enumerate(Counts._fields)}
        settings = names.named(real[:, 1:].T)
        if "epochs" in settings:
            settings["epochs"] = rounded(settings["epochs"])
        window = real[:, 1 + len(settings) :]
        counted = window[:, 1::2] > 0  # nothing is divided by NaN, which would spoil a derivative
        means = xp.where(counted, window[:, ::2] / xp.where(counted, window[:, 1::2], 1), xp.nan)
        named = dict(zip(names.metrics, means.T, strict=True))
        iteration, code, fault, parent = whole[:, :4].T
        return cls(iteration, code, fault, parent, counts, real[:, 0], settings, named)

    def by_name(self, xp: ModuleType = np) -> dict[str, AnyArray]:
        """Return the metrics as users get them. JAX has no int64, so its counts are float32."""
        counts = {
            name: counters.to_int(x) if xp is np else x[:, 0] * float(counters.WORD) + x[:, 1]
            for name, x in self.counts.items()
        }
        first = {"iteration": self.iteration, "stopped": self.stop_code > 0}
        return first | counts | self.metrics | self.settings


def written(window: Any) -> Any:
    """Mark windows `[..., metrics, 2]`, in NumPy or in JAX, as written to the log.

    They get negative counts and are not cleared, since a short iteration may follow.
    """
    xp = window.__array_namespace__()
    return xp.where(xp.arange(2) == 1, -xp.abs(window), window)


def reopened(window: Array, share: Array) -> Array:
    """Return a window that the next iteration can be added to, given that iteration's `share`.

    A window that is `written` starts anew. But the few steps of a short iteration would make a
    wild last row of the log by themselves, so the written figures stand in for those it lacks.
    """
    lacking = jnp.where(share < 1, (1 - share) * jnp.where(jnp.arange(2) == 1, -window, window), 0)
    return jnp.where(window[:, 1:] < 0, lacking, window)
