"""The actors of all teams as one actor, on the joint observations and actions of a game.

Axis letters: `n` is the players of one team.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config.players import WORLD_STATE
from jaxrl.core import games
from jaxrl.core.control import select
from jaxrl.core.games import IDENTITY, OBSERVATION, Team
from jaxrl.core.spaces import ActionSpace, EnvSpec, SpaceTree
from jaxrl.core.types import Forward, Settings, Weights
from jaxrl.learn.actor import Actor

_TEAM_KEYS = 2**30  # keys for further teams are folded in from here up


def team_key(key: Array, number: int) -> Array:
    """Return a team's own random key. The first team's is the one that a lone player would get."""
    return jax.random.fold_in(key, _TEAM_KEYS + number) if number else key


def split_weights(weights: Weights, sizes: Sequence[int]) -> list[Weights]:
    """Cut weights into those of teams with that many parameters. Any leading axes stay."""
    if len(sizes) == 1:
        return [weights]
    found = []
    for i, (size, end) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True)):
        named = weights.observations.items()
        moments = {k.partition("_")[2]: x for k, x in named if k.startswith(f"{i}_")}
        returns = jax.tree.map(lambda x, i=i: x[..., i], weights.returns)
        found.append(Weights(weights.flat[..., end - size : end], moments, returns))
    return found


def join_weights(parts: Sequence[Weights], xp: Any = jnp) -> Weights:
    """Undo `split_weights`."""
    if len(parts) == 1:
        return parts[0]
    return Weights(
        xp.concatenate([part.flat for part in parts], -1),
        {f"{i}_{k}": x for i, part in enumerate(parts) for k, x in part.observations.items()},
        jax.tree.map(lambda *xs: xp.stack(xs, -1), *(part.returns for part in parts)),
    )


def joint_action(seats: Sequence[games.Seat], actions: Sequence[Array]) -> Array:
    """Join arrays that hold the flat actions of `seats`, in that order, along their last axis."""
    flat = jnp.concatenate([jnp.float32(x) for x in actions], -1)
    return games.picked(flat, np.argsort([c for seat in seats for c in seat.columns]).tolist())


@dataclasses.dataclass(frozen=True, eq=False)
class Lineup:
    """A `Player` of which each team's actor plays its part.

    The teams' weights stand one after the other. The carry holds each player's own, and beside it a
    1 once that player has acted in the episode. Only acting moves a player's carry.
    """

    spec: EnvSpec
    teams: tuple[Team, ...]
    actors: tuple[Actor, ...]

    @property
    def action_space(self) -> ActionSpace:
        return self.spec.action

    @property
    def acting_space(self) -> SpaceTree:
        return self.spec.observation

    whole_space = acting_space

    def completed(self, obs: Any) -> Any:
        return obs

    def mask(self, obs: Any) -> Array | None:
        return games.mask_of(self.spec, obs, jnp)

    @functools.cached_property
    def shapes(self) -> Any:
        """The parameters' shapes: those of the only team, or a dict by team."""
        own = {team.name: actor.shapes for team, actor in zip(self.teams, self.actors, strict=True)}
        return own if len(own) > 1 else self.actors[0].shapes

    @functools.cached_property
    def weight_shapes(self) -> Weights:
        return jax.eval_shape(join_weights, [actor.weight_shapes for actor in self.actors])

    def init(self, key: Array) -> Weights:
        """Draw random weights."""
        return join_weights([actor.init(team_key(key, i)) for i, actor in enumerate(self.actors)])

    def split(self, weights: Weights) -> list[Weights]:
        """Return each team's weights."""
        return split_weights(weights, [actor.weight_shapes.flat.size for actor in self.actors])

    @property
    def _widths(self) -> list[int]:
        """The size of one player's part of the carry, for each team."""
        return [actor.carry_size and actor.carry_size + 1 for actor in self.actors]

    @property
    def carry_size(self) -> int:
        return sum(team.size * width for team, width in zip(self.teams, self._widths, strict=True))

    def carries(self, carry: Array) -> list[Array]:
        """Return each team's part of a carry, `[..., n, width]`."""
        return self._by_team(carry, self._widths)

    def _by_team(self, values: Array, widths: Sequence[int]) -> list[Array]:
        shapes = [(team.size, width) for team, width in zip(self.teams, widths, strict=True)]
        ends = itertools.accumulate(n * width for n, width in shapes)
        return [
            values[..., end - n * width : end].reshape(*values.shape[:-1], n, width)
            for (n, width), end in zip(shapes, ends, strict=True)
        ]

    def features(self, weights: Weights, obs: Any) -> list[Any]:
        """Return what each team's networks see of the players who are to act, and else zeros."""
        found = []
        for team, actor, own in zip(self.teams, self.actors, self.split(weights), strict=True):
            seen = actor.features(own, team.observations(obs, jnp))
            acting = team.of(games.is_acting(obs))
            found.append(select(acting, seen, jax.tree.map(jnp.zeros_like, seen)))
        return found

    def bind(self, weights: Weights) -> Forward:
        networks = [a.bind(own) for a, own in zip(self.actors, self.split(weights), strict=True)]

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Any, Array]:
            outputs, carries = {}, []
            for team, network, own in zip(self.teams, networks, self.carries(carry), strict=True):
                acting, memory = team.of(games.is_acting(obs)), own[..., :-1]
                started = own[..., -1:].any(-1) & ~first[..., None]
                started &= ~team.of(games.has_left(obs))
                outputs[team.name], after = network(team.observations(obs, jnp), ~started, memory)
                if own.size:
                    parts = [select(acting, after, memory), (started | acting)[..., None]]
                    own = jnp.concatenate(parts, -1)
                carries.append(own.reshape(*first.shape, own.shape[-2] * own.shape[-1]))
            return outputs, jnp.concatenate(carries, -1)

        return forward

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        pairs = enumerate(zip(self.teams, self.actors, strict=True))
        drawn = [actor.noise(team_key(key, i), (*shape, team.size)) for i, (team, actor) in pairs]
        return jnp.concatenate([x.reshape(*shape, x.shape[-2] * x.shape[-1]) for x in drawn], -1)

    @functools.cached_property
    def _noise_widths(self) -> list[int]:
        draws = (functools.partial(actor.noise, shape=(1,)) for actor in self.actors)
        return [jax.eval_shape(lambda f=draw: f(jax.random.key(0))).shape[-1] for draw in draws]

    def choose(self, outputs: Any, obs: Any, noise: Array | None, settings: Settings) -> Array:
        drawn = (
            [None] * len(self.teams) if noise is None else self._by_team(noise, self._noise_widths)
        )
        actions = [
            actor.choose(outputs[team.name], team.observations(obs, jnp), own, settings)
            for team, actor, own in zip(self.teams, self.actors, drawn, strict=True)
        ]
        seats = [seat for team in self.teams for seat in team.seats]
        return joint_action(seats, [x.reshape(*x.shape[:-2], -1) for x in actions])

    @functools.cached_property
    def players(self) -> list[list[PlayerActor]]:
        """For each team, its actor as each of its players is to call it."""
        return [
            [PlayerActor(*_fields(actor), team=team, place=i) for i in range(team.size)]
            for team, actor in zip(self.teams, self.actors, strict=True)
        ]


def _fields(actor: Actor) -> list[Any]:
    return [getattr(actor, field.name) for field in dataclasses.fields(actor)]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PlayerActor(Actor):
    """A team's actor for one player. It takes that one's own observations, and adds who it is."""

    team: Team
    place: int

    @property
    def acting_space(self) -> SpaceTree:
        return self._as_given(super().acting_space)

    @property
    def whole_space(self) -> SpaceTree:
        return self._as_given(self.spec.observation)

    def _as_given(self, space: SpaceTree) -> SpaceTree:
        if not isinstance(space, dict):
            return space
        space = {name: part for name, part in space.items() if name != IDENTITY}
        is_bare = not isinstance(self.team.seats[0].spec.observation, dict)
        return space[OBSERVATION] if is_bare and WORLD_STATE not in space else space

    def completed(self, obs: Any) -> Any:
        if not isinstance(whole := self.spec.observation, dict):
            return obs
        obs = games.as_entries(obs)
        part, given = (jax.tree.leaves(each[next(iter(obs))])[0] for each in (whole, obs))
        lead = given.shape[: given.ndim - len(part.shape)]
        number = {IDENTITY: jnp.full(lead, self.place)} if self.team.is_identified else {}
        return jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), whole) | obs | number
