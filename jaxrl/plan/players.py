"""What a config asks of an env's players: checking that, and describing it for the plan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jaxrl.config.guidance import RANDOM
from jaxrl.config.players import AUTO, PAST_SHARE, SELF
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import to_data
from jaxrl.config.values import counted, in_words
from jaxrl.core import games
from jaxrl.envs.protocol import Env
from jaxrl.errors import ConfigError
from jaxrl.learn.planner import Plan

OPPONENT = "evaluate.opponent"
_MOST_NAMED = 6


def opponent_of(config: Config, env: Env) -> Any:
    """Return the policy that evaluation plays against, as a config names one, or None."""
    choice = config.evaluate.opponent
    if isinstance(choice, str) and choice in (AUTO, SELF):
        return RANDOM if choice == AUTO and env.has_rivals else None
    return choice


def judged_by_opponent(config: Config, env: Env) -> list[str]:
    """List the keys that go by evaluations here, where they would else go by training's returns."""
    keys = {"stop.mean_return": config.stop.mean_return, "pbt": config.pbt}
    return [key for key, x in keys.items() if x is not None and opponent_of(config, env)]


def check_players(config: Config, env: Env) -> None:
    """Refuse the keys that do not fit the env's players."""
    game, opponent = env.spec.game, opponent_of(config, env)
    if config.players.teams and game is None:
        raise ConfigError.at("players.teams", "this env has only one player. Remove this key.")
    for key, used in (OPPONENT, opponent), (PAST_SHARE, PAST_SHARE in config.settings):
        if used and games.sides(env.spec) is None:
            count = counted(len(game.players) if game else 1, "player")
            fix = "Remove it" + ", or make two teams in players.teams" * (count != "1 player")
            raise ConfigError.at(
                key, f"this is for a game of two sides, and the env has {count}. {fix}."
            )
    if game is None:
        return
    if config.demonstrations:
        raise ConfigError.at(
            "demonstrations", "a dataset holds the steps of one player. Here, use a teacher."
        )
    if game.turns and config.agent.learns_from_teams:
        raise ConfigError.at(
            "agent.mix" if hasattr(config.agent, "mix") else "agent.name",
            "a team's summed value needs players who act at once, and these take turns. Remove it.",
        )
    needs = [*judged_by_opponent(config, env), *["tune"] * bool(config.tune and opponent)]
    if needs and not config.evaluate.episodes:
        raise ConfigError.at(
            "evaluate.episodes",
            f"the return of self-play says nothing, so {needs[0]} goes by evaluations. Raise this.",
        )
    if "stop.mean_return" in needs and not config.evaluate.every_iterations:
        raise ConfigError.at(
            "stop.mean_return",
            "the return of self-play says nothing, so this goes by evaluations against "
            f"{OPPONENT}. Set evaluate.every_iterations.",
        )


def describe(config: Config, env: Env) -> dict[str, Any] | None:
    """Describe a game's players for the plan."""
    if (game := env.spec.game) is None:
        return None
    return {
        "names": list(game.players),
        "take_turns": game.turns,
        "always_act": game.steady,
        "teams": {
            team.name: {
                "players": [seat.name for seat in team.seats],
                "spaces": games.described(team.spec),
            }
            for team in games.teams(env.spec)
        },
        "self_play": to_data(config.self_play) if PAST_SHARE in config.settings else None,
        "opponent": to_data(opponent_of(config, env)),
        "two_sides": games.sides(env.spec) is not None,
    }


def explain(players: Plan) -> Iterator[str]:
    """Put the result of `describe` into words."""
    how = "take turns" if players["take_turns"] else "act at once"
    teams = [f"{name} ({_some(team['players'])})" for name, team in players["teams"].items()]
    yield (
        f"{counted(len(players['names']), 'player')} {how}, and each decision is a sample. "
        f"{'Each team trains a policy' if len(teams) > 1 else 'One team has the policy'}: "
        f"{in_words(teams)}."
    )
    if past := players["self_play"]:
        share = past["past_share"]
        share = "a scheduled share" if isinstance(share, dict) else f"{100 * share:g}%"
        yield (
            f"In {share} of the episodes one side is among the last {past['keep']} versions, which "
            f"are {counted(past['every_iterations'], 'iteration')} apart."
        )
    if other := players["opponent"]:
        name = other["run"] if isinstance(other, dict) else other
        yield f"Evaluation plays each side in turn against {name}; {OPPONENT} changes that."
    elif players["two_sides"]:
        yield f"In evaluation the trained policies play both sides; {OPPONENT} changes that."


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMED else f"{names[0]} to {names[-1]}"
