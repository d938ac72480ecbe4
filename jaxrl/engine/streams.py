"""Turning the steps of a game into a stream of experience for each player.

A player's sample runs from one of its decisions to its next, or to the end of its episode, and has
all the rewards between them. It joins the rollout in which it ends, so a decision that is still
open when a rollout stops is kept for the next. A team of `n` players has the streams `[T, N * n]`.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core import games
from jaxrl.core.control import select
from jaxrl.core.games import PlayerStatus, Team
from jaxrl.core.returns import episode_sums
from jaxrl.core.types import Advice, Rollout
from jaxrl.learn.teams.lineup import Lineup


class Decision(NamedTuple):
    """What a player saw and did."""

    obs: Any
    first: Array  # it is the player's first in the episode
    carry: Array | None  # None without a core
    action: Array
    advice: Advice | None


class Account(NamedTuple):
    """What has followed each player's last decision, `[N, n]`."""

    is_open: Array  # its sample has not ended yet
    reward: Array
    weight: Array  # of the next reward. It is discounted while the player is dead
    started: Array  # the player has acted in this episode


class PlayerStates(NamedTuple):
    """What a collector keeps of each env's players between iterations, `[N, ...]`."""

    returns: Array  # [N, all players] of the episode so far
    teams: tuple[tuple[Decision, Account], ...]  # the last decisions


@dataclasses.dataclass(frozen=True, eq=False)
class Streams:
    """Makes each team's rollout from the joint one.

    Attributes:
        lineup: The teams.
        together: Whether an agent learns from whole teams. Each sample is then one env step, and
            stays at that step's place, with an equal share of the team's reward.
    """

    lineup: Lineup
    together: bool

    def start(self, shapes: Rollout) -> PlayerStates:
        """Return the states before any decision, for joint rollouts of these shapes."""
        joint = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), shapes)
        teams = []
        for number in range(len(self.lineup.teams)):
            decision = jax.tree.map(lambda x: x[0], self._decisions(number, joint))
            no, zeros = decision.first, jnp.zeros(decision.first.shape)
            teams.append((decision, Account(no, zeros, zeros, no)))
        return PlayerStates(joint.obs[games.REWARDS][0], tuple(teams))

    def split(
        self, states: PlayerStates, joint: Rollout, learning: Array, gamma: Array
    ) -> tuple[PlayerStates, tuple[Rollout, ...], Array]:
        """Cut a joint rollout up.

        Args:
            states: Those before it.
            joint: The game's steps, with the lineup's carry.
            learning: `[T, N, all players]` false for a player of another policy.
            gamma: The discount.

        Returns:
            The states after it, each team's rollout, and for each env and player `[N, all, 2]` the
            total and the number of the returns of the episodes that ended.
        """
        valid, ended = joint.valid[..., None], (joint.done & joint.valid)[..., None] & learning
        sums = jax.vmap(episode_sums, (2, 2, None, 1), 1)
        rewards = jnp.where(learning, joint.next_obs[games.REWARDS], 0)
        every_end = jnp.broadcast_to(joint.done[..., None] & valid, rewards.shape)
        totals, so_far = sums(rewards, every_end, joint.valid, states.returns)
        results = [
            self._team(number, *last, joint, learning & valid, gamma)
            for number, last in enumerate(states.teams)
        ]
        teams, rollouts = zip(*results, strict=True)
        return PlayerStates(so_far, teams), rollouts, jnp.stack([totals, ended.sum(0)], -1)

    def _decisions(self, number: int, joint: Rollout) -> Decision:
        """What each player would have decided at each step, `[T, N, n, ...]`, but for `first`."""
        team, carry = self.lineup.teams[number], self.lineup.carries(joint.carry)[number]
        first = jnp.zeros((*joint.valid.shape, team.size), bool)
        advice = joint.advice and Advice(
            team.actions(joint.advice.action), first | joint.advice.taken[..., None]
        )
        memory = carry[..., :-1] if carry.shape[-1] else None
        obs = team.observations(joint.obs, jnp)
        return Decision(obs, first, memory, team.actions(joint.action), advice)

    def _team(
        self,
        number: int,
        last: Decision,
        account: Account,
        joint: Rollout,
        own: Array,
        gamma: Array,
    ) -> tuple[tuple[Decision, Account], Rollout]:
        team = self.lineup.teams[number]
        own, after = team.of(own), team.of(joint.next_obs[games.STATUS])
        decides = team.of(games.is_acting(joint.obs)) & own
        reward = team.of(joint.next_obs[games.REWARDS] + joint.next_obs.get(games.BONUS, 0))
        over = joint.done[..., None] | team.of(games.has_left(joint.next_obs))
        dead = after == PlayerStatus.DEAD
        # One who died earlier has no value at a time limit, whatever the env then says of it.
        was_dead = (team.of(joint.obs[games.STATUS]) == PlayerStatus.DEAD) & over
        terminal = (
            joint.terminated[..., None] | dead | was_dead | (after == PlayerStatus.TERMINATED)
        )
        stops = over | (after == PlayerStatus.ACTING) | self.together
        steps = own, decides, reward, jnp.where(dead, gamma, 1), stops, over
        account, booked = lax.scan(_account, account, steps)
        first, closes, total = booked
        decisions = self._decisions(number, joint)._replace(first=first)
        ends = team.observations(joint.next_obs, jnp), total, terminal, over & ~terminal
        if self.together:
            mean = jnp.where(own, reward, 0).sum(-1) / own.sum(-1).clip(1)
            shares = jnp.broadcast_to((mean / decides.sum(-1).clip(1))[..., None], reward.shape)
            return (last, account), _rollout(team, decisions, (ends[0], shares, *ends[2:]), closes)

        # Row 0 is the decision from before this rollout.
        decisions = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), last, decisions)
        time = jnp.arange(len(own))[:, None, None]
        made = lax.cummax(jnp.where(decides, time + 1, 0))
        place = jnp.where(closes, jnp.cumsum(closes, 0) - 1, len(own))
        order = jnp.zeros(place.size, int).at[_flat(place)].set(time, mode="drop")
        order = order.reshape(place.shape)
        samples = _at(_at(order, made), decisions), _at(order, ends), time < closes.sum(0)
        return (_at(made[-1], decisions), account), _rollout(team, *samples)


