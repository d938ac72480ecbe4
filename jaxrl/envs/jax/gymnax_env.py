"""The adapter for gymnax envs and their wrappers."""

from __future__ import annotations

import re
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from gymnax.wrappers.compat import LegacyStepAPIWrapper

from jaxrl.config.names import resolve
from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import suggestion
from jaxrl.core.calling import blame, label
from jaxrl.core.spaces import SpaceTree
from jaxrl.envs import spaces
from jaxrl.envs.construct import call, wrap
from jaxrl.envs.info import reported_cut
from jaxrl.envs.jax import legacy
from jaxrl.envs.jax.checks import StaleFinalObservation, check_values
from jaxrl.envs.jax.hidden_limits import find_hidden_limit
from jaxrl.envs.jax.params import build_in, limit_field, one_step_longer
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import Simulator, SimulatorStep, precise
from jaxrl.errors import ConfigError

_DOWNLOADS = ("MNISTBandit-bsuite",)
# The modules whose `step` and `reset` add nothing to `step_env` and `reset_env` but an auto-reset.
_BASES = ("gymnax.environments.environment", "craftax.environment_base.environment_bases")


class Gymnax(Simulator):
    """A gymnax env that is stepped through its own `step`, and so resets itself."""

    may_repeat = True

    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.params = env, params
        self.limit_field = limit_field(params)
        self.obeys_limit_field = not legacy.overrides(env, "is_truncated")

    @precise()
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        return _pair(self.env.reset(key, params))

    @precise()
    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> SimulatorStep:
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        if "final_observation" not in info:
            raise ConfigError(
                'env.id: step returned no info["final_observation"]. Put the observation from '
                "before the auto-reset there; a wrapper must pass on the info that it gets."
            )
        return SimulatorStep(
            info["final_observation"], state, reward, terminated, truncated, _arrays(info), obs
        )

    def action_space(self, params: Any) -> Any:
        return _space(self.env.action_space, params)

    def draw(self, state: Any, params: Any) -> Any:
        from jaxrl.envs.jax.gymnax_drawing import draw

        return draw(self.env, state, params)

    def observation_space(self, params: Any) -> SpaceTree:
        try:
            declared = _space(getattr(self.env, "observation_space", None), params)
        except NotImplementedError:
            return None
        return spaces.observation_space(declared) if spaces.kind_of(declared) else None


class BareGymnax(Gymnax):
    """A gymnax env that is stepped through `step_env`.

    This saves the reset that gymnax's `step` computes every time, whether or not it is needed.
    """

    may_repeat = False

    def __init__(self, env: Any, params: Any) -> None:
        super().__init__(env, params)
        self.binary = type(env).__module__.startswith("gymnax.environments.minatar.")

    @precise()
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        return _pair(self.env.reset_env(key, params))

    @precise()
    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> SimulatorStep:
        result = self.env.step_env(key, state, action, params)
        if _count(result) != 5:
            raise ConfigError.at(
                "env.id",
                f"step_env returned {_count(result)} values. Return five: observation, "
                "state, reward, terminated, info.",
            )
        obs, new_state, reward, terminated, info = result
        truncated = self._is_truncated(new_state, params)
        if legacy.done_includes_limit(self.env):
            later = self.done_under(one_step_longer(params), key, state, action, new_state)
            truncated = jnp.logical_or(truncated, terminated)
            terminated = jnp.logical_and(terminated, later)
        info = _arrays(info)
        if (cut := reported_cut(info)) is not False:
            truncated = jnp.logical_or(truncated, jnp.logical_and(terminated, cut))
            terminated = jnp.logical_and(terminated, jnp.logical_not(cut))
        return SimulatorStep(obs, new_state, reward, terminated, truncated, info)

    def done_under(self, params: Any, key: jax.Array, before: Any, action: Any, after: Any) -> Any:
        """Return the `done` that the step from `before` to `after` would give under `params`."""
        return self.env.step_env(key, before, action, params)[3]

    def _is_truncated(self, state: Any, params: Any) -> Any:
        if not legacy.overrides(self.env, "is_truncated"):
            untimed = legacy.done_includes_limit(self.env) and not hasattr(state, "time")
            if untimed or self.limit_field != "max_steps_in_episode":
                return False
        return self.env.is_truncated(state, params) if hasattr(self.env, "is_truncated") else False


def gymnax_ids() -> list[str]:
    """Return the ids of the gymnax envs that need no download."""
    return [name for name in gymnax.registered_envs if name not in _DOWNLOADS]


def from_id(config: EnvConfig) -> SimulatedEnv:
    """Build and adapt the registered gymnax env that `config.id` names."""
    if config.id not in gymnax.registered_envs:
        raise _unknown_id(config.id)
    factory = gymnax.registration._registry[config.id]  # its signature makes the better errors
    return from_object(config, call(factory, config.kwargs, "env.id", "env.kwargs"))


