"""Finding the adapter for an `env.id`. A library is imported only when an id needs it."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.config.names import names_file, resolve
from jaxrl.config.players import Seating
from jaxrl.config.sections import EnvConfig
from jaxrl.config.stored import usable_env
from jaxrl.core.calling import label
from jaxrl.core.spaces import EnvSpec, leaves, parts_of
from jaxrl.envs import suites
from jaxrl.envs.construct import instantiate, is_instance, takes
from jaxrl.envs.games.python_game import PythonGame
from jaxrl.envs.games.seating import api_of
from jaxrl.envs.jax import brax_env
from jaxrl.envs.protocol import HostEnv, JaxEnv
from jaxrl.envs.python.autoreset import is_vector
from jaxrl.envs.python.env import PythonEnv
from jaxrl.envs.python.recipe import GYMNASIUM
from jaxrl.envs.python.single_group import close
from jaxrl.envs.python.vector_env import (
    TRIAL_ENVS,
    VectorPythonEnv,
    check_size,
    refuse_other_batches,
)
from jaxrl.envs.repeat import repeated
from jaxrl.envs.stacking import with_frame_stack
from jaxrl.errors import ConfigError

_NOT_FOR_GAMES = {
    "frame_stack": "Give the players memory with network.core, or stack in one of env.wrappers.",
    "action_repeat": "Repeat actions in the env, or in one of env.wrappers.",
}


def make_env(config: EnvConfig, trained: Sequence[EnvSpec], seating: Seating) -> JaxEnv | HostEnv:
    """Build the env that `config` describes, with the adapter that its id calls for."""
    config, times = usable_env(config), config.action_repeat
    if config.max_episode_steps:  # from here on it counts the env's own steps
        config = config.model_copy(update={"max_episode_steps": config.max_episode_steps * times})
    env = _adapted(config, seating, sized=not any(spec.spaces_fixed for spec in trained))
    for key, fix in _NOT_FOR_GAMES.items() if env.spec.game else ():
        if getattr(config, key) > 1:
            raise ConfigError.at(f"env.{key}", f"this is for envs with one player. {fix}")
    _continue_as(env, trained)
    if config.randomize and isinstance(env, HostEnv):
        raise ConfigError.at(
            "env.randomize",
            "a Python env has no params to draw. Draw them in its own reset, or in a wrapper.",
        )
    return with_frame_stack(repeated(env, times), config.frame_stack)


def _continue_as(env: JaxEnv | HostEnv, trained: Sequence[EnvSpec]) -> None:
    """Refuse an env's faults, or give it what the specs of the run that it serves have fixed."""

    def shapes(spec: EnvSpec) -> list[tuple[int, ...]]:
        return [space.shape for space in leaves((spec.observation, parts_of(spec.action)))]

    if any(spec.lenient for spec in trained):
        env.warnings, env.seed_fault = (*env.warnings, *map(str, env.faults)), None
        env.adopt(dataclasses.replace(env.spec, lenient=True, shared_counts=True))
    elif env.faults:
        first, *others = env.faults
        raise ConfigError.at(
            first.key or "env", "\n".join([first.problem or "", *map(str, others)])
        )
    alike = [spec for spec in trained if spec.spaces_fixed and shapes(spec) == shapes(env.spec)]
    if alike:
        own = (spec for spec in alike if spec.observation == env.spec.observation)
        env.adopt(next(own, alike[0]))


def _adapted(config: EnvConfig, seating: Seating, sized: bool) -> JaxEnv | HostEnv:
    """If `sized`, a factory that takes `num_envs` is asked for as many envs as are needed."""
    name = config.id
    if isinstance(name, str) and not names_file(name) and not name.startswith("<"):
        prefix, colon, rest = name.partition(":")
        if name.startswith(GYMNASIUM) and rest != "make_vec":
            return PythonEnv(config)
        if colon and prefix in suites.NAMES:
            made = suites.make(prefix, rest, config)
            if isinstance(made, EnvConfig):
                return _from_target(made, resolve(made.id, "env.id"), seating, sized)
            is_game = not isinstance(made, JaxEnv | HostEnv)
            made = _jax_game(prefix, made, config, seating) if is_game else made
            return _without_workers(config, made)
        if not colon:
            from jaxrl.envs.jax.gymnax_env import from_id

            return _without_workers(config, from_id(config))
    return _from_target(config, resolve(name, "env.id"), seating, sized)


def _jax_game(api: str, made: Any, config: EnvConfig, seating: Seating) -> JaxEnv:
    return importlib.import_module(f"jaxrl.envs.games.{api}").adapt(made, config, seating)


def _from_target(config: EnvConfig, target: Any, seating: Seating, sized: bool) -> JaxEnv | HostEnv:
    """Adapt a user's class, factory or instance. A JAX env's `action_space` is a method."""
    brax_env.quieten_warp()
    seeded = takes(target, config.kwargs, "seed") == "required"
    kwargs = {**config.kwargs, "seed": 0} if seeded else config.kwargs
    count = takes(target, kwargs, "num_envs") if sized else None
    if count in ("named", "required"):
        made = instantiate(target, {**kwargs, "num_envs": TRIAL_ENVS})
        if is_vector(made):
            check_size(target, made, TRIAL_ENVS)
            return VectorPythonEnv(config, made, sized=True, seeded=seeded)
        close(made)
    made = instantiate(target, kwargs)
    if (api := api_of(made)) == "pettingzoo":
        return PythonGame(config, None if is_instance(target) else made, seating, seeded)
    if api:
        return _without_workers(config, _jax_game(api, made, config, seating))
    if is_vector(made) and count == "any":
        size = made.num_envs + 1
        close(made)
        if (made := _of_size(target, kwargs, size)) is not None:
            return VectorPythonEnv(config, made, sized=True, seeded=seeded)
        made = instantiate(target, kwargs)
    if is_vector(made) and made.num_envs > 1:
        return VectorPythonEnv(config, None if is_instance(target) else made, seeded=seeded)
    refuse_other_batches(made)
    env = made[0] if isinstance(made, tuple) and len(made) == 2 else made
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError.at(
            "env.id",
            f"{label(target)} gives a {type(env).__name__}, which has no reset and step. "
            "Name an env of a library that jaxrl adapts, or a function that returns one.",
        )
    is_brax = brax_env.follows_brax(made)
    if env is made and not (is_brax or callable(getattr(env, "action_space", None))):
        return PythonEnv(config, None if is_instance(target) else env, seeded=seeded)
    if seeded:
        raise ConfigError.at(
            "env.kwargs",
            f"{label(target)} needs seed. Add that to its kwargs: all members share "
            "one JAX env, which draws from the keys that it is given.",
        )
    if is_brax:
        return _without_workers(config, brax_env.adapt(made, config, trusted=False))
    from jaxrl.envs.jax.gymnax_env import from_object

    return _without_workers(config, from_object(config, made))


def _of_size(factory: Any, kwargs: Mapping[str, Any], size: int) -> Any:
    """Return a vector env of `size` envs, or None if the factory does not obey `num_envs`."""
    try:
        made = instantiate(factory, {**kwargs, "num_envs": size})
    except ConfigError:
        return None
    if is_vector(made) and made.num_envs == size:
        return made
    close(made)
    return None


def _without_workers(config: EnvConfig, env: JaxEnv | HostEnv) -> JaxEnv | HostEnv:
    if config.workers and isinstance(env, JaxEnv):
        note = "env.workers has no effect: a JAX env is stepped inside the compiled program."
        env.notes = (*env.notes, note)
    return env
