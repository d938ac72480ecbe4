"""The adapter for games with Pgx's interface, in which one player moves at a time.

Pgx draws who moves first. Here players are numbered from that one, so `player_0` always begins.
"""

from __future__ import annotations

import importlib.util
import io
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces as gym
from PIL import Image

from jaxrl.config.players import Seating
from jaxrl.config.sections import EnvConfig
from jaxrl.core import games
from jaxrl.core.calling import blame
from jaxrl.core.spaces import ACTION_MASK, Box, Game, SpaceTree
from jaxrl.envs.games.jax_game import JaxGame, adapted, joint
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import SimulatorStep
from jaxrl.envs.spaces import plain, stored_dtype
from jaxrl.envs.suites import wrapped
from jaxrl.errors import ConfigError


class Pgx(JaxGame):
    """Its state is a pair: the env's own, and Pgx's id of the player who moved first."""

    mask_source = "the state's legal_action_mask"

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.is_built_in = type(env).__module__.startswith("pgx.") and not config.wrappers
        self.env, self._masks = wrapped(env, config), config.use_action_mask
        with blame("env.id", "tracing the env"):
            example = jax.eval_shape(self.env.init, jax.random.key(0))
            (self._count,), (self._choices,) = (
                example.rewards.shape,
                example.legal_action_mask.shape,
            )
        players = tuple(f"player_{i}" for i in range(self._count))
        self.game = Game(players, players * self._masks, self._count > 1, self._count == 1)
        self.has_rivals = True if self.is_built_in else None

    def reset(self, key: jax.Array, params: None) -> tuple[Any, Any]:
        state = self.env.init(key)
        return self._joint(state, state.current_player), (state, state.current_player)

    def step(self, key: jax.Array, state: Any, action: Any, params: None) -> SimulatorStep:
        before, first = state
        moves = jnp.stack([action[name] for name in self.game.players])
        after = self.env.step(before, moves[(before.current_player - first) % self._count], key)
        obs = self._joint(after, first)
        reward = obs[games.REWARDS].mean()
        return SimulatorStep(obs, (after, first), reward, after.terminated, after.truncated, {})

    def _joint(self, state: Any, first: Any) -> Any:
        count, mover = self._count, state.current_player
        # Those who wait are observed too, since a time limit would need their values.
        waiting = (self.env._observe(state, (mover + k) % count) for k in range(1, count))
        views = [plain(x) for x in (state.observation, *waiting)]
        ids = (first + jnp.arange(count)) % count
        wait, players = (ids - mover) % count, {}
        for i, name in enumerate(self.game.players):
            own = jax.tree.map(lambda *xs, i=i: jax.lax.select_n(wait[i], *xs), *views)
            mask = {ACTION_MASK: state.legal_action_mask.astype(bool) | (wait[i] > 0)}
            players[name] = games.as_entries(own) | mask if self._masks else own
        status = jnp.where(wait == 0, games.PlayerStatus.ACTING, games.PlayerStatus.WAITING)
        return joint(players, status, state.rewards[ids])

    def action_space(self, params: None) -> Any:
        return games.Dict(dict.fromkeys(self.game.players, gym.Discrete(self._choices)))

    def observation_space(self, params: None) -> SpaceTree:
        example = jax.eval_shape(self.reset, jax.random.key(0), None)[0]
        return jax.tree.map(lambda x: Box(x.shape, stored_dtype(x.dtype)), example)  # no pixels

    def draw(self, state: Any, params: None) -> Any:
        if importlib.util.find_spec("resvg_py") is None:
            raise ConfigError.at(
                "env.id",
                "drawing this env needs the pgx extra. In a clone of jaxrl, run: "
                'pip install ".[pgx]"',
            )
        import resvg_py

        picture = resvg_py.svg_to_bytes(svg_string=state[0].to_svg(), background="white", width=320)
        return Image.open(io.BytesIO(bytes(picture))).convert("RGB")


def adapt(env: Any, config: EnvConfig, seating: Seating) -> SimulatedEnv:
    return adapted(Pgx(env, config), config, seating)