def from_object(config: EnvConfig, made: Any) -> SimulatedEnv:
    """Adapt what a class or factory returned: an env, or an env and its params."""
    with blame("env.id", "reading default_params"):
        env, params = made if isinstance(made, tuple) else (made, made.default_params)
    legacy.restore_discount(legacy.innermost(env))
    try:
        return _adapt(config, env, params, trust_final=True)
    except StaleFinalObservation:
        # Code for the older API knows nothing of the final observation, and is not at fault.
        return _adapt(config, env, params, trust_final=False)


def _adapt(config: EnvConfig, env: Any, params: Any, trust_final: bool) -> SimulatedEnv:
    if _is_bare(env) and not config.wrappers:
        simulator: Gymnax = BareGymnax(env, params)
    else:
        simulator = Gymnax(_wrapped(config, env, params, trust_final), params)
    simulator.detaches = is_built_in = type(env).__module__.startswith("gymnax.environments.")
    adapted = SimulatedEnv(simulator, config)
    if config.wrappers or not is_built_in:
        inner = legacy.innermost(env)
        bare = BareGymnax(inner, params) if legacy.has_parts(inner) else simulator
        if config.wrappers or inner is not env:
            adapted.check_wrappers(lambda key: inner.reset(key, adapted.bind.base)[1])
        with blame("env.id", "running the env"):
            find_hidden_limit(adapted, config, bare, legacy.overrides(inner, "is_terminated"))
        check_values(adapted)
    return adapted


def _wrapped(config: EnvConfig, env: Any, params: Any, trust_final: bool) -> Any:
    """Apply the wrappers, handing each the API that it was written for."""
    params = build_in(params, config.params)
    with blame("env.id", "tracing the env"):
        env = _current(env, params, trust_final, "env.id")
    for entry in config.wrappers:
        wrapper = resolve(entry.id, "env.wrappers")
        with blame("env.wrappers", f"tracing {label(wrapper)}"):
            try:
                env = _current(wrap(env, wrapper, entry.kwargs), params, trust_final)
            except ValueError as error:
                if "too many values to unpack" not in str(error):
                    raise
                older = wrap(LegacyStepAPIWrapper(env), wrapper, entry.kwargs)
                env = _current(older, params, trust_final)
    return env


def _current(env: Any, params: Any, trust_final: bool, key: str = "env.wrappers") -> Any:
    """Return `env`, adapted if necessary so that its `step` returns six values."""
    counts = []

    def trial(rng: jax.Array) -> None:
        _, state = _pair(env.reset(rng, params))
        counts.append(_count(env.step(rng, state, spaces.blank_action(action), params)))

    action = spaces.action_space(_space(env.action_space, params))
    jax.eval_shape(trial, jax.eval_shape(jax.random.key, 0))
    if counts[0] not in (5, 6):
        raise ConfigError.at(
            key,
            f"step returned {counts[0]} values. Return six: observation, state, reward, "
            "terminated, truncated, info.",
        )
    older = counts[0] == 5 or (hasattr(env, "is_truncated") and legacy.done_includes_limit(env))
    return legacy.SixValues(env, trust_final) if older else env


def _is_bare(env: Any) -> bool:
    """Return whether `reset` and `step` are the base class's, so that they can be bypassed."""
    for method in ("reset", "step"):
        owner = next((c for c in type(env).__mro__ if method in vars(c)), None)
        if owner is None or owner.__module__ not in _BASES or method in vars(env):
            return False
    return True


def _space(declared: Any, params: Any) -> Any:
    return declared(params) if callable(declared) else declared


def _count(result: Any) -> int:
    return len(result) if isinstance(result, tuple | list) else 1


def _pair(result: Any) -> tuple[Any, Any]:
    if _count(result) != 2:
        raise ConfigError.at(
            "env.id", f"reset returned {_count(result)} values. Return two: observation, state."
        )
    return result[0], result[1]


def _arrays(info: Any) -> dict[str, Any]:
    if not isinstance(info, dict):
        raise ConfigError.at(
            "env.id", f"step returned a {type(info).__name__} as info. Return a dict."
        )
    return {name: value for name, value in info.items() if not isinstance(value, str)}


def _unknown_id(name: str) -> ConfigError:
    import gymnasium

    hint = suggestion(name, gymnax_ids())
    if game := re.fullmatch(r"ALE/(\w+)-v\d|(\w+)(?:NoFrameskip|Deterministic)-v\d", name):
        hint = f" Did you mean atari:{game[1] or game[2]}?"
    elif name in gymnasium.registry:
        hint = f" Did you mean gymnasium:{name}?"
    return ConfigError.at(
        "env.id",
        f"gymnax has no env {name}.{hint} `jaxrl list envs` shows its ids. Others are "
        "written gymnasium:ID, package.module:Name or path/file.py:Name.",
    )
