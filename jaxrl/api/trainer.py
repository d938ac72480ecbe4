"""The training loop in the user's hands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.loading import Overrides, Source
from jaxrl.config.sweeps import members
from jaxrl.core import games
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Minibatch
from jaxrl.display import Display
from jaxrl.engine.population import Population
from jaxrl.engine.state import State
from jaxrl.engine.status import MemberStats, StatusPoint
from jaxrl.envs.protocol import env_params
from jaxrl.errors import ConfigError
from jaxrl.plan.batches import MemberBatch, devices_for, idle_keys_of
from jaxrl.plan.groups import make_groups
from jaxrl.plan.loading import load_to_run
from jaxrl.plan.start import prepare
from jaxrl.plan.warm_start import first_weights
from jaxrl.results.policy import Policy, policy_of


@dataclasses.dataclass(frozen=True)
class Trace:
    """The data that one member's next iteration learns from. `Trainer.inspect` returns one."""

    _batches: Minibatch  # [epochs, minibatches, L, B, ...]

    @property
    def epochs(self) -> int:
        """The number of passes that the iteration makes over its data."""
        return int(self._batches.valid.any((1, 2, 3)).sum())

    def minibatches(self, epoch: int = 0) -> Iterator[Minibatch]:
        """Yield the minibatch of each gradient step, in order.

        Args:
            epoch: The epoch, counted from 0. An agent with replay has all its steps in epoch 0.

        Yields:
            NumPy arrays `[L, B, ...]` that hold `B` sequences of `L` steps. Without a recurrent
            core, `L` is 1.
        """
        if not 0 <= epoch < max(self.epochs, 1):
            raise ConfigError(
                f"This iteration has {self.epochs} epochs. Choose one from 0 to {self.epochs - 1}."
            )
        for index in np.flatnonzero(self._batches.valid[epoch].any((1, 2))):
            yield jax.tree.map(lambda x, index=index: x[epoch, index], self._batches)


class Trainer:
    """Trains all the members of a config one iteration at a time, in a loop that you write.

    `init` and `step` are pure functions, except that Python envs keep their own state. A state is
    a pytree whose leaves have a row for each member; with several compile groups it is a list of
    such trees. A trainer writes no files, evaluates nothing and calls no callbacks.

    Args:
        config: The name of a preset, the path of a config file, a dict, or a `Config`.
        overrides: Keys to change, as a dict like `{"agent.gamma": 0.9}` or as words like
            `["agent.gamma=0.9"]`.

    Attributes:
        config: The config, with every default filled in.
    """

    def __init__(self, config: Source, overrides: Overrides | None = None) -> None:
        self.config = load_to_run(config, overrides)
        self._batches: list[MemberBatch] = []
        with prepare(self.config) as builder:
            for group in make_groups(members(self.config), builder.envs):
                count, shards = len(group.members), group.config.runtime.env_shards
                unpadded = Population.plan(
                    count, devices_for(group)[:shards], shards, together=True
                )
                self._batches.append(builder.batch(group, count, unpadded))
        of_kernels = dict.fromkeys(t for batch in self._batches for t in batch.kernels.warnings)
        for text in (*idle_keys_of(self._batches), *of_kernels):
            Display().warn(text)
        self._hparams = [batch.hparams() for batch in self._batches]
        self._order = np.argsort([m.number for batch in self._batches for m in batch.group.members])

    def init(self) -> Any:
        """Return the state before training, which follows from the config's seeds."""
        pairs = zip(self._batches, self._hparams, strict=True)
        return self._joined(
            [b.program.init(hparams, first_weights(b, Display().warn)) for b, hparams in pairs]
        )

    def step(self, state: Any) -> tuple[Any, dict[str, Any]]:
        """Run one iteration of every member that has not stopped.

        Args:
            state: What `init` or the last `step` returned. It stays usable.

        Returns:
            The next state, and the metrics by name, each `[P]` for `P` members. Beside the columns
            of `metrics.csv` they hold `stopped`, which says whether a stop condition is met.
        """
        results = [
            self._step(*each)
            for each in zip(self._batches, self._hparams, self._split(state), strict=True)
        ]
        states, parts = zip(*results, strict=True)
        xp = _array_module(states[0])
        metrics = {
            name: xp.concatenate(
                [p.get(name, xp.full(len(p["iteration"]), xp.nan)) for p in parts]
            )[self._order]
            for name in dict.fromkeys(name for part in parts for name in part)
        }
        return self._joined(list(states)), metrics

    def _step(self, batch: MemberBatch, hparams: Any, state: State) -> tuple[State, dict[str, Any]]:
        xp, pbt = _array_module(state), batch.group.config.pbt
        until = xp.asarray(state.iteration) + 1
        select = xp.asarray(pbt is not None and until.max() % pbt.every_iterations == 0)
        state, status = batch.program.step(state, hparams, StatusPoint(until, until > 0, select))
        if (xp := _array_module(state)) is np:
            batch.group.env.raise_failure()
        stats = MemberStats.of(batch.outline.names, jax.tree.map(xp.asarray, status), xp)
        return state, stats.by_name(xp)

    def inspect(self, state: Any, member: int = 0, *, player: str | int | None = None) -> Trace:
        """Record what the next iteration would collect and learn from, without taking it.

        Args:
            state: What `init` or `step` returned.
            member: The member's number.
            player: In an env with several teams, a player of the one to look at.

        Returns:
            The minibatches, as the code that trains has recorded them. With `n` players in a team,
            `env_index` is `n` times the env's number, plus the player's place in the team.
        """
        batch, hparams, own, row = self._find(state, member)
        settings = batch.outline.names.named(np.asarray(batch.program.upcoming(own, hparams))[row])
        epochs = int(rounded(settings.get("epochs", 1)))
        batches: Any = batch.program.inspect(own, hparams, epochs)
        if isinstance(batches, dict) or player is not None:
            team, _ = games.find_player(spec := batch.group.env.spec, player)
            batches = (
                batches[games.teams(spec)[team].name] if isinstance(batches, dict) else batches
            )
        return Trace(jax.tree.map(lambda x: np.asarray(x[row]), batches))

    def policy(self, state: Any, member: int = 0, *, player: str | int | None = None) -> Policy:
        """Return a member's current policy.

        Args:
            state: What `init` or `step` returned.
            member: The member's number.
            player: In an env with several, the one whose policy it is.
        """
        batch, hparams, own, row = self._find(state, member)
        settings = batch.outline.names.named(np.asarray(batch.program.upcoming(own, hparams))[row])
        weights = jax.tree.map(lambda x: np.asarray(x[row]), own.learner.weights)
        bounds = batch.group.env.action_bounds(env_params(settings))
        return policy_of(batch.actor, weights, settings, bounds, player)

    def close(self) -> None:
        """Close the Python envs and end their worker processes."""
        for batch in self._batches:
            batch.program.close()

    def _find(self, state: Any, member: int) -> tuple[MemberBatch, Any, State, int]:
        for batch, hparams, own in zip(
            self._batches, self._hparams, self._split(state), strict=True
        ):
            numbers = [each.number for each in batch.group.members]
            if member in numbers:
                return batch, hparams, own, numbers.index(member)
        raise ConfigError(
            f"There is no member {member}. Choose one from 0 to {len(self._order) - 1}."
        )

    def _split(self, state: Any) -> list[State]:
        return [state] if len(self._batches) == 1 else state

    def _joined(self, states: list[State]) -> Any:
        return states[0] if len(states) == 1 else states


def _array_module(state: State) -> Any:
    return jnp if isinstance(state.iteration, jax.core.Tracer) else np
