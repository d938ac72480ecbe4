"""The adapter for games with JaxMARL's interface, in which all players act at once.

A player who is done before the others is dead: it makes no more decisions, and still earns.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.config.players import WORLD_STATE, Seating
from jaxrl.config.sections import EnvConfig
from jaxrl.core import games
from jaxrl.core.calling import blame
from jaxrl.core.spaces import ACTION_MASK, Box, Game, SpaceTree, choice_sizes, mask_parts, parts_of
from jaxrl.envs import spaces
from jaxrl.envs.games.jax_game import JaxGame, adapted, joint
from jaxrl.envs.games.seating import names_of
from jaxrl.envs.jax.hidden_limits import find_hidden_limit
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import SimulatorStep
from jaxrl.envs.suites import wrapped
from jaxrl.errors import ConfigError

_ALL, _SHAPED = "__all__", "shaped_reward"
_MASK_METHODS = ("get_legal_moves", "get_avail_actions")
_STEADY = ("mpe", "overcooked", "overcooked_v2", "hanabi")  # families in which nobody dies
# Families in which `max_steps` only cuts episodes, one step later. jaxrl does that in their place.
_ONLY_CUT, _NEVER = ("mpe", "smax"), 2**30


class Shaping(NamedTuple):
    """The `env.params` of an env whose info has a `shaped_reward`."""

    shaping: float = 0.0  # its weight in what is learnt from


class JaxMarl(JaxGame):
    def __init__(self, env: Any, config: EnvConfig, world_state: bool) -> None:
        package, _, inner = type(env).__module__.partition(".environments.")
        self.family = inner.partition(".")[0] if package == "jaxmarl" else None
        self.is_built_in = bool(self.family) and not config.wrappers
        if config.max_episode_steps and hasattr(env, "max_steps"):
            env = _with_limit(env, config.max_episode_steps)
        self.env = env = wrapped(env, config)
        self._resets = _resets_itself(env)
        if self._resets and not config.time_limit_is_terminal:
            raise ConfigError.at(
                "env.wrappers" if config.wrappers else "env.id",
                f"{type(env).__name__} has a step of its own, which resets and so loses an "
                "episode's last observation. Put its work in step_env. If episodes end where the "
                "task does, set env.time_limit_is_terminal to true.",
            )
        self._endless = None
        limit = getattr(env, "max_steps", None)
        if isinstance(limit, int) and self.is_built_in and self.family in _ONLY_CUT:
            self.env, self.default_limit = _with_limit(env, _NEVER), limit + 1
        elif isinstance(limit, int):
            self.limit = limit + 1  # some envs compare their clock before it moves
            self._endless = None if self._resets else _with_limit(env, _NEVER)
        self._world_state, self._names = world_state, names_of(getattr(env, "agents", None))
        with blame("env.id", "tracing the env"):
            self._actions = {k: _space(env.action_space, x) for k, x in self._names.items()}
            self._parts = {k: spaces.action_space(x) for k, x in self._actions.items()}
            obs, state = jax.eval_shape(env.reset, jax.random.key(0))
            self._check(obs, "reset", "observation")
            self._mask_method = self._find_masks(state) if config.use_action_mask else None
            blank = {self._names[k]: spaces.blank_action(x) for k, x in self._parts.items()}
            info = jax.eval_shape(self._step_env, jax.random.key(0), state, blank)[4]
        self.params = Shaping() if isinstance(info, dict) and _SHAPED in info else None
        masked = tuple(
            name
            for name, agent in self._names.items()
            if config.use_action_mask
            and choice_sizes(self._parts[name])
            and (self._mask_method or ACTION_MASK in games.as_entries(obs[agent]))
        )
        self.mask_source = f"the env's {self._mask_method or ACTION_MASK}"
        steady = self.is_built_in and self.family in _STEADY
        self.game = Game(tuple(self._names), masked, steady=steady or len(self._names) == 1)

    def _check(self, values: Any, method: str, what: str, *more: str) -> None:
        """Refuse a result that lacks an entry for some player."""
        for name in (*self._names.values(), *more):
            if not isinstance(values, dict) or name not in values:
                raise ConfigError.at(
                    "env.id",
                    f"{method} returned no {what} for {name}. Return a dict with an entry for each "
                    f"of {', '.join(map(str, (*self._names, *more)))}.",
                )

    def _find_masks(self, state: Any) -> str | None:
        for name in _MASK_METHODS:
            with contextlib.suppress(NotImplementedError):
                if hasattr(self.env, name):
                    self._check(jax.eval_shape(getattr(self.env, name), state), name, "mask")
                    return name
        return None

    def _step_env(self, key: jax.Array, state: Any, actions: Any) -> Any:
        result = (self.env.step if self._resets else self.env.step_env)(key, state, actions)
        if not isinstance(result, tuple) or len(result) != 5:
            raise ConfigError.at(
                "env.id", "step_env must return five values: obs, state, rewards, dones, infos."
            )
        self._check(result[0], "step_env", "observation")
        self._check(result[2], "step_env", "reward")
        self._check(result[3], "step_env", "done", _ALL)
        return result

    def _each(self, values: Any) -> jax.Array:
        return jnp.stack([jnp.reshape(values[agent], ()) for agent in self._names.values()])

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        obs, state = self.env.reset(key)
        zeros = jnp.zeros(len(self._names))
        return self._joint(obs, state, zeros > 0, zeros, zeros), state

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> SimulatorStep:
        actions = {agent: action[name] for name, agent in self._names.items()}
        obs, after, rewards, dones, info = self._step_env(key, state, actions)
        # What is done without the time limit is a true end. XLA merges much of the two steps.
        ends = self._endless.step_env(key, state, actions)[3] if self._endless else dones
        dead, terminated = self._each(ends) > 0, ends[_ALL] > 0
        dead &= ~(dead.all() & terminated)  # then the episode's own flags say why
        bonus = params and params.shaping * self._each(info[_SHAPED])
        seen = self._joint(obs, after, dead, self._each(rewards), bonus)
        if self.family == "smax" and "enemy_0" not in self._names:
            alive = jnp.split(after.state.unit_alive, [self.env.num_allies])
            info = {**info, "won": alive[0].any() & ~alive[1].any()}
        return SimulatorStep(seen, after, seen[games.REWARDS].mean(), terminated, dones[_ALL], info)

    def _joint(self, obs: Any, state: Any, dead: jax.Array, rewards: Any, bonus: Any) -> Any:
        masks = self._mask_method and getattr(self.env, self._mask_method)(state)
        players = {name: spaces.plain(obs[agent]) for name, agent in self._names.items()}
        for name in self.game.masked:
            mask = masks[self._names[name]] if masks else players[name][ACTION_MASK]
            parts = [jnp.ravel(x) > 0 for x in mask_parts(parts_of(self._parts[name]), mask)]
            players[name] = games.as_entries(players[name]) | {ACTION_MASK: jnp.concatenate(parts)}
        more = {
            WORLD_STATE: obs.get(WORLD_STATE) if self._world_state else None,
            games.BONUS: jnp.float32(bonus) if self.params else None,
        }
        status = jnp.where(dead, games.PlayerStatus.DEAD, games.PlayerStatus.ACTING)
        return joint(players, status, rewards, **more)

    def action_space(self, params: Any) -> Any:
        return games.Dict(self._actions)

    def observation_space(self, params: Any) -> SpaceTree:
        """What the env declares says only which numbers are choices or pixels."""

        def declared(name: str, agent: Any) -> SpaceTree:
            space = None
            with contextlib.suppress(KeyError, AttributeError, NotImplementedError, ConfigError):
                space = spaces.observation_space(_space(self.env.observation_space, agent))
            space = jax.tree.map(_codes_unless_pixels, space or Box(()))
            return games.as_entries(space) if name in self.game.masked else space

        return {games.PLAYERS: {name: declared(name, x) for name, x in self._names.items()}}

    def draw(self, state: Any, params: Any) -> Any:
        from jaxrl.envs.games import jaxmarl_drawing

        with contextlib.redirect_stdout(sys.stderr):  # some of them print
            return jaxmarl_drawing.picture(self.env, self.family, state)


def _codes_unless_pixels(space: Any) -> Any:
    """Overcooked gives its counts as uint8 and declares floats, and they are no image."""
    return dataclasses.replace(space, dtype="uint8") if isinstance(space, Box) else space


def _space(method: Any, agent: Any) -> Any:
    """Some of JaxMARL's envs have one space for all, and take no player."""
    return method(agent) if inspect.signature(method).parameters else method()


def _resets_itself(env: Any) -> bool:
    """Return whether an env or its wrapper has work in `step` that `step_env` would pass by."""
    for owner in (vars(env), *(vars(kind) for kind in type(env).__mro__)):
        if "step_env" in owner or "step" in owner:
            return "step_env" not in owner
    return False


def _with_limit(env: Any, steps: int) -> Any:
    """Return a shallow copy of an env, and of those inside it, with another `max_steps`."""
    other = object.__new__(type(env))  # `copy.copy` does not end on envs that forward attributes
    vars(other).update(vars(env))
    if "_env" in vars(env):
        other._env = _with_limit(env._env, steps)
    if "_env" not in vars(env) or "max_steps" in vars(env):
        other.max_steps = steps
    return other


def adapt(env: Any, config: EnvConfig, seating: Seating) -> SimulatedEnv:
    simulator = JaxMarl(env, config, seating.world_state)
    game = adapted(simulator, config, seating)
    if not (simulator.limit or simulator.is_built_in):
        with blame("env.id", "running the env"):
            find_hidden_limit(game, config, simulator, states_ends=False)
    return game
