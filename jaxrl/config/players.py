"""The keys for envs with several players."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from jaxrl.config.fields import Flag
from jaxrl.config.guidance import OptionalShare, to_policy
from jaxrl.config.section import Section
from jaxrl.config.values import count, is_null, reads, shown

AUTO, SELF = "auto", "self"  # the words of `evaluate.opponent`, beside `random`
PAST_SHARE = "self_play.past_share"
WORLD_STATE = "world_state"

Teams = dict[str, tuple[str, ...]]


def _to_teams(value: Any) -> Teams:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected teams like {{red: [player_0, player_1]}}, got {shown(value)}")
    teams, seen = {}, dict[str, str]()
    for name, listed in value.items():
        listed = listed.split(",") if isinstance(listed, str) else listed
        listed = listed if isinstance(listed, list | tuple) else [] if is_null(listed) else [listed]
        players = tuple(filter(None, (str(player).strip() for player in listed)))
        if not players:
            raise ValueError(f"the team {name} has no player. Name one, or remove the team")
        for player in players:
            if player in seen:
                raise ValueError(f"{player} is in {seen[player]} and again in {name}. Name it once")
            seen[player] = name
        teams[str(name)] = players
    return teams


def to_opponent(value: Any) -> Any:
    word = AUTO if is_null(value) else value.strip().lower() if isinstance(value, str) else None
    return word if word in (AUTO, SELF) else to_policy(value)


class PlayersConfig(Section):
    teams: Annotated[Teams | None, reads(_to_teams, optional=True)] = None
    """A team's name to its players, who share a policy. Those who are in no team share one with all
    others who have the same spaces."""
    identify: Flag = True
    """Tell a shared policy which of its players it is, by a one-hot input."""


class SelfPlayConfig(Section):
    past_share: OptionalShare = 0.0
    """In a game of two sides: the share of training episodes in which an earlier version of the
    policy plays one side."""
    keep: Annotated[int, count(1, 1024)] = 16
    """How many of the latest versions are kept."""
    every_iterations: Annotated[int, count()] = 50
    """Iterations between versions."""


class Seating(NamedTuple):
    """What a config asks of an env's players."""

    teams: Teams | None = None
    identify: bool = True
    world_state: bool = False  # a network reads it
