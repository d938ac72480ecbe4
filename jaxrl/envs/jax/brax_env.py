"""The adapter for envs with Brax's interface, which MuJoCo Playground shares.

Their own auto-reset is not used, because it loses the final observation and always returns to the
same start state. This module imports neither library, and MuJoCo Warp only for an env on it.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from jaxrl.config.names import resolve
from jaxrl.config.sections import EnvConfig
from jaxrl.core.calling import blame, label
from jaxrl.envs.info import reported_cut
from jaxrl.envs.jax.checks import check_values
from jaxrl.envs.jax.params import field_names, replace
from jaxrl.envs.jax.randomization import read_by
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import Drawn, Pose, Simulator, SimulatorStep, precise
from jaxrl.envs.jax.spare_starts import SpareStartEnv
from jaxrl.envs.python.layers import layers
from jaxrl.envs.suites import wrapped
from jaxrl.errors import ConfigError

_LEFT_OUT = {
    "AutoResetWrapper": "resets",
    "BraxAutoResetWrapper": "resets",
    "VmapWrapper": "batches",
}
_PRESERVED = "AutoResetWrapper_preserve_info"  # Playground's place in `info` for a curriculum
# These tasks show their clock and set it to 0 in the final observation, whose value then misleads.
_TIMED_TASKS = ("mujoco_playground._src.manipulation.aloha.handover",)


class _WithDrawn(NamedTuple):
    """An env's `params`, with the fields of its model that it has drawn."""

    params: Any
    drawn: Drawn


class Brax(Simulator):
    """A Brax or Playground env. Its `params` are the attributes that `env.params` names."""

    default_limit = 1000  # as in brax.envs.create
    draws_params = False

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.bare = env, getattr(env, "unwrapped", env)
        own = getattr(self.bare, "_config", None)  # Playground's settings
        self.default_limit = getattr(own, "episode_length", self.default_limit)
        self._model_name = "_mjx_model" if hasattr(self.bare, "_mjx_model") else "sys"
        self._model = getattr(self.bare, self._model_name, None)
        calls: list[Any] = [functools.partial(self._call, name) for name in ("reset", "step")]
        self.physics = getattr(getattr(self._model, "impl", None), "value", "jax")
        if self.physics == "warp":
            from jaxrl.envs.jax import warp

            quieten_warp()
            self.notes = ("Its physics runs on MuJoCo Warp.",)
            setattr(self.bare, self._model_name, model := warp.prepared(self._model))
            self._model, engine = model, warp.Warp(self.bare, config)
            calls, self.failures = list(map(engine.sized, calls)), engine.failure
        elif self.physics != "jax":
            raise ConfigError.at(
                "env.kwargs",
                f"the env's physics has impl={self.physics!r}. Set that to jax or warp.",
            )
        self.step_seconds = float(getattr(self.bare, "dt", 0)) or None
        if config.params:
            values = [float(getattr(self._holder(name), name)) for name in config.params]
            kind: Any = collections.namedtuple("Attributes", [*config.params])  # type: ignore[misc]
            self.params = kind(*values)
        self._actions = Box(-1.0, 1.0, (env.action_size,))
        # Physics takes seconds to trace, and jit does that once. It also gives the env its own
        # copy of the state's dicts, which these libraries update in place.
        self._reset, self._step = (jax.jit(lambda *args, f=f: f(*args)) for f in calls)
        self._adopt_wrappers(config.max_episode_steps)

    def _holder(self, name: str) -> Any:
        """Return what holds a number of this name: the env, or the config of a Playground task."""
        for holder in (self.bare, getattr(self.bare, "_config", None)):
            if not name.startswith("_") and isinstance(getattr(holder, name, None), numbers.Real):
                return holder
        raise ConfigError.at(
            f"env.params.{name}",
            f"this needs an attribute {name} that holds a number, in the env or in its config. "
            f"Give the env that, or pass the value to its constructor as env.kwargs.{name}.",
        )

    def _adopt_wrappers(self, limit: int | None) -> None:
        """Take out the wrappers whose work jaxrl does, and give an `EpisodeWrapper` the limit."""
        outer: Any = self
        while hasattr(layer := vars(outer).get("env"), "step") and layer is not self.bare:
            name = type(layer).__name__
            if name.endswith("DomainRandomizationVmapWrapper"):
                raise ConfigError.at(
                    "env.id",
                    f"jaxrl batches the env itself, so it cannot use a {name}. Remove it, "
                    "and name its function in env.randomize.",
                )
            if name in _LEFT_OUT:
                outer.env = layer.env
                self.notes += (f"The {name} is left out: jaxrl {_LEFT_OUT[name]} the env itself.",)
                continue
            outer.env = outer = copy.copy(layer)  # the user may still need the original
            if any(kind.__name__ == "EpisodeWrapper" for kind in type(layer).__mro__):
                if limit:
                    outer.episode_length = limit * outer.action_repeat
                self.default_limit = -(-outer.episode_length // outer.action_repeat)

    @precise()
    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        state = self._reset(params, key)
        return state.obs, state

    @precise()
    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> SimulatorStep:
        last_obs, state = state.obs, self._step(params, state, action)
        terminated = jnp.logical_and(state.done, jnp.logical_not(reported_cut(state.info)))
        # Playground ends an episode whose physics has blown up. That must not end the run.
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state.obs)]).all()
        blown = terminated & ~finite
        obs, reward = state.obs, jnp.where(blown & ~jnp.isfinite(state.reward), 0, state.reward)
        if jax.tree.map(jnp.shape, obs) == jax.tree.map(jnp.shape, last_obs):
            obs = jax.tree.map(lambda old, new: jnp.where(blown, old, new), last_obs, obs)
        info = {**state.info, **state.metrics}
        return SimulatorStep(
            obs, state, reward, terminated, state.done, info, metrics=state.metrics
        )

    def carried_over(self, last: Any, start: Any) -> Any:
        if _PRESERVED not in start.info:
            return start
        return start.replace(info={**start.info, _PRESERVED: last.info[_PRESERVED]})

    def action_space(self, params: Any) -> Any:
        return self._actions

    def pose(self, state: Any) -> Pose | None:
        model = getattr(self.bare, "mj_model", None) or getattr(self._model, "mj_model", None)
        data = state.data if hasattr(state, "data") else getattr(state, "pipeline_state", None)
        if model is None or data is None:
            return None
        if hasattr(data, "qpos"):
            return Pose(model, *jax.device_get((data.qpos, (data.mocap_pos, data.mocap_quat))))
        return Pose(model, jax.device_get(data.q), None)

    def with_drawn(self, params: Any, drawn: Drawn) -> _WithDrawn:
        return _WithDrawn(params, drawn)

    def randomizer(self, name: Any) -> Callable[[jax.Array], Drawn]:
        if name is True:
            raise ConfigError.at(
                "env.randomize",
                "this env has no randomiser of its own. Name a function "
                "(model, keys) -> (model, in_axes), as Brax's randomization_fn is.",
            )
        if self._model is None:
            raise ConfigError.at(
                "env.randomize",
                "the env has no model to randomise. Keep it in self.sys, as Brax "
                "does, or in self._mjx_model, as Playground does.",
            )
        function, (names, _, structure) = resolve(name, "env.randomize"), self._fields()

        def sample(key: jax.Array) -> Drawn:
            with blame("env.randomize", f"calling {label(function)}"):
                result = function(self._model, key[None])
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise ConfigError.at(
                        "env.randomize",
                        f"{label(function)} returned a {type(result).__name__}. "
                        "Return the model and its in_axes.",
                    )
                fields = zip(names, *map(structure.flatten_up_to, result), strict=True)
                return {name: x.squeeze(axis) for name, x, axis in fields if axis is not None}

        return sample

    def _fields(self) -> tuple[list[str], list[Any], Any]:
        """Return the dotted names of the model's arrays, the arrays, and the model's structure."""
        pairs, structure = jax.tree.flatten_with_path(self._model)
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]
        return names, [leaf for _, leaf in pairs], structure

    def _call(self, method: str, params: Any, *arguments: Any) -> Any:
        params, drawn = params if isinstance(params, _WithDrawn) else (params, None)
        with contextlib.ExitStack() as stack:
            if drawn:
                stack.enter_context(self._model_with(drawn))
            holders = [(self._holder(name), name) for name in field_names(params)]
            for holder, name in holders:
                # Playground's config would refuse a traced number in the place of a float.
                stack.enter_context(getattr(holder, "ignore_type", contextlib.nullcontext)())
                stack.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, getattr(params, name))
            state = getattr(self.env, method)(*arguments)
        if not all(hasattr(state, name) for name in ("obs", "reward", "done", "metrics", "info")):
            raise ConfigError.at(
                "env.id",
                f"{method} returned a {type(state).__name__}. An env with an action_size "
                "follows Brax, so return a State with obs, reward, done, metrics and info.",
            )
        return state

    @contextlib.contextmanager
    def _model_with(self, drawn: Mapping[str, Any]) -> Iterator[None]:
        """Let the env see a model with other values in some fields, as Brax's own trainer does."""
        names, leaves, structure = self._fields()
        setattr(self.bare, self._model_name, structure.unflatten(map(drawn.get, names, leaves)))
        try:
            yield
        finally:
            setattr(self.bare, self._model_name, self._model)


