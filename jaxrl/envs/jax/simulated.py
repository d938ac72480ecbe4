"""The `JaxEnv` that all JAX adapters share: time limits, auto-reset and fixed dtypes."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.config.sections import EnvConfig
from jaxrl.core.calling import blame
from jaxrl.core.differentiation import without_stop_gradient
from jaxrl.core.spaces import ACTION_MASK, ActionSpace, Box, box_size, conform, mask_parts, parts_of
from jaxrl.envs import spaces
from jaxrl.envs.info import lookup
from jaxrl.envs.jax import checks
from jaxrl.envs.jax.hidden_limits import HiddenLimit
from jaxrl.envs.jax.params import ParamBinding, build_in, choose_traced, field_names, replace
from jaxrl.envs.jax.randomization import randomized
from jaxrl.envs.jax.simulator import Simulator, SimulatorStep, inner_steps
from jaxrl.envs.jax.statistics import jax_faults
from jaxrl.envs.protocol import JaxEnv, Params, StepOutcome


class SimulatedEnv(JaxEnv):
    """Makes a `JaxEnv` of a `Simulator`.

    Its state is a pair: the simulator's state, and the number of steps in the episode so far. The
    count is None unless this class has a time limit to enforce.
    """

    trial: Any = None  # the compiled start-up check, if this env has one
    hidden_limit: HiddenLimit | None = None

    def __init__(self, simulator: Simulator, config: EnvConfig) -> None:
        self.simulator = simulator
        self._config, self._failures = config, simulator.failures
        self._limit = config.max_episode_steps or simulator.default_limit
        base = build_in(simulator.params, config.params)
        with blame("env.id", "tracing the env"):
            base = self._with_limit(base)
            self.simulator = simulator = randomized(simulator, config, base)
            declared = simulator.action_space(base)
            action = spaces.action_space(declared)
            self.bind = choose_traced(base, config.params, functools.partial(self._traces, action))
            first, self._state_types, step = _settle(simulator, self.bind, action)
            checks.check_shapes(first, step, config.log_info)
            returned = jax.tree.map(_observed, first, step.obs)
            observation = spaces.as_returned(simulator.observation_space(base), returned)
            action = spaces.within(action, spaces.bounds(declared, np))
        if simulator.binary:
            observation = Box(observation.shape, "bool")
        self.spec = spaces.env_spec(observation, action, config)
        self.traced_params = self.bind.traced
        if self.traced_params and box_size(action):
            jaxpr = jax.make_jaxpr(self.action_bounds)(self.bind.example()).jaxpr
            self.bounds_vary = any(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])
        self.metrics = tuple(k for k, x in step.metrics.items() if getattr(x, "size", None) == 1)
        self._logged = (*config.log_info, *self.metrics)
        masked = (spaces.mask_note("the observation's action_mask"),) if self.spec.masked else ()
        self.notes = (*simulator.notes, *masked)

    def check_wrappers(self, bare_reset: Callable[[jax.Array], Any]) -> None:
        """Refuse wrappers that keep running statistics. `bare_reset` gives a state without them."""
        key = "env.wrappers" if self._config.wrappers else "env.id"
        with blame(key, "running the env"):
            bare = jax.eval_shape(bare_reset, jax.eval_shape(jax.random.key, 0))
            self.faults += tuple(jax_faults(self.simulator, self.bind.base, bare, key))

    def time_limit(self, params: Mapping[str, float]) -> int | None:
        own, field = self.simulator.limit, self.simulator.limit_field
        if field is not None and self.simulator.obeys_limit_field:
            value = getattr(self.bind.base, field)
            if field in self.traced_params:
                whole = isinstance(value, np.integer)
                value = round(params[field]) if whole else params[field]
            own = max(1, math.ceil(value)) if math.isfinite(value) else None
        return min(filter(None, (own, self._limit)), default=None)

    def capped(self, steps: int) -> SimulatedEnv:
        env = copy.copy(self)
        env._limit = min(steps, self._limit or steps)
        return env

    def with_every_param(self) -> tuple[SimulatedEnv, dict[str, float]]:
        env, base, own = copy.copy(self), self.bind.base, self.traced_params
        values = {name: getattr(base, name) for name in field_names(base) if name not in own}
        floats = {k: float(x) for k, x in values.items() if isinstance(x, np.floating)}
        more = choose_traced(base, floats, functools.partial(self._traces, self.spec.action)).traced
        env.bind, env.traced_params = ParamBinding(base, own + more), own + more
        return env, {name: floats[name] for name in more}

    def raise_failure(self) -> None:
        if self.calls_python:
            jax.effects_barrier()
        if self._failures:
            raise self._failures.pop()

    def check(self, params: Mapping[str, float]) -> None:
        if self.trial is not None:
            checks.check_values(self, {name: np.float32(x) for name, x in params.items()})

    def action_bounds(self, params: Params) -> tuple[Any, Any] | None:
        if not box_size(self.spec.action):
            return None
        return spaces.bounds(self.simulator.action_space(self.bind(params)), jnp)

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, Any]:
        obs, state = self.simulator.reset(key, self.bind(params))
        steps = jnp.zeros((), jnp.int32) if self._limit else None
        return self._observe(obs), (_cast(state, self._state_types), steps)

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        return self.restart(self.advance(key, state, action, params), state, params, fresh)

    def advance(self, key: jax.Array, state: Any, action: Any, params: Params) -> SimulatorStep:
        """Step the simulator, and return its results in fixed dtypes."""
        method = self.simulator.step
        if self.hidden_limit:
            method = functools.partial(self.hidden_limit.step, self.simulator)
        take = functools.partial(method, key, state[0], action, self.bind(params))
        step = without_stop_gradient(take) if self.simulator.detaches else take()
        return SimulatorStep(
            self._observe(step.obs),
            _cast(step.state, self._state_types),
            _scalar(step.reward, jnp.float32),
            _scalar(step.terminated, jnp.bool_),
            _scalar(step.truncated, jnp.bool_),
            {name: _scalar(lookup(step.info, name), jnp.float32) for name in self._logged},
            None if step.restart_obs is None else self._observe(step.restart_obs),
        )

    def ends(self, step: SimulatorStep, before: Any) -> jax.Array:
        """Return whether the step from the state `before` is the last of its episode."""
        ended = step.terminated | step.truncated
        return ended | (before[1] + 1 >= self._limit) if self._limit else ended

    def restart(
        self, step: SimulatorStep, before: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        """Finish what `advance` began at `before`: count the step, and restart an ended episode."""
        done, ended = self.ends(step, before), step.terminated | step.truncated
        steps = jnp.where(done, 0, before[1] + 1) if self._limit else None
        fresh_obs, (fresh_state, _) = fresh
        fresh_state = self.simulator.carried_over(step.state, fresh_state)
        if step.restart_obs is None:
            obs, state = _select(done, (fresh_obs, fresh_state), (step.obs, step.state))
        else:
            obs, state = step.restart_obs, step.state
            if steps is not None:
                obs, state = _select(done & ~ended, (fresh_obs, fresh_state), (obs, state))
        terminated = done if self._config.time_limit_is_terminal else step.terminated
        outcome = StepOutcome(
            step.obs, step.reward, terminated, done & ~terminated, dict(step.info)
        )
        return obs, (state, steps), outcome

    def _observe(self, obs: Any) -> Any:
        obs = spaces.plain(obs)
        if self.spec.masked:
            parts = mask_parts(parts_of(self.spec.action), obs[ACTION_MASK])
            obs[ACTION_MASK] = jnp.concatenate([jnp.ravel(part) for part in parts])
        return conform(self.spec.observation, obs, lambda space, x: _strong(x, space.dtype))

    def _with_limit(self, params: Any) -> Any:
        """Write `env.max_episode_steps` into the env's own params, unless the user set both."""
        field, limit = self.simulator.limit_field, self._limit
        if field is None or not limit or field in self._config.params:
            return params
        if self.simulator.may_repeat:
            limit *= inner_steps(self.simulator, params)
        return build_in(replace(params, **{field: limit}), {})

    def _traces(self, action: ActionSpace, bind: ParamBinding) -> bool:
        """Return whether the env still works when the parameters in `bind` are traced."""

        def declare(params: Params) -> None:
            self.simulator.observation_space(bind(params))
            spaces.action_space(self.simulator.action_space(bind(params)))

        try:
            jax.eval_shape(declare, bind.example())
            _settle(self.simulator, bind, action)
        except Exception:  # a fault that is not about tracing comes up again, and is reported then
            return False
        return True


