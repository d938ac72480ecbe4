"""How to build one Python env, in a form that can be sent to a worker."""

from __future__ import annotations

import copy
import dataclasses
import random
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from jaxrl.config.names import import_module, names_file, resolve
from jaxrl.config.values import suggestion
from jaxrl.core.calling import Arguments, blame, own_copy
from jaxrl.envs.construct import explain_arguments, instantiate, is_instance, takes, wrap
from jaxrl.envs.python import limits
from jaxrl.envs.python.autoreset import OneOfVector, is_vector
from jaxrl.envs.python.layers import layers
from jaxrl.envs.python.limits import shortest
from jaxrl.errors import ConfigError

GYMNASIUM = "gymnasium:"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The parts of the config that build one Python env.

    Attributes:
        own_randomness: Whether to wrap the env in `OwnRandomness`.
        cap: A further time limit, which the env and its wrappers are not told of.
        seeded: Whether the factory is given a `seed`. Each seeded reset then builds a new env.
    """

    id: Any
    kwargs: Mapping[str, Any]
    wrappers: tuple[tuple[Any, Mapping[str, Any]], ...]
    max_episode_steps: int | None
    own_randomness: bool = False
    cap: int | None = None
    seeded: bool = False

    def takes(self, name: str) -> str | None:
        """Say how the factory takes an argument, as `construct.takes` does."""
        return None if self._is_registered else takes(resolve(self.id, "env.id"), self.kwargs, name)

    def arguments(self, seed: int) -> dict[str, Any]:
        """Return the factory's arguments."""
        return {**self.kwargs, "seed": seed} if self.seeded else dict(self.kwargs)

    @property
    def _is_registered(self) -> bool:
        return isinstance(self.id, str) and self.id.startswith(GYMNASIUM)

    def build(self, drawn: bool = False, seed: int = 0) -> tuple[Any, int | None]:
        """Return a new env, and the time limit that the caller must apply to it.

        With `drawn`, the env is asked to render RGB arrays.
        """
        if self._is_registered:
            return self.finish(_registered(self.id.removeprefix(GYMNASIUM), self.kwargs, drawn))
        target, kwargs = resolve(self.id, "env.id"), self.arguments(seed)
        if is_instance(target):
            with blame("env.id", "copying the env (name its class or a factory instead)"):
                env = copy.deepcopy(target)
        else:
            if drawn and "render_mode" in Arguments.of(target).named:
                kwargs["render_mode"] = "rgb_array"
            env = instantiate(target, kwargs)
        if drawn:
            list(layers(env))[-1].render_mode = "rgb_array"
        return self.finish(env)

    def files(self) -> list[ModuleType]:
        """Import and return the modules of the env and wrappers that the config names by path."""
        names = [self.id, *(name for name, _ in self.wrappers)]
        paths = {
            name.removeprefix(GYMNASIUM).rpartition(":")[0] for name in filter(names_file, names)
        }
        return [import_module(path, "env.id") for path in paths]

    def finish(self, env: Any) -> tuple[Any, int | None]:
        """Apply the wrappers and the time limit to a bare env, and return what `build` does.

        Outer wrappers that only check or count steps are removed, since `EnvGroup` does their work.
        """
        if limit := self.max_episode_steps:
            limits.state_limit(env, limit)
        for name, kwargs in self.wrappers:
            env = wrap(env, resolve(name, "env.wrappers"), kwargs)
        while type(env) in limits.BOOKKEEPING:
            limit = shortest(limit, getattr(env, "_max_episode_steps", None))
            env = env.env
        if is_vector(env):
            env = OneOfVector(env)
        if self.max_episode_steps:
            env = limits.enforce_limit(env, self.max_episode_steps)
        return OwnRandomness(env) if self.own_randomness else env, shortest(limit, self.cap)


class OwnRandomness:
    """Gives an env that draws from `random` or `numpy.random` a seeded stream of its own."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None = None, **options: Any) -> Any:
        if seed is not None:
            self.seed(seed)
        return self._call(self.env.reset, seed=seed, **options)

    def seed(self, seed: int) -> None:
        self._bits, self._state = np.random.MT19937(seed), random.Random(seed).getstate()

    def step(self, action: Any) -> Any:
        return self._call(self.env.step, action)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bits, state = np.random.get_bit_generator(), random.getstate()  # type: ignore[attr-defined]
        np.random.set_bit_generator(self._bits)  # type: ignore[attr-defined]
        random.setstate(self._state)
        try:
            return method(*args, **kwargs)
        finally:
            self._state = random.getstate()
            np.random.set_bit_generator(bits)  # type: ignore[attr-defined]
            random.setstate(state)


def _registered(name: str, kwargs: Mapping[str, Any], drawn: bool) -> Any:
    module, _, name = name.rpartition(":")
    if module:
        import_module(module, "env.id")
    options = {**kwargs, "render_mode": "rgb_array"} if drawn else dict(kwargs)
    with blame("env.id", f"building {name}"):
        try:
            return gymnasium.make(name, **{"disable_env_checker": True, **own_copy(options)})
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            hint = suggestion(name, gymnasium.registry)
            raise ConfigError.at(
                "env.id",
                f"Gymnasium has no env {name}.{hint} If a "
                f"module registers it, write gymnasium:module:{name}.",
            ) from None
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError.at("env.id", f"{name} needs another package. {error}") from None
        except TypeError as error:
            explain_arguments(str(error), _creator(name), kwargs, "env.kwargs")
            raise


def _creator(name: str) -> Any:
    creator = getattr(gymnasium.registry.get(name), "entry_point", gymnasium.make)
    return resolve(creator, "env.id")
