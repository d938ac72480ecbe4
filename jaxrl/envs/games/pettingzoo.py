"""PettingZoo's two interfaces as one Gymnasium env. Workers run this, so it imports no JAX."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from gymnasium.utils.env_checker import data_equivalence

from jaxrl.config.names import resolve
from jaxrl.config.players import WORLD_STATE
from jaxrl.core import games
from jaxrl.core.games import PlayerStatus
from jaxrl.core.spaces import ACTION_MASK, mask_parts
from jaxrl.envs.construct import wrap
from jaxrl.envs.games.seating import names_of
from jaxrl.envs.info import lookup
from jaxrl.envs.python import contract, pickling
from jaxrl.envs.python.limits import shortest
from jaxrl.envs.python.recipe import OwnRandomness, Recipe
from jaxrl.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class GameRecipe(Recipe):
    """How to build a PettingZoo env. The further fields are keys of the config."""

    world_state: bool = False
    use_action_mask: bool = True
    time_limit_is_terminal: bool = False
    log_info: tuple[str, ...] = ()

    def finish(self, env: Any) -> tuple[Any, int | None]:
        for name, kwargs in self.wrappers:
            env = wrap(env, resolve(name, "env.wrappers"), kwargs)
        table = (Turns if hasattr(env, "observe") else Parallel)(env, self)
        limit = shortest(self.max_episode_steps, self.cap)
        return OwnRandomness(table) if self.own_randomness else table, limit


class Table(abc.ABC):
    """A PettingZoo env with the joint observations and actions of `core.games`.

    PettingZoo's own envs lose their state when they are pickled. Each episode of such an env gets a
    seed of its own, and a checkpoint holds that and the actions since, which are played again.
    """

    def __init__(self, env: Any, recipe: GameRecipe) -> None:
        self.env, self._recipe = env, recipe
        self.names = names_of(getattr(env, "possible_agents", None))
        self._actions = {name: self._space("action_space", x) for name, x in self.names.items()}
        seen = {name: self._space("observation_space", x) for name, x in self.names.items()}
        self._blank = {name: _any_value(space) for name, space in seen.items()}
        self._replays, self._seeds = pickling.dumps(env) is None, np.random.default_rng(0)
        _, infos = self._begin(0)
        self.masks_in_info = any(ACTION_MASK in (info or ()) for info in infos.values())
        self.masks: dict[str, list[int]] = {}  # the number of choices of each masked element
        for name, space in seen.items():
            entries = dict(space.spaces) if isinstance(space, gym.Dict) else None
            offered = self.masks_in_info or ACTION_MASK in (entries or ())
            if recipe.use_action_mask and offered and (sizes := _sizes(self._actions[name])):
                self.masks[name], mask = sizes, {ACTION_MASK: gym.MultiBinary(sum(sizes))}
                seen[name] = games.Dict(games.as_entries(entries or space) | mask)
        shape = (len(self.names),)
        joint = {
            games.PLAYERS: games.Dict(seen),
            games.STATUS: gym.Box(0, len(PlayerStatus), shape, np.int32),
            games.REWARDS: gym.Box(-np.inf, np.inf, shape),
        }
        self._world = None
        with contextlib.suppress(NotImplementedError, AttributeError):  # `state` is optional
            self._world = np.asarray(env.state()) if recipe.world_state else None
        if self._world is not None:
            if self._world.dtype == object:
                raise ConfigError.at("env.id", "state() must return one array of numbers.")
            own = gym.Box(-np.inf, np.inf, self._world.shape)
            joint[WORLD_STATE] = getattr(env, "state_space", own)
        self.observation_space, self.action_space = games.Dict(joint), games.Dict(self._actions)

    @abc.abstractmethod
    def _begin(self, seed: int | None) -> tuple[Any, Any]:
        """Reset the env, and return the observations and the infos by player."""

    @abc.abstractmethod
    def _move(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
        """Take a step. Return the observations, rewards, terminations, truncations and infos."""

    @abc.abstractmethod
    def _movers(self) -> Any:
        """Return the players who are to act, unless their episode is over."""

    def _space(self, method: str, agent: Any) -> Any:
        space = getattr(self.env, method, None)
        with contextlib.suppress(KeyError, AttributeError, NotImplementedError):
            if isinstance(space := space(agent) if callable(space) else None, gym.Space):
                return space
        raise ConfigError.at(
            "env.id",
            f"the env has no {method} for {agent}. Let that method return a Gymnasium space.",
        )

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if self._replays and seed is not None:
            self._seeds = np.random.default_rng(seed)
        return self._start(int(self._seeds.integers(2**31)) if self._replays else seed), {}

    def _start(self, seed: int | None) -> Any:
        self._seed, self._played = seed, list[Any]()
        self._own, self._status = dict(self._blank), np.zeros(len(self.names), np.int32)
        observations, infos = self._begin(seed)
        self._seat({}, {})
        if not (self._status == PlayerStatus.ACTING).any():
            raise ConfigError.at(
                "env.id", "after reset no player is to act. Fill the env's agents."
            )
        return self._joint(observations, {}, infos, "reset")

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._replays:
            self._played.append(copy.deepcopy(action))
        before, pairs = self._status.copy(), zip(self.names.items(), self._status, strict=True)
        actions = {
            agent: action[name] for (name, agent), now in pairs if now == PlayerStatus.ACTING
        }
        observations, rewards, terminations, truncations, infos = self._move(actions)
        self._seat(terminations, truncations)
        over = not (self._status == PlayerStatus.ACTING).any()
        cut = bool(
            ((self._status == PlayerStatus.TRUNCATED) & (before < PlayerStatus.TERMINATED)).any()
        )
        obs = self._joint(observations, rewards, infos, "step", over and not cut)
        info = {str(agent): own for agent, own in infos.items()}
        for key in self._recipe.log_info:  # without a player's name, it is the mean over them
            values = [x for own in infos.values() if (x := lookup(own, key)) is not None]
            if numbers := [contract.number(x) for x in values]:
                info[key] = values[0] if None in numbers else np.mean(numbers)  # type: ignore[arg-type]
        return obs, float(obs[games.REWARDS].mean()), over and not cut, over and cut, info

    def _seat(self, terminations: Any, truncations: Any) -> None:
        """Work out each player's status."""
        present, movers = self.env.agents, self._movers()
        if unknown := [agent for agent in present if str(agent) not in self.names]:
            raise ConfigError.at(
                "env.id", f"{unknown[0]} is in the env's agents. List it in possible_agents too."
            )
        cut = (
            PlayerStatus.TERMINATED
            if self._recipe.time_limit_is_terminal
            else PlayerStatus.TRUNCATED
        )
        for i, agent in enumerate(self.names.values()):
            if terminations.get(agent) or truncations.get(agent):
                self._status[i] = PlayerStatus.TERMINATED if terminations.get(agent) else cut
            elif agent in present:
                self._status[i] = PlayerStatus.ACTING if agent in movers else PlayerStatus.WAITING
            elif self._status[i] == PlayerStatus.ACTING:
                self._status[i] = PlayerStatus.TERMINATED

    def _joint(
        self, observations: Any, rewards: Any, infos: Any, method: str, terminal: bool = False
    ) -> Any:
        players = {}
        for i, (name, agent) in enumerate(self.names.items()):
            acts = self._status[i] == PlayerStatus.ACTING
            if observations.get(agent) is not None:
                self._own[name] = observations[agent]
            elif acts:
                raise ConfigError.at(
                    "env.id",
                    f"{method} gave no observation for {name}, who is to act. Return one for each "
                    "of the env's agents.",
                )
            players[name] = self._own[name]
            if name in self.masks:
                own = games.as_entries(players[name])
                given = own.get(ACTION_MASK, (infos.get(agent) or {}).get(ACTION_MASK))
                players[name] = own | {ACTION_MASK: self._mask(name, given, acts, method)}
        paid = [contract.scalar(rewards.get(x, 0), f"{k}'s reward") for k, x in self.names.items()]
        self._last = {
            games.PLAYERS: players,
            games.STATUS: self._status.copy(),
            games.REWARDS: np.array(paid, np.float32),
        }
        if self._world is not None:
            self._world = self._world if terminal else np.asarray(self.env.state())
            self._last[WORLD_STATE] = self._world
        return self._last

    def _mask(self, name: str, given: Any, acts: bool, method: str) -> np.ndarray:
        sizes = self.masks[name]
        if given is None:
            return np.ones(sum(sizes), bool)
        space = self._actions[name]
        parts = mask_parts(dict(space.spaces) if isinstance(space, gym.Dict) else None, given)
        mask = np.concatenate([np.ravel(part) for part in parts]) != 0
        if len(mask) != sum(sizes):
            problem = f"has {len(mask)} entries. Give one for each of its {sum(sizes)} choices"
        elif acts and not np.logical_or.reduceat(mask, np.cumsum([0, *sizes[:-1]])).all():
            problem = "allows nothing. Allow at least one action, or end the player's episode"
        else:
            return mask
        raise ConfigError.at("env.id", f"after {method}, the action mask of {name} {problem}.")

    def __getstate__(self) -> dict[str, Any]:
        unsaved = ("env",) if self._replays else ("_recipe",)
        state = {name: x for name, x in vars(self).items() if name not in unsaved}
        options = dataclasses.replace(self._recipe, id=None, kwargs={}, wrappers=())
        return {"_recipe": options} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "env" in state:
            return
        plain = dataclasses.replace(self._recipe, own_randomness=False)
        self.env = plain.build()[0].env
        self._start(state["_seed"])
        for action in state["_played"]:
            self.step(action)
        if not data_equivalence(self._last, state["_last"], exact=True):
            raise ValueError("the same seed and actions gave another observation")


