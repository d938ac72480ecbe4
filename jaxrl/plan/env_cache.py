"""Building each env once for all the configs that differ only in its traced parameters."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.config.identity import key_of, without
from jaxrl.config.players import Seating
from jaxrl.config.schema import Config
from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import Schedule, values_of
from jaxrl.core.actions import is_off_centre
from jaxrl.core.spaces import EnvSpec, box_size
from jaxrl.envs import make_env
from jaxrl.envs.known import EnvFacts, KnownEnv
from jaxrl.envs.protocol import Env, HostEnv
from jaxrl.errors import ConfigError
from jaxrl.kept.shelf import Shelf
from jaxrl.kept.trust import is_built_in

ONTO_BOUNDS = ("bounded", "squashed")  # the kinds of action that are mapped onto a Box's bounds


class EnvCache:
    """Gives each config its env.

    Args:
        trained: For weights that are already trained, their specs.
        rescaled: Whether their Box actions are rescaled, if the bounds may have changed since.
        shelf: Keeps what is known of built-in envs, so that a later start need not build them.
    """

    def __init__(
        self,
        trained: Sequence[EnvSpec] = (),
        rescaled: bool | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        self._trained, self._rescaled = trained, rescaled
        self._shelf = (shelf or Shelf()).within("env", [spec for spec in trained if spec.lenient])
        self._built: dict[str, list[tuple[EnvConfig, Env]]] = {}

    def get(self, whole: Config) -> Env:
        """Return a config's env, with Box actions rescaled if the agent acts from -1 to 1."""
        kind = whole.agent.actions
        return self._get(
            whole.env, whole._seating, kind in ONTO_BOUNDS or self._rescaled, kind == "squashed"
        )

    def for_evaluation(self, whole: Config, key: str = "env") -> Env:
        """Return the env of `evaluate.env` or `evaluate.test_env`, with training's actions."""
        trained = self.get(whole)
        if not (getattr(whole.evaluate, key) and whole.evaluate.episodes):
            return trained
        mapping = [getattr(trained.spec.action, name, False) for name in ("rescaled", "squashed")]
        try:
            env = self._get(whole._env_for(key), whole._seating, *mapping)
            check_spaces(env.spec, trained.spec)
        except ConfigError as error:
            section, dot, inner = (error.key or "").partition(".")
            if section != "env":
                raise ConfigError.at(f"evaluate.{key}", str(error)) from error.__cause__
            where, problem = f"evaluate.{key}{dot}{inner}", error.problem or ""
            raise ConfigError.at(where, problem) from error.__cause__
        if isinstance(env, HostEnv) != isinstance(trained, HostEnv):
            raise ConfigError.at(
                f"evaluate.{key}.id",
                "a run cannot mix JAX envs and Python envs. Remove this key, and after training "
                "run: jaxrl eval DIR env.id=...",
            )
        return env

    def _get(
        self, config: EnvConfig, seating: Seating, rescaled: bool | None, squashed: bool
    ) -> Env:
        config, how = with_physics(config, self._trained), (seating, rescaled, squashed)
        family = key_of([*seating, *how[1:], *config.params, *without(config, ["params"])])
        alike = self._built.setdefault(family, [])
        for index, (first, env) in enumerate(alike):
            same = _built_in_params(first, env) == _built_in_params(config, env)
            if same and (rescaled is not None or _maps_alike(config, env)):
                if _fractions(config) - _fractions(first):
                    # This refuses a fraction where the env declares a whole number.
                    self._make(family, config, *how)
                    alike[index] = (config, env)
                return env
        alike.append((config, self._make(family, config, *how)))
        return alike[-1][1]

    def _make(
        self,
        family: str,
        config: EnvConfig,
        seating: Seating,
        rescaled: bool | None,
        squashed: bool,
    ) -> Env:
        @functools.cache
        def build() -> Any:
            env = make_env(config, self._trained, seating)
            action: Any = env.spec.action
            if rescaled is not None and box_size(action):
                action = dataclasses.replace(action, rescaled=rescaled, squashed=squashed)
                env.spec = dataclasses.replace(env.spec, action=action)
            own: list[Any] = [family, _built_in_params(config, env)]
            if isinstance(env, HostEnv):  # nothing of it is traced, but its files are imported
                names = config.id, *(wrapper.id for wrapper in config.wrappers)
                own = [config.log_info, [name for name in names if isinstance(name, str)]]
            env.key = key_of([*own, repr(env.spec)])
            can_be_kept = is_built_in(config) and not env.calls_python
            env.is_built_in = isinstance(env, HostEnv) or can_be_kept
            return env

        def facts() -> EnvFacts:
            return EnvFacts.of(build(), first_params(config, build()))

        if not (self._shelf.is_lasting and is_built_in(config)):
            return build()
        # Which params are traced, and so need not be in the key, is known once the env is built.
        values = config.params.values()
        kinds = [(isinstance(x, Schedule), _can_be_traced(x) or key_of(x)) for x in values]
        shelf = self._shelf.within(family, kinds, sorted(_fractions(config)))
        known = KnownEnv(shelf.value("any", facts), build, shelf)
        own = config.params if known.bounds_vary else _built_in_params(config, known)
        if own:
            shelf = shelf.within(key_of(own))
            known = KnownEnv(shelf.value("own", facts), build, shelf)
        return known


