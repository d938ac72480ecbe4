"""An env with several players as one env, and what each team of players sees of it.

Its action is a dict with each player's. Its observation is a dict too:

- `PLAYERS` holds each player's own observation, with any action mask.
- `STATUS` `[n]` says what each player is doing.
- `REWARDS` `[n]` has what the last step paid each, and `BONUS` what only learning adds to that.
- `WORLD_STATE` is the env's own global state, if it has one and a network reads it.

So time limits, workers, checkpoints and drawing need to know nothing of players. Env workers use
this module, so it imports no JAX.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any

import numpy as np

from jaxrl.config.players import WORLD_STATE
from jaxrl.config.values import in_words, suggestion
from jaxrl.core.spaces import (
    ACTION_MASK,
    Box,
    Composite,
    Discrete,
    EnvSpec,
    Game,
    SpaceTree,
    box_size,
    choice_sizes,
    conform,
    leaves,
    map_leaves,
)
from jaxrl.errors import ConfigError

PLAYERS, STATUS, REWARDS, BONUS = "players", "status", "rewards", "bonus"
# The entries under which a network gets an observation that is no dict, and a player's number.
OBSERVATION, IDENTITY = "observation", "player_number"


class PlayerStatus(enum.IntEnum):
    """What a player is doing. From `TERMINATED` on, it has left."""

    WAITING = 0  # for its turn, or to enter
    ACTING = 1
    DEAD = 2  # it makes no decision, but still earns what its team does
    TERMINATED = 3
    TRUNCATED = 4


def is_acting(obs: Any) -> Any:
    """Return which players are to act on a joint observation, `[..., n]`."""
    return obs[STATUS] == int(PlayerStatus.ACTING)


def has_left(obs: Any) -> Any:
    """Return which players' own episodes are over, `[..., n]`."""
    return obs[STATUS] >= int(PlayerStatus.TERMINATED)


def as_entries(obs: Any) -> dict[str, Any]:
    """Return a player's observation, or its space, as a dict that can take more entries."""
    return dict(obs) if isinstance(obs, dict) else {OBSERVATION: obs}


@dataclasses.dataclass(frozen=True)
class Seat:
    """One player of a game.

    Attributes:
        name: The env's name for it.
        number: Its place among all players.
        spec: Its own spaces.
        columns: Where its flat action lies in the flat action of all players.
        numbers: Where the bounds of its Box actions lie in those of all players.
    """

    name: str
    number: int
    spec: EnvSpec
    columns: tuple[int, ...]
    numbers: slice

    def bounds(self, joint: Any) -> Any:
        """Return its part of the bounds of all players' actions, or None if it has no Box."""
        if not box_size(self.spec.action):
            return None
        return tuple(bound[..., self.numbers] for bound in joint)


def game_of(spec: EnvSpec) -> Game:
    assert spec.game is not None
    return spec.game


def seats(spec: EnvSpec) -> list[Seat]:
    """List a game's players."""
    joint: Any = spec.action
    found, choices, numbers, parts = [], 0, 0, 0
    for number, name in enumerate(game_of(spec).players):
        own = joint.parts[name]
        action = own if isinstance(own, Box | Discrete) else Composite(own)
        if size := box_size(action):
            how = {"rescaled": joint.rescaled, "squashed": joint.squashed}
            action = dataclasses.replace(action, **how)
        dtypes = spec.action_dtype and spec.action_dtype[parts : parts + len(leaves(own))]
        dtypes = dtypes[0] if dtypes and not isinstance(action, Composite) else dtypes
        masked, start = name in game_of(spec).masked, len(joint.sizes) + numbers
        columns = (
            *range(choices, choices := choices + len(choice_sizes(action))),
            *range(start, start + size),
        )
        player = EnvSpec(spec.observation[PLAYERS][name], action, masked, dtypes)
        found.append(Seat(name, number, player, columns, slice(numbers, numbers := numbers + size)))
        parts += len(leaves(own))
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Team:
    """Players who share a policy, within the game `joint`."""

    name: str
    seats: tuple[Seat, ...]
    joint: EnvSpec

    @property
    def game(self) -> Game:
        return game_of(self.joint)

    @property
    def size(self) -> int:
        return len(self.seats)

    @property
    def is_identified(self) -> bool:
        """Whether the policy is told which of the team's players it is."""
        return self.game.identify and self.size > 1

    @property
    def lacks_world_state(self) -> bool:
        """Whether the global state is to be added to what these players observe."""
        return self.game.world_state and WORLD_STATE not in as_entries(
            self.seats[0].spec.observation
        )

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The spaces of the team's networks."""
        own, more = self.seats[0].spec, dict[str, Any]()
        if self.lacks_world_state:
            more[WORLD_STATE] = world_space(self.joint)
        if self.is_identified:
            more[IDENTITY] = Discrete((self.size,), (0,))
        seen = dict(sorted((as_entries(own.observation) | more).items()))
        # A player can wait for long, which replay's ring of frames does not allow for.
        return dataclasses.replace(
            own, observation=seen if more else own.observation, whole_observations=True
        )

    def of(self, values: Any) -> Any:
        """Pick the team's part of values `[..., all players]`."""
        return picked(values, [seat.number for seat in self.seats])

    def observations(self, obs: Any, xp: Any) -> Any:
        """Return what the team's networks get of joint observations, as `[..., size, ...]`."""
        lead, space = obs[STATUS].shape[:-1], self.seats[0].spec.observation
        own = [
            leaves(conform(space, obs[PLAYERS][seat.name], lambda _, x: x)) for seat in self.seats
        ]
        stacked = (xp.stack(each, len(lead)) for each in zip(*own, strict=True))
        seen = conform(space, space, lambda *_: next(stacked))
        if self.spec.masked:  # one who is not to act may be allowed nothing
            seen[ACTION_MASK] |= ~seen[ACTION_MASK].any(-1, keepdims=True)
        more = {}
        if self.lacks_world_state:
            world = _world_state(self.joint, obs, xp)
            more[WORLD_STATE] = map_leaves(lambda x: xp.stack([x] * self.size, len(lead)), world)
        if self.is_identified:
            more[IDENTITY] = xp.broadcast_to(
                xp.arange(self.size, dtype="int32"), (*lead, self.size)
            )
        return as_entries(seen) | more if more else seen

    def actions(self, joint: Any) -> Any:
        """Return the team's flat actions `[..., size, A]`, from those of all players."""
        own = picked(joint, [column for seat in self.seats for column in seat.columns])
        own = own.reshape(*own.shape[:-1], self.size, -1)
        return own.astype("int32") if isinstance(self.spec.action, Discrete) else own


