"""Recognising an env with several players, and sorting those into teams."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from jaxrl.config.players import Seating, Teams
from jaxrl.config.values import in_words, suggestion
from jaxrl.core import games
from jaxrl.core.spaces import EnvSpec, Game
from jaxrl.errors import ConfigError


def api_of(env: Any) -> str | None:
    """Return which library's interface for several players an env has, if any."""
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if kinds & {"AECEnv", "ParallelEnv"} or hasattr(env, "possible_agents"):
        return "pettingzoo"
    if all(hasattr(type(env), name) for name in ("init", "step", "_observe")):
        return "pgx"
    has_parts = all(hasattr(env, name) for name in ("step_env", "agents"))
    return "jaxmarl" if "MultiAgentEnv" in kinds or has_parts else None


def names_of(players: Any) -> dict[str, Any]:
    """Return an env's players by their names as text, or refuse a list that cannot be used."""
    names = {str(player): player for player in players or ()}
    if not names or len(names) < len(players):
        raise ConfigError.at(
            "env.id",
            f"the env's players are {players!r}. List each one once, in possible_agents for "
            "PettingZoo or in agents for JaxMARL, before the first reset.",
        )
    return names


def seated(spec: EnvSpec, game: Game, seating: Seating) -> EnvSpec:
    """Return the spec of a joint env, with its players in the teams that `seating` asks for."""
    own = {seat.name: seat.spec for seat in games.seats(dataclasses.replace(spec, game=game))}
    teams = dict(seating.teams or {})
    for name, players in teams.items():
        _check_team(name, players, own)
    rest = [name for name in game.players if not any(name in team for team in teams.values())]
    while rest:
        alike = tuple(name for name in rest if own[name] == own[rest[0]])
        teams[_name_for(alike, teams)] = alike
        rest = [name for name in rest if name not in alike]
    ordered = tuple(sorted((name, tuple(p for p in own if p in x)) for name, x in teams.items()))
    choices: dict[str, Any] = {"identify": seating.identify, "world_state": seating.world_state}
    return dataclasses.replace(spec, game=dataclasses.replace(game, teams=ordered, **choices))


def _check_team(name: str, players: tuple[str, ...], specs: dict[str, EnvSpec]) -> None:
    for player in players:
        if player not in specs:
            raise ConfigError.at(
                f"players.teams.{name}",
                f"the env has no player {player}.{suggestion(player, specs)} It has "
                f"{in_words(list(specs))}.",
            )
        if specs[player] != specs[players[0]]:
            both = (f"{each} has {games.described(specs[each])}" for each in (players[0], player))
            raise ConfigError.at(
                f"players.teams.{name}",
                f"a team shares one policy, but {', and '.join(both)}. Put them in two teams.",
            )


def _name_for(players: tuple[str, ...], taken: Teams) -> str:
    """Name a team by what its players' names have in common, or else after its first player."""
    stems = {re.sub(r"[\W_]*\d+$", "", player) for player in players}
    name = stems.pop() if len(stems) == 1 and not stems & {"", *taken} else players[0]
    while name in taken:
        name += "_"
    return name