class Parallel(Table):
    """The interface in which all players act at once."""

    def _begin(self, seed: int | None) -> tuple[Any, Any]:
        observations, infos = contract.reset(self.env, seed)
        return _by_player("reset", observations=observations, infos=infos)

    def _move(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
        result = self.env.step(actions)
        if not isinstance(result, tuple) or len(result) != 5:
            raise contract.wrong_step(result)
        names = "observations", "rewards", "terminations", "truncations", "infos"
        return _by_player("step", **dict(zip(names, result, strict=True)))

    def _movers(self) -> Any:
        return self.env.agents


class Turns(Table):
    """The interface in which one player acts at a time."""

    def _begin(self, seed: int | None) -> tuple[Any, Any]:
        self.env.reset(seed=seed)
        return self._observed(), self.env.infos

    def _move(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
        env = self.env
        env.step(actions[env.agent_selection])
        rewards, ends, cuts = dict(env.rewards), dict(env.terminations), dict(env.truncations)
        observations, infos = self._observed(), dict(env.infos)
        done = {agent for agent in env.agents if ends.get(agent) or cuts.get(agent)}
        if len(done) < len(env.agents) and env.agent_selection in done:
            for _ in done:  # each takes one step without an action, by which it leaves
                if env.agent_selection in done:
                    env.step(None)
            observations, infos = observations | self._observed(), infos | env.infos
        return observations, rewards, ends, cuts, infos

    def _observed(self) -> dict[Any, Any]:
        return {agent: self.env.observe(agent) for agent in self.env.agents}

    def _movers(self) -> Any:
        return [self.env.agent_selection]


def _by_player(method: str, **results: Any) -> Any:
    for name, result in results.items():
        if not isinstance(result, dict):
            raise ConfigError.at(
                "env.id",
                f"{method} returned {contract.described(result)} as {name}. "
                "Return a dict by player.",
            )
    return tuple(results.values())


def _any_value(space: gym.Space[Any]) -> Any:
    """Return an observation for a player who has had none yet. Nothing is learnt from it."""
    own = copy.deepcopy(space)
    own.seed(0)
    return np.zeros_like(own.sample()) if isinstance(own, gym.Box) else own.sample()


def _sizes(space: Any) -> list[int]:
    """List the number of choices of each discrete element of an action."""
    if isinstance(space, gym.Dict | gym.Tuple):
        parts = space.spaces.values() if isinstance(space, gym.Dict) else space.spaces
        return [size for part in parts for size in _sizes(part)]
    if isinstance(space, gym.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, gym.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [int(space.n)] if isinstance(space, gym.Discrete) else []
