"""The collector, which alone knows about envs. The loop sees only its streams of experience.

A collector gives rollouts `[T, N, ...]` of `N` streams with a mask of the valid steps. It counts
the env steps and the episodes itself, and measures what is logged about play. For a game it gives a
rollout for each team, with a stream for each player of each env.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.config.players import PAST_SHARE
from jaxrl.core import games
from jaxrl.core.reductions import Shards, tally
from jaxrl.core.returns import episode_sums
from jaxrl.core.spaces import Discrete, choice_sizes, named_leaves, parts_of
from jaxrl.core.types import Advice, Observation, Rollout, Settings, Weights, rollout_shapes
from jaxrl.engine.held_noise import held_noise
from jaxrl.engine.state import EnvStates, Fault
from jaxrl.engine.streams import Streams
from jaxrl.engine.teaching import Taught
from jaxrl.envs.protocol import TRAINING_REWARD, TRAINING_TERMINATED, Env
from jaxrl.learn.actor import Actor
from jaxrl.learn.controllers import Player
from jaxrl.learn.teams.lineup import Lineup
from jaxrl.learn.teams.versus import Past, Versus, plays_itself

_MOST_SHARES = 64  # choices, up to which the share of each is logged

Info = dict[str, Array]  # [T, N] for each logged key of the env's `info`
Draws = Any  # a tree of arrays: all that a collector's `play` needs beside the weights


class IterationInputs(NamedTuple):
    """What a member is to do in one iteration."""

    active: Array  # false once it has stopped: then the iteration changes nothing
    values: Array  # [S] its settings
    quota: Array  # [N] the steps, or whole episodes, of each env
    share: Array  # of a full iteration's steps; exactly 1 unless the budget ends within it
    keys: Array  # for actions, steps, resets and learning
    iteration: Array | None = None  # if noise is held; the first key is then the same in all


class Played(NamedTuple):
    """All that the counts and metrics need of a rollout. It is small, with no observations."""

    reward: Array  # [T, N]
    valid: Array  # [T, N]
    ended: Array  # [T, N] the step is valid, and the last of its episode
    action: Array  # [T, N, A]
    info: Info
    returns: Array  # [N] each env's total over the episodes that ended
    lengths: Array  # [N] the same for their lengths
    observation_size: Array  # [N] the largest input of the network after the rollout
    players: Array | None = None  # [N, players, 2] the total and the number of each one's returns


class Experience(NamedTuple):
    """What one iteration's play gives."""

    envs: EnvStates  # after it
    rollout: Any  # to learn from: a `Rollout`, or a tuple with each team's
    played: Played
    fault: Array  # a `Fault`, if an observation or a reward was not finite