def _settle(
    simulator: Simulator, bind: ParamBinding, action: ActionSpace
) -> tuple[Any, Any, SimulatorStep]:
    """Find dtypes for the state that a step does not widen.

    Returns:
        The shapes and dtypes of the first observation, of the state, and of a step's results.
    """

    def reset(params: Params) -> tuple[Any, Any]:
        obs, state = simulator.reset(jax.random.key(0), bind(params))
        return spaces.plain(obs), state

    def advance(state: Any, params: Params) -> SimulatorStep:
        blank = spaces.blank_action(action)
        step = simulator.step(jax.random.key(0), state, blank, bind(params))
        return step._replace(obs=spaces.plain(step.obs), restart_obs=spaces.plain(step.restart_obs))

    first, state = jax.eval_shape(reset, bind.example())
    types = jax.tree.map(_wider, state, state)
    while True:
        step = jax.eval_shape(advance, types, bind.example())
        checks.check_state(types, step.state)
        wider = jax.tree.map(_wider, types, step.state)
        if jax.tree.leaves(wider) == jax.tree.leaves(types):
            return first, types, step
        types = wider


def _wider(a: Any, b: Any) -> jax.ShapeDtypeStruct:
    dtype = a.dtype if a.dtype == b.dtype else jnp.promote_types(a.dtype, b.dtype)
    return jax.ShapeDtypeStruct(a.shape, dtype)


def _observed(from_reset: Any, from_step: Any) -> jax.ShapeDtypeStruct:
    """Return a type that holds both observations. uint32 becomes float32, as int32 is too small."""
    dtypes = [jnp.float32 if x.dtype == jnp.uint32 else x.dtype for x in (from_reset, from_step)]
    return jax.ShapeDtypeStruct(from_reset.shape, jnp.promote_types(*dtypes))


def _strong(value: Any, dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return value
    return jnp.asarray(value, dtype)


def _cast(state: Any, types: Any) -> Any:
    return jax.tree.map(lambda leaf, like: _strong(leaf, like.dtype), state, types)


def _scalar(value: Any, dtype: Any) -> jax.Array:
    return jnp.asarray(value, dtype).reshape(())


def _select(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(functools.partial(jax.lax.select, condition), chosen, otherwise)