def _check_params(simulator: Brax, params: Any) -> None:
    """Refuse an attribute that the env reads only when it is built."""
    values = {name: getattr(params, name) for name in field_names(params)}
    read = read_by(simulator, functools.partial(replace, params), values) if values else ()
    for name in values.keys() - read:
        raise ConfigError.at(
            f"env.params.{name}",
            "the env's reset and step never read this attribute, so setting it would change "
            f"nothing. Pass it to the constructor as env.kwargs.{name}.",
        )


def quieten_warp() -> None:
    """If MuJoCo Warp has been imported, keep it from printing its banner and each kernel's name."""
    if hasattr(warp := sys.modules.get("warp"), "LOG_WARNING"):
        warp.config.log_level = warp.LOG_WARNING  # type: ignore[union-attr]


def follows_brax(env: Any) -> bool:
    """Return whether an env has Brax's interface, and not gymnax's or Gymnasium's."""
    return not hasattr(env, "action_space") and hasattr(env, "action_size")


def adapt(env: Any, config: EnvConfig, trusted: bool = True) -> SimulatedEnv:
    """Wrap and adapt an env. One that is not `trusted` is also run for a few steps."""
    with blame("env.id", "reading the env's sizes"):
        simulator = Brax(wrapped(env, config), config)
    if any(kind.__module__ in _TIMED_TASKS for kind in type(simulator.bare).__mro__):
        config = config.model_copy(update={"time_limit_is_terminal": True})
        simulator.notes += ("This task observes its clock, so its time limit is terminal.",)
    adapted = SpareStartEnv(simulator, config)
    _check_params(simulator, adapted.bind.base)
    *_, inner = layers(simulator.env)
    if inner is not simulator.env:
        adapted.check_wrappers(inner.reset)
    if not trusted:
        check_values(adapted)
    if simulator.physics == "warp":  # its kernels are calls into this process
        adapted.spec, adapted.calls_python = dataclasses.replace(adapted.spec, warp=True), True
    return adapted
