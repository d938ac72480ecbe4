"""Evaluation, with a fixed quota for each env: the first episodes to finish are the short ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import games
from jaxrl.core.control import for_any_member
from jaxrl.core.types import AnyArray, Settings
from jaxrl.engine.jax_collector import RandomDraws, RunnerState, act_and_step, reset_envs
from jaxrl.envs.protocol import Env, JaxEnv
from jaxrl.learn.controllers import Controller, Player, Uniform
from jaxrl.learn.teams.versus import Versus, plays_itself

MOST_ENVS = 128


class Opponent(NamedTuple):
    """Who plays the other side of a game in an evaluation."""

    controller: Controller
    numbers: Any  # [P, ...] in NumPy


class EvaluationEnv(NamedTuple):
    """The env on which a program's members are evaluated."""

    env: Env
    settings: dict[str, Any]  # the env parameters that do not follow a member's own
    capped: bool  # its episodes are cut, since it has no time limit
    info_keys: tuple[str, ...] = ()  # its `log_info`
    opponent: Opponent | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for envs on which the same compiled evaluation runs."""
        other = self.opponent and ("random" if self._is_random else self.opponent.controller)
        return self.env.key, self.capped, self.info_keys, other, *self.settings.items()

    @property
    def _is_random(self) -> bool:
        return self.opponent is not None and isinstance(self.opponent.controller, Uniform)

    @property
    def is_built_in(self) -> bool:
        """Whether nothing of the user's is traced for it."""
        return self.env.is_built_in and (self.opponent is None or self._is_random)

    @property
    def players(self) -> tuple[str, ...]:
        return self.env.spec.game.players if self.env.spec.game else ()

    @property
    def columns(self) -> tuple[str, ...]:
        """What `Scores.info` sums: the keys of `info`, and each player's and opponent's rewards."""
        return (*self.info_keys, *self.players, *["opponent"] * bool(self.opponent))

    def facing(self, player: Player, greedy: bool) -> tuple[Player, bool]:
        """Return `player` with any opponent, and whether that needs no noise."""
        if self.opponent is None:
            return player, greedy
        bounds = self.env.action_bounds({})
        return Versus(self.env.spec, player, self.opponent.controller, bounds, greedy), False

    def weights(self, who: Contestants) -> Any:
        """Return the weights for the result of `facing`. The opponent is in every episode."""
        if self.opponent is None:
            return who.weights
        return who.weights, who.opponent, jnp.ones(who.seeds.shape)

    def scored(self, outcome: Any, info: Any, carry: Any, xp: Any) -> tuple[Any, list[Any]]:
        """Return a step's reward `[N]` and its `columns`. `carry` is the one after the step."""
        logged = [info[name] for name in self.info_keys]
        if not self.players:
            return outcome.reward, logged
        rewards = outcome.next_obs[games.REWARDS]
        own = plays_itself(self.env.spec, carry) if self.opponent else xp.ones(rewards.shape, bool)
        logged += list(xp.where(own, rewards, xp.nan).T)
        logged += [xp.mean(rewards, -1, where=~own)] if self.opponent else []
        return xp.mean(rewards, -1, where=own), logged


class Scores(NamedTuple):
    """The sums of some episodes `[...]`, each of which may still be in play."""

    total: Any
    length: Any
    info: Any  # [..., keys, 3] each one's total, the steps that gave it, and its last value

    @classmethod
    def blank(cls, shape: tuple[int, ...], keys: Sequence[str]) -> Scores:
        zeros = functools.partial(np.zeros, dtype=np.float32)
        return cls(zeros(shape), zeros(shape), zeros((*shape, len(keys), 3)))

    def step(self, reward: Any, info: Sequence[Any], valid: Any, xp: Any = jnp) -> Scores:
        """Add one step. An entry of `info` is NaN where the env gave none."""
        sums = self.info
        if info:
            values = xp.stack(info, -1)
            given = ~xp.isnan(values)
            after = [sums[..., 0] + xp.where(given, values, 0), sums[..., 1] + given, values]
            sums = xp.where(valid[..., None, None], xp.stack(after, -1), sums)
        return Scores(self.total + xp.where(valid, reward, 0), self.length + valid, sums)


class Contestants(NamedTuple):
    """The policies to evaluate, `[P, ...]`. `Program.evaluate` takes them placed on the devices."""

    weights: Any  # a `Weights`, or the numbers of a `Controller`
    seeds: AnyArray
    streams: AnyArray  # uint32; with the seed, this number picks the episodes
    values: AnyArray  # [P, S] the settings
    opponent: Any = None  # the numbers of any `Opponent`, which `Program.evaluate` puts in