@dataclasses.dataclass(frozen=True, eq=False)
class Collector(abc.ABC):
    """Plays one member's envs on one shard. A subclass says how the envs are stepped."""

    env: Env
    actor: Actor | Lineup
    num_envs: int  # on one shard
    steps: int  # the rollout's length; with whole episodes, the most it can be
    episodes_per_env: int | None
    info_keys: tuple[str, ...]
    shards: Shards
    _: dataclasses.KW_ONLY
    taught: Taught | None = None  # the actor with its teacher
    teacher_numbers: Any = None  # within a trace; see `TrainingSetup.given`
    hold_noise: int = 1  # the most steps for which the player's noise stays the same
    streams: Streams | None = None  # of a game
    versus: Versus | None = None  # the actor, any teacher, and its earlier versions
    past: Past | None = None  # within a trace; see `TrainingSetup.facing`

    @abc.abstractmethod
    def reset(self, key: Array, settings: Settings) -> tuple[Observation, Any]:
        """Return the envs' first observations and states, each `[N, ...]`."""

    @abc.abstractmethod
    def draws(self, envs: EnvStates, inputs: IterationInputs, settings: Settings) -> Draws:
        """Draw all of an iteration's random numbers. Of `envs`, only the sizes matter."""

    @abc.abstractmethod
    def step_envs(
        self, weights: Any, envs: EnvStates, quota: Array, draws: Draws, settings: Settings
    ) -> tuple[EnvStates, Rollout, Info]:
        """Take one iteration's steps with the `player`. Return the envs, and their raw record."""

    @abc.abstractmethod
    def noise_of(self, draws: Draws) -> Array:
        """Return the player's noise for each step of that record, `[T, N, ...]`."""

    @property
    def player(self) -> Player:
        """What acts in the envs."""
        return self.versus or self.taught or self.actor

    def numbers(self, weights: Weights, teacher: Any, past: Past | None, settings: Settings) -> Any:
        """Return the weights of the `player`."""
        own = (weights, teacher) if self.taught else weights
        return (own, past, settings[PAST_SHARE]) if self.versus else own

    def noise(self, inputs: IterationInputs) -> Array:
        """Draw the player's noise for an iteration, `[T, N, ...]`."""
        key, shape = inputs.keys[0], (self.steps, self.num_envs)
        if inputs.iteration is None:
            return self.player.noise(key, shape)
        start = jnp.uint32(inputs.iteration) * self.steps
        return held_noise(self.player, key, start, shape, self.hold_noise)

    def steps_taken(self, quota: Array, draws: Draws) -> Array:
        """Return the env steps that an iteration of fixed length will take on this shard."""
        return quota.sum()

    def packing(self, envs: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """Return functions that pack a tree `[N, ...]` for a loop to carry, and unpack it."""
        return lambda x: x, lambda x: x

    @functools.cached_property
    def rollout_shapes(self) -> Any:
        """The shapes of what `play` gives to learn from."""
        if (streams := self.streams) is None:
            return self._env_shapes

        def split(joint: Rollout) -> Any:
            everyone = jnp.ones_like(joint.obs[games.STATUS], bool)
            return streams.split(streams.start(joint), joint, everyone, jnp.float32(1))[1]

        return jax.eval_shape(split, self._env_shapes)

    @property
    def _env_shapes(self) -> Rollout:
        """The shapes of a rollout with a column for each env, and the actor's own carry."""
        shapes = rollout_shapes(self.env.spec, self.steps, self.num_envs, self.actor.carry_size)
        return (
            shapes._replace(advice=Advice(shapes.action, shapes.valid)) if self.taught else shapes
        )

    @functools.cached_property
    def record_shapes(self) -> Rollout:
        """The shapes of what `step_envs` records."""
        return rollout_shapes(self.env.spec, self.steps, self.num_envs, self.player.carry_size)

    @property
    def steps_per_iteration(self) -> int:
        """The env steps of a full iteration, over all shards."""
        return self.steps * self.num_envs * self.shards.count

    def start(self, key: Array, settings: Settings) -> EnvStates:
        """Return the envs at the start of their first episodes."""
        count, zeros = self.num_envs, jnp.zeros(self.num_envs)
        carry = jnp.zeros((count, self.player.carry_size))
        players = self.streams and self.streams.start(self._env_shapes)
        obs, state = self.reset(key, settings)
        return EnvStates(obs, state, jnp.ones(count, bool), carry, zeros, zeros, players)

    def quota(self, left: Array) -> tuple[Array, Array]:
        """Return the `quota` and the `share` of an iteration with `left` env steps of budget."""
        if self.episodes_per_env:
            return jnp.full(self.num_envs, self.episodes_per_env), jnp.float32(1)
        # A budget takes the first steps in time-major order.
        total, full = self.num_envs * self.shards.count, self.steps_per_iteration
        env = self.shards.index() * self.num_envs + jnp.arange(self.num_envs)
        quota = jnp.minimum(lax.div(left + (total - 1 - env), total), self.steps)
        return quota, jnp.where(left < full, left / full, 1.0)

    def play(
        self, weights: Weights, envs: EnvStates, quota: Array, draws: Draws, settings: Settings
    ) -> Experience:
        """Play one iteration with these weights, until each env has met its `quota` `[N]`."""
        numbers = self.numbers(weights, self.teacher_numbers, self.past, settings)
        envs, rollout, info = self.step_envs(numbers, envs, quota, draws, settings)
        if self.streams:
            rollout, learning = self._own_side(rollout, settings)
        (envs, played), fault = self.follow(weights, envs, rollout, info), self.fault(rollout)
        if self.taught:
            turns = self.noise_of(draws)[..., -1]
            rollout = self.taught.advised(self.teacher_numbers, rollout, turns, settings)
            assert rollout.advice is not None
            wrong = rollout.valid & ~self.taught.is_sound(rollout.advice.action, rollout.obs)
            fault = jnp.where((fault == 0) & self.shards.max(wrong.any()), Fault.TEACHER, fault)
        if self.env.shaped:
            ends = rollout.terminated | (info[TRAINING_TERMINATED] > 0)
            reward = jnp.where(rollout.valid, info[TRAINING_REWARD], 0)
            truncated = rollout.truncated & ~ends
            rollout = rollout._replace(reward=reward, terminated=ends, truncated=truncated)
        if not self.streams:
            return Experience(envs, rollout, played, fault)
        states, teams, returns = self.streams.split(
            envs.players, rollout, learning, settings["gamma"]
        )
        return Experience(
            envs._replace(players=states), teams, played._replace(players=returns), fault
        )

    def _own_side(self, rollout: Rollout, settings: Settings) -> tuple[Rollout, Array]:
        """Leave out any earlier version. Also return which players `[T, N, n]` are the actor's."""
        rewards = rollout.next_obs[games.REWARDS]
        if self.versus is None:
            return rollout, jnp.ones(rewards.shape, bool)
        seating = self.versus.seating(rollout.first, rollout.carry, settings[PAST_SHARE])
        own, carry = (
            plays_itself(self.env.spec, seating),
            rollout.carry[..., : self.versus.own.carry_size],
        )
        return rollout._replace(carry=carry, reward=rewards.mean(-1, where=own)), own

    def fault(self, rollout: Rollout) -> Array:
        """Return the `Fault` of a rollout with a number that is not finite, or else 0."""

        def broken(tree: Any) -> Array:
            floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
            flags = [~jnp.isfinite(x).reshape(*rollout.valid.shape, -1).all(-1) for x in floats]
            return functools.reduce(jnp.logical_or, flags, jnp.array(False)) & rollout.valid

        # One reduction serves both, and in it an observation outranks a reward.
        seen, paid = [rollout.obs, rollout.next_obs], [rollout.reward]
        if self.streams:  # the joint observation holds the rewards too
            paid += [seen[1][games.REWARDS], seen[1].get(games.BONUS)]
            seen = [{**obs, games.REWARDS: None, games.BONUS: None} for obs in seen]
        rank = jnp.where(broken(seen), 2, broken(paid))
        worst = self.shards.max(rank.max())
        return jnp.int32(jnp.where(worst == 2, Fault.OBSERVATION, worst * Fault.REWARD))

    def follow(
        self, weights: Weights, envs: EnvStates, rollout: Rollout, info: Info
    ) -> tuple[EnvStates, Played]:
        """Carry the episodes' sums on through a rollout, after which the envs stand at `envs`."""
        valid, ended = rollout.valid, rollout.done & rollout.valid
        ones = jnp.ones_like(rollout.reward)
        returns, return_so_far = episode_sums(rollout.reward, ended, valid, envs.episode_return)
        lengths, length_so_far = episode_sums(ones, ended, valid, envs.episode_length)
        size = self.observation_size(weights, envs.obs, valid.shape[1:])
        envs = envs._replace(episode_return=return_so_far, episode_length=length_so_far)
        reward = info[TRAINING_REWARD] if self.env.shaped else rollout.reward
        return envs, Played(reward, valid, ended, rollout.action, info, returns, lengths, size)

    def observation_size(
        self, weights: Weights, obs: Observation, leading: tuple[int, ...]
    ) -> Array:
        """Return the network's largest input, for each of the observations `[*leading, ...]`."""
        features = jax.tree.leaves(self.actor.features(weights, obs))
        return jnp.concatenate([jnp.abs(x).reshape(*leading, -1) for x in features], -1).max(-1)

    def counts(self, played: Played) -> tuple[Array, Array]:
        """Return an iteration's env steps and episodes, over all shards."""
        return self.shards.sum((played.valid.sum(), played.ended.sum()))

    def returns(self, played: Played) -> Array:
        """Return the total of the ended episodes' returns, and their number, over all shards."""
        return self.shards.sum(_per_episode(played.returns, played.ended))

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of `rows`. All but the last count steps or episodes."""
        info = [f"info_{key}{suffix}" for key in self.info_keys for suffix in ("", "_final")]
        own = ("train_return", "episode_length", "reward_size")
        game = self.env.spec.game
        players = [f"train_return/{name}" for name in (game.players if game else ())]
        return (*own, *info, *self._action_shares, *players, "observation_size")

    def rows(self, played: Played) -> Array:
        """Return each of an iteration's `metrics` as `[total, count]`, over all shards."""
        reward, valid, ended, info = played.reward, played.valid, played.ended, played.info
        columns = [(jnp.abs(reward), valid & (reward != 0))]
        for key in self.info_keys:
            columns += [(info[key], steps & ~jnp.isnan(info[key])) for steps in (valid, ended)]
        columns += [(played.action[..., i] == a, valid) for i, a in self._action_shares.values()]
        # Each gets a sum of its own, which XLA fuses. Stacked first, they would go to memory.
        own = [_per_episode(totals, ended) for totals in (played.returns, played.lengths)]
        own += [tally(*column) for column in columns]
        own += [] if played.players is None else list(played.players.sum(0))
        return self.shards.sum(jnp.stack([*own, tally(played.observation_size)]))

    @property
    def _action_shares(self) -> dict[str, tuple[int, int]]:
        """For each logged share of actions, its element of the action and its choice from 0."""
        space = self.env.spec.action
        if self.streams or sum(choice_sizes(space)) > _MOST_SHARES:
            return {}
        elements = [
            (f"{name}_" * bool(name) + f"{i}_" * bool(part.shape), size, start)
            for name, part in named_leaves(parts_of(space))
            if isinstance(part, Discrete)
            for i, (size, start) in enumerate(zip(part.sizes, part.starts, strict=True))
        ]
        return {
            f"action_share_{prefix}{start + choice}": (i, choice)
            for i, (prefix, size, start) in enumerate(elements)
            for choice in range(size)
        }


def _per_episode(totals: Array, ended: Array) -> Array:
    """Return `[total, count]` of a figure that each env `[N]` has summed over its episodes."""
    return jnp.stack([totals.sum(), ended.sum(dtype=jnp.float32)])