def with_physics(config: EnvConfig, trained: Sequence[EnvSpec]) -> EnvConfig:
    """Choose a Playground task's physics: as its run began, and else its own on an NVIDIA GPU."""
    if not str(config.id).startswith("playground:") or "impl" in config.kwargs:
        return config
    if not trained and _is_nvidia():
        return config
    impl = "warp" if (trained[0].warp if trained else config.kwargs.get("vision")) else "jax"
    return config.model_copy(update={"kwargs": {**config.kwargs, "impl": impl}})


def _is_nvidia() -> bool:
    return "cuda" in jax.devices()[0].client.platform_version.lower()


def _can_be_traced(value: Any) -> bool:
    return (
        isinstance(value, Schedule)
        or type(value) is float
        or (type(value) is int and abs(value) <= 2**24)
    )


def _built_in_params(config: EnvConfig, env: Env) -> dict[str, str]:
    """Return the keys of the `env.params` that this env cannot be given as traced numbers."""
    return {
        name: key_of(value)
        for name, value in config.params.items()
        if name not in env.traced_params or not _can_be_traced(value)
    }


def _fractions(config: EnvConfig) -> set[str]:
    return {name for name, x in config.params.items() if isinstance(x, float) and x % 1}


def _maps_alike(config: EnvConfig, env: Env) -> bool:
    """Return whether `env` rescales actions as one of the config's own would."""
    action: Any = env.spec.action
    if env.spec.spaces_fixed or not env.bounds_vary:
        return True
    return is_off_centre(action, first_bounds(config, env)) == action.rescaled


def check_spaces(now: EnvSpec, trained: EnvSpec) -> None:
    """Raise if an env's spaces differ from those that a policy is trained on."""
    pairs = [(spec.observation, spec.action) for spec in (trained, now)]
    if pairs[0] != pairs[1] or now.masked != trained.masked:
        spaces = jax.tree.map(str, pairs)
        raise ConfigError.at(
            "env",
            f"the policy was trained on the spaces {spaces[0]}, and this env has "
            f"{spaces[1]}. Use an env with the same.",
        )


def first_params(config: EnvConfig, env: Env) -> dict[str, Any]:
    """Return the values of an env's traced params as a run begins."""
    return {name: np.float32(values_of(config.params[name])[0]) for name in env.traced_params}


def first_bounds(config: EnvConfig, env: Env) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of a Box action as a run begins."""
    bounds = _compiled_bounds(env) if env.bounds_vary else env.action_bounds
    return jax.device_get(bounds(first_params(config, env)))


@functools.lru_cache(maxsize=4)
def _compiled_bounds(env: Env) -> Any:
    """A sweep asks for the bounds at each of its points."""
    return jax.jit(env.action_bounds)