def _flat(times: Array) -> Array:
    """Turn a time for each stream, `[..., N, n]`, into places along all three axes merged."""
    streams = math.prod(times.shape[-2:])
    return times * streams + jnp.arange(streams).reshape(times.shape[-2:])


def _at(times: Array, tree: Any) -> Any:
    """Take each stream's own steps at `times` `[..., N, n]` from arrays `[T, N, n, ...]`."""
    merged = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), tree)
    return jax.tree.map(lambda x: x.at[_flat(times)].get(mode="promise_in_bounds"), merged)


def _account(before: Account, step: Any) -> tuple[Account, tuple[Array, Array, Array]]:
    """Book one step. Return which decisions were first ones, and the samples that it has ended."""
    own, decides, reward, decay, stops, over = step
    is_open, weight = before.is_open | decides, jnp.where(decides, 1, before.weight)
    total = jnp.where(decides, 0, before.reward) + weight * reward
    after = Account(is_open & ~stops, total, weight * decay, (before.started | decides) & ~over)
    return select(own, after, before), (~before.started, own & is_open & stops, total)


def _rollout(team: Team, decisions: Decision, ends: tuple[Any, ...], valid: Array) -> Rollout:
    """Put samples `[T, N, n, ...]` together as `[T, N * n, ...]`."""
    (obs, first, carry, action, advice), (next_obs, reward, *flags) = decisions, ends
    carry = jnp.zeros((*first.shape, 0)) if carry is None else carry
    rest = jnp.where(valid, reward, 0), *(flag & valid for flag in flags), next_obs, valid, advice
    steps, streams = valid.shape[0], valid.shape[1] * team.size
    rollout = Rollout._make((obs, first, carry, action, *rest))
    return jax.tree.map(lambda x: x.reshape(steps, streams, *x.shape[3:]), rollout)