def picked(values: Any, places: Any) -> Any:
    """Return `values[..., places]`, as a slice if they are in a row, which is no gather."""
    if list(places) == list(range(places[0], places[0] + len(places))):
        return values[..., places[0] : places[0] + len(places)]
    return values[..., np.array(places)]


def teams(spec: EnvSpec) -> list[Team]:
    """List a game's teams, in the order of their names."""
    by_name = {seat.name: seat for seat in seats(spec)}
    return [
        Team(name, tuple(by_name[player] for player in players), spec)
        for name, players in game_of(spec).teams
    ]


def find_player(spec: EnvSpec, player: str | int | None) -> tuple[int, int]:
    """Return the number of a player's team, and the player's place in it.

    No name is needed if all players have one policy, which is not told who it is.
    """
    if spec.game is None:
        raise ConfigError(f"There is no player {player}, since this env has only one. Name none.")
    names = spec.game.players
    if player is None and len(spec.game.teams) == 1 and not teams(spec)[0].is_identified:
        return 0, 0
    for number, (_, players) in enumerate(spec.game.teams):
        if str(player) in players:
            return number, players.index(str(player))
    problem = (
        "This run has a policy for each player."
        if player is None
        else f"There is no player {player}.{suggestion(str(player), names)}"
    )
    raise ConfigError(
        f"{problem} Set player (on the command line, --player) to {in_words(list(names), 'or')}."
    )


def sides(spec: EnvSpec) -> tuple[int, ...] | None:
    """Return each player's side, 0 or 1, in a game of two players or of two teams."""
    if spec.game is None or 2 not in (len(spec.game.players), len(spec.game.teams)):
        return None
    players = spec.game.players
    if len(players) == 2:
        return 0, 1
    first = next(own for _, own in spec.game.teams if players[0] in own)
    return tuple(int(name not in first) for name in players)


def mask_of(spec: EnvSpec, obs: Any, xp: Any) -> Any:
    """Return the allowed choices of any env's flat action, or None if it has no mask.

    In a game, a player who is not to act is allowed all.
    """
    if spec.game is None or not spec.game.masked:
        return obs[ACTION_MASK] if spec.masked else None
    acting, parts = is_acting(obs), []
    for seat in seats(spec):
        everything = xp.ones((*acting.shape[:-1], sum(choice_sizes(seat.spec.action))), bool)
        own = obs[PLAYERS][seat.name][ACTION_MASK] if seat.spec.masked else everything
        parts.append(own | ~acting[..., seat.number, None])
    return xp.concatenate(parts, -1)


def described(spec: EnvSpec) -> str:
    """Put a player's or a team's spaces into words."""
    seen = conform(spec.observation, spec.observation, lambda space, _: str(space))
    return f"observation {seen}, action {spec.action}".replace("'", "")


def _observed(spec: EnvSpec, by_player: Any) -> list[Any]:
    """List all that the players observe but for their masks, as spaces or as arrays."""
    found = []
    for seat in seats(spec):
        own = conform(seat.spec.observation, by_player[seat.name], lambda _, x: x)
        found += leaves({**own, ACTION_MASK: ()} if seat.spec.masked else own)
    return found


def _alike(spaces: list[Any]) -> bool:
    """Return whether these can be joined along their last axis, as images are by channel."""
    kinds = {(type(x), x.shape[:-1], x.dtype, getattr(x, "pixels", 0)) for x in spaces}
    return len(kinds) == 1 and isinstance(spaces[0], Box) and all(x.shape for x in spaces)


def world_space(spec: EnvSpec) -> SpaceTree:
    """Return the space of the env's global state, or else of all players' observations."""
    if WORLD_STATE in spec.observation:
        return spec.observation[WORLD_STATE]
    parts = _observed(spec, spec.observation[PLAYERS])
    if not _alike(parts):
        return tuple(parts)
    width = sum(x.shape[-1] for x in parts)
    return dataclasses.replace(parts[0], shape=(*parts[0].shape[:-1], width))


def _world_state(spec: EnvSpec, obs: Any, xp: Any) -> Any:
    if WORLD_STATE in spec.observation:
        return obs[WORLD_STATE]
    spaces, parts = (_observed(spec, each[PLAYERS]) for each in (spec.observation, obs))
    return xp.concatenate(parts, -1) if _alike(spaces) else tuple(parts)


class Dict:
    """A declared space with entries of any library's spaces. `envs.spaces` goes by this name."""

    def __init__(self, spaces: dict[str, Any]) -> None:
        self.spaces = spaces