class Evaluation(NamedTuple):
    """The result of each member's episodes, `[P, episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray
    info: Mapping[str, np.ndarray]  # [P, episodes, 3] by key, as in `Scores`
    players: Mapping[str, np.ndarray] = {}  # each one's returns; NaN where the opponent had it
    opponent: np.ndarray | None = None  # its returns

    @classmethod
    def of(cls, scores: Scores, episodes: int, on: EvaluationEnv) -> Evaluation:
        """Read scores `[P, rounds, N]`, in which the last round may have envs that did not play."""
        total, length, info = (
            x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:])[:, :episodes].astype(float)
            for x in scores
        )
        logged = {key: info[:, :, i] for i, key in enumerate(on.info_keys)}
        paid = np.where(info[..., 1] > 0, info[..., 0], np.nan)[..., len(logged) :]
        players = {name: paid[..., i] for i, name in enumerate(on.players)}
        return cls(
            total, length.astype(int), logged, players, paid[..., -1] if on.opponent else None
        )

    @property
    def mean(self) -> np.ndarray:
        """Each member's mean return, `[P]`."""
        return self.returns.mean(1)

    def figures(self) -> dict[str, np.ndarray]:
        """Return each member's `eval_info_KEY` over the steps, and the others over the episodes."""
        found = {}
        for key, sums in self.info.items():
            total, count, last = np.moveaxis(sums, -1, 0)
            found[f"eval_info_{key}"] = _ratio(total.sum(1), count.sum(1))
            found[f"eval_info_{key}_final"] = _mean(last)
        return found | {f"eval_return/{name}": _mean(x) for name, x in self.players.items()}

    def by_episode(self) -> dict[str, np.ndarray]:
        """Return the columns of a table with a row for each episode, each `[P, episodes]`."""
        found = {"return": self.returns, "length": self.lengths}
        for key, sums in self.info.items():
            found[f"info_{key}"] = _ratio(sums[..., 0], sums[..., 1])
            found[f"info_{key}_final"] = sums[..., 2]
        found |= {} if self.opponent is None else {"opponent_return": self.opponent}
        return found | {f"return/{name}": x for name, x in self.players.items()}


def figure_names(on: EvaluationEnv) -> list[str]:
    """List the names of `Evaluation.figures`."""
    info = [f"eval_info_{key}{suffix}" for key in on.info_keys for suffix in ("", "_final")]
    return [*info, *(f"eval_return/{name}" for name in on.players)]


def _mean(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, 1), (~np.isnan(values)).sum(1))


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


def quotas(episodes: int, envs: int) -> np.ndarray:
    """Share some episodes out among at most that many envs."""
    envs = min(envs, episodes)
    return (episodes // envs + (np.arange(envs) < episodes % envs)).astype(np.int32)


def evaluate(
    on: EvaluationEnv,
    player: Player,
    episodes: int,
    greedy: bool,
    weights: Any,
    key: Array,
    settings: Settings,
) -> Scores:
    """Play `episodes` episodes with one member's weights, and return their scores `[rounds, N]`.

    In a round each env plays one episode from a reset. So the randomness of an episode does not
    depend on how long others took, and every policy meets the same.
    """
    env, quota, settings = on.env, quotas(episodes, MOST_ENVS), settings | on.settings
    assert isinstance(env, JaxEnv)
    player, greedy = on.facing(player, greedy)
    count, forward = len(quota), player.bind(weights)

    def play(number: Array) -> Scores:
        reset_key, own = jax.random.split(jax.random.fold_in(key, number) if quota[0] > 1 else key)
        start = reset_envs(env, reset_key, count, settings)
        runners = RunnerState(*start, jnp.ones(count, bool), jnp.int32(number < quota))

        def step(loop: tuple[Array, RunnerState, Array, Scores]) -> tuple[Any, ...]:
            time, runners, carry, scores = loop
            keys = jax.random.split(jax.random.fold_in(own, time), (3, count))
            draws = RandomDraws(
                None if greedy else player.noise(keys[0, 0], (count,)), keys[1], start
            )
            runners, carry, (seen, info) = act_and_step(
                env, player, True, forward, runners, carry, draws, settings
            )
            scores = scores.step(*on.scored(seen, info, carry, jnp), seen.valid)
            return time + 1, runners, carry, scores

        carry, scores = jnp.zeros((count, player.carry_size)), Scores.blank((count,), on.columns)
        first = jnp.int32(0), runners, carry, scores
        return lax.while_loop(lambda loop: for_any_member((loop[1].quota > 0).any()), step, first)[
            3
        ]

    return lax.map(play, jnp.arange(quota[0]))
