"""What the adapters for games that are written in JAX share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl.config.players import Seating
from jaxrl.config.sections import EnvConfig
from jaxrl.core import games
from jaxrl.core.calling import blame
from jaxrl.core.spaces import Game
from jaxrl.envs.games import trial
from jaxrl.envs.games.seating import seated
from jaxrl.envs.jax.checks import check_values
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import Simulator
from jaxrl.envs.spaces import env_spec, mask_note

_LONGEST_TRIAL = 1024  # steps


class JaxGame(Simulator):
    """A simulator whose observations and actions are those of all players."""

    draws_params = False
    game: Game
    is_built_in = False  # its library's own, so there is no need to try it
    has_rivals: bool | None = None  # if that is known without a trial
    mask_source = ""


def joint(observations: Mapping[str, Any], status: Any, rewards: Any, **more: Any) -> Any:
    """Put a joint observation together. An entry of `more` that is None is left out."""
    status, rewards = jnp.asarray(status, jnp.int32), jnp.asarray(rewards, jnp.float32)
    return {games.PLAYERS: observations, games.STATUS: status, games.REWARDS: rewards, **more}


def adapted(simulator: JaxGame, config: EnvConfig, seating: Seating) -> SimulatedEnv:
    """Make an env of a game, with its players in teams."""
    env = SimulatedEnv(simulator, config)
    env.spec = seated(env.spec, simulator.game, seating)
    for seat in games.seats(env.spec):
        env_spec(seat.spec.observation, seat.spec.action, config)  # it refuses a wrong mask
    if simulator.game.masked:
        env.notes += (mask_note(simulator.mask_source),)
    if not simulator.is_built_in:
        check_values(env)
    two_sided, limit = games.sides(env.spec) is not None, simulator.limit or 0
    env.has_rivals = two_sided and bool(simulator.has_rivals)
    if (two_sided and simulator.has_rivals is None) or (limit and not simulator.is_built_in):
        with blame("env.id", "running the env"):
            steps = max(trial.STEPS, min(limit, _LONGEST_TRIAL))
            played = trial.play_jax(env, env.bind.example(), steps)[1]
        env.has_rivals = two_sided and trial.are_rivals(env.spec, played)
        first_end = (played.terminated | played.truncated).argmax(1)
        if limit and (cut := played.truncated[np.arange(len(first_end)), first_end]).any():
            simulator.limit = int(first_end[cut].max()) + 1
    return env
