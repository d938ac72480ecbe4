"""Atari games on ale-py's threaded vector env, with the preprocessing of Mnih et al. 2015.

An episode is a whole game, and its rewards are the real score. Only learning sees the rewards
clipped, and a lost life as a termination.
"""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorWrapper, utils

from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import suggestion
from jaxrl.core.calling import blame
from jaxrl.envs import suites
from jaxrl.envs.protocol import TRAINING_REWARD, TRAINING_TERMINATED
from jaxrl.envs.python.seeding import Response
from jaxrl.envs.python.vector_env import VectorPythonEnv, VectorRecipe
from jaxrl.errors import ConfigError

_TAKEN = {  # ale-py's arguments that jaxrl sets, each with what to do instead
    "game": "Name the game in env.id",
    "num_envs": "Set collect.num_envs",
    "stack_num": "Set env.frame_stack",
    "life_loss_info": "Set env.kwargs.episodic_life",
    "batch_size": "Remove it",
    "autoreset_mode": "Remove it",
}
_DEFAULTS = {
    **{
        name: parameter.default
        for name, parameter in inspect.signature(AtariVectorEnv).parameters.items()
        if name not in _TAKEN
    },
    "episodic_life": True,
}
_RANGES = {  # ale-py crashes or hangs outside some of these
    "frameskip": (1, 1000),
    "img_height": (1, 1000),
    "img_width": (1, 1000),
    "noop_max": (0, 10_000),
    "num_threads": (0, 1024),
    "max_num_frames_per_episode": (1, 2**31 - 2),
    "repeat_action_probability": (0, 1),
    "continuous_action_threshold": (0, 1),
    "thread_affinity_offset": (-1, 1024),
}
_TWO_PLAYERS = ("combat", "joust", "maze_craze", "warlords")  # ale-py cannot load these
_SCREEN: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160}


def make(name: str, config: EnvConfig) -> AtariEnv:
    """Build the game `name`, which is written like `MsPacman` or `ms_pacman`."""
    games = [game for game in roms.get_all_rom_ids() if game not in _TWO_PLAYERS]
    titles = {game.title().replace("_", ""): game for game in games}
    if name not in games:
        suites.check_name("atari", name, titles)
    for key, value in config.kwargs.items():
        _check_argument(key, value)
    options = {**_DEFAULTS, **config.kwargs}
    return AtariEnv(config.model_copy(update={"id": titles.get(name, name), "kwargs": options}))


def _check_argument(key: str, value: Any) -> None:
    if key in _TAKEN:
        raise ConfigError.at(f"env.kwargs.{key}", f"jaxrl sets this itself. {_TAKEN[key]}.")
    if key not in _DEFAULTS:
        raise ConfigError.at(
            f"env.kwargs.{key}",
            f"Atari has no such argument.{suggestion(key, _DEFAULTS)} It takes "
            f"{', '.join(_DEFAULTS)}.",
        )
    kind, (low, high) = type(_DEFAULTS[key]), _RANGES.get(key, (-np.inf, np.inf))
    if type(value) not in ((int, float) if kind is float else (kind,)) or not low <= value <= high:
        number = f"a {'whole ' * (kind is int)}number from {low:,} to {high:,}"
        wanted = "true or false" if kind is bool else number
        raise ConfigError.at(f"env.kwargs.{key}", f"{value!r} will not do. Write {wanted}.")


class _Frames(VectorWrapper):
    """The games, each observing a single frame. The caller resets them.

    ale-py's vector env cannot render. So to be `drawn`, a second one plays the same games in
    colour and at full size.
    """

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, game: str, count: int, options: dict[str, Any], drawn: bool) -> None:
        options |= {"stack_num": 1, "episodic_life": False, "reward_clipping": False}
        super().__init__(AtariVectorEnv(game, count, **options))
        self._twin = AtariVectorEnv(game, count, **options | _SCREEN) if drawn else None
        self._screens: Any = None
        self.max_episode_steps = -(-options["max_num_frames_per_episode"] // options["frameskip"])
        shape = self.env.single_observation_space.shape or ()
        self.single_observation_space = Box(0, 255, shape[1:], np.uint8)
        self.observation_space = utils.batch_space(self.single_observation_space, count)

    def reset(self, **arguments: Any) -> Any:
        if self._twin:
            self._screens = self._twin.reset(**arguments)[0]
        obs, info = self.env.reset(**arguments)
        return obs[:, 0], info

    def step(self, actions: Any) -> Any:
        if self._twin:
            self._screens = self._twin.step(actions)[0]
        obs, *rest = self.env.step(actions)
        return obs[:, 0], *rest

    def render(self) -> Any:
        return tuple(self._screens[:, 0])


class _TrainingSignal(VectorWrapper):
    """Adds to `info` the reward and the termination that learning is to see."""

    def __init__(self, env: Any, clips: bool, counts_lives: bool) -> None:
        super().__init__(env)
        self._clips, self._counts_lives = clips, counts_lives

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        self._lives = info["lives"].copy()
        return obs, info

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        before, self._lives = self._lives, info["lives"].copy()
        # Some games go on for a few frames after their last life, and then end by themselves.
        lost = self._counts_lives & (self._lives < before) & (self._lives > 0)
        info[TRAINING_REWARD] = np.clip(reward, -1, 1) if self._clips else reward
        info[TRAINING_TERMINATED] = lost
        return obs, reward, terminated, truncated, info


@dataclasses.dataclass(frozen=True)
class _AtariRecipe(VectorRecipe):
    """Builds a game. `id` is the name of its ROM, and `kwargs` hold every option."""

    def build(self, drawn: bool = False, seed: int = 0, count: int = 1) -> tuple[Any, int | None]:
        with blame("env.id", f"building {self.id}"):
            return self.finish(_Frames(self.id, count, dict(self.kwargs), drawn))

    def takes(self, name: str) -> None:
        """There is no factory."""

    def wrapped(self, env: Any) -> Any:
        clips, counts_lives = self.kwargs["reward_clipping"], self.kwargs["episodic_life"]
        return _TrainingSignal(super().wrapped(env), clips, counts_lives)


class AtariEnv(VectorPythonEnv):
    """One game. Frames are stacked outside it, so that replay can hold each of them once."""

    recipe_class = _AtariRecipe
    shaped = True

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config, sized=True)
        seen = {"reward_clipping": "rewards clipped to 1", "episodic_life": "a lost life as an end"}
        if sees := " and ".join(text for key, text in seen.items() if config.kwargs[key]):
            self.notes += (f"Learning sees {sees}. Returns are whole games' real scores.",)

    def _response(self, env: Any) -> Response:
        """ale-py obeys its seed, and a trial would load the game again."""
        return Response()

    def _try_out(self, group: Any) -> None:
        """Leave out the search for an episode's end, since the reset mode is known."""
        super(VectorPythonEnv, self)._try_out(group)
