"""Finding a time limit that a gymnax env reports as a termination, by trying what the env does.

A clock is a number in the state that each step moves by the same whole amount. It is set forward in
a fresh state, to find the step at which it ends the episode. What that end is depends on the rest:

- If the observation shows the clock, the end is the task's own, as at the close of a trading day.
- If not, and it comes at the env's stated limit, it is a time limit.
- At another step it is the task's own, provided that the clock has some other part in the task.

In any other case behaviour cannot tell, and the user is asked to say.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.sections import EnvConfig
from jaxrl.core.actions import env_action
from jaxrl.core.spaces import box_size, choice_sizes, flat_action
from jaxrl.envs.jax.dataflow import Dataflow, by_path, replaced
from jaxrl.envs.jax.params import one_step_longer, replace
from jaxrl.envs.jax.simulator import CLOCKS, Simulator, SimulatorStep
from jaxrl.errors import ConfigError

if TYPE_CHECKING:
    from jaxrl.envs.jax.simulated import SimulatedEnv

_TRIALS = 8  # first steps, each with its own start and action
_LONGEST = 2**24  # steps


@dataclasses.dataclass(frozen=True)
class HiddenLimit:
    """A time limit among an env's terminations.

    Attributes:
        clock: The path of the clock in the state, or None if the limit is read from the params.
        rate: What a step adds to the clock.
    """

    clock: str | None
    rate: int

    def step(
        self, simulator: Simulator, key: jax.Array, state: Any, action: Any, params: Any
    ) -> SimulatorStep:
        """Take a step. A termination that one more step's time would avoid is a truncation."""
        step = simulator.step(key, state, action, params)
        if self.clock is None:
            params = one_step_longer(params)
        else:
            state = replaced(state, {self.clock: by_path(state)[self.clock] - self.rate})
        later = simulator.step(key, state, action, params)
        cut = jnp.logical_and(step.terminated, jnp.logical_not(later.terminated))
        if simulator.may_repeat:  # it has reset itself, and may have lost the final observation
            step = step._replace(
                obs=jax.tree.map(functools.partial(jnp.where, cut), later.obs, step.obs)
            )
        return step._replace(
            terminated=jnp.logical_and(step.terminated, later.terminated),
            truncated=jnp.logical_or(step.truncated, cut),
        )


class _Clocks:
    """Takes first steps of an env in which some scalars of the state have been moved."""

    def __init__(self, env: SimulatedEnv, params: Any, paths: list[str]) -> None:
        self._env, self._params, self._paths = env, params, paths
        self._compiled = jax.jit(self._first_step, static_argnames="longer")
        firsts = [self._take(trial, {}) for trial in range(_TRIALS)]
        going_on = {trial: moved for trial, (ended, _, moved) in enumerate(firsts) if not ended}
        self._trial = next(iter(going_on), 0)
        moves = {path: {float(moved[path]) for moved in going_on.values()} for path in paths}
        steady = {path: each.pop() for path, each in moves.items() if len(each) == 1}
        self.rates = {path: int(x) for path, x in steady.items() if x and x.is_integer()}

    def ends(self, clock: str, step: int, longer: bool = False) -> bool:
        """Return whether the episode terminates if the clock says that this is its `step`."""
        return bool(self._take(self._trial, {clock: (step - 1) * self.rates[clock]}, longer)[0])

    def is_observed(self, clock: str, last: int) -> bool:
        """Return whether the observation changes with the clock, in an episode of `last` steps."""
        shifts = (0, -1, last // 2 - 1, last - 2)
        seen = [self._take(self._trial, {clock: n * self.rates[clock]})[1] for n in shifts]
        return len({tuple(x.tobytes() for x in jax.tree.leaves(obs)) for obs in seen}) > 1

    def _take(self, trial: int, shifts: dict[str, int], longer: bool = False) -> Any:
        space, rng = self._env.spec.action, np.random.default_rng(trial)
        drawn = [*map(rng.integers, choice_sizes(space)), *rng.uniform(-1, 1, box_size(space))]
        action = np.array(drawn, flat_action(space).dtype)
        moved = {path: np.int32(shifts.get(path, 0)) for path in self._paths}
        return jax.device_get(self._compiled(np.uint32(trial), action, moved, longer=longer))

    def _first_step(self, seed: Any, action: Any, shifts: dict[str, Any], longer: bool) -> Any:
        env, key = self._env, jax.random.key(seed)
        params = one_step_longer(self._params) if longer else self._params
        state = env.simulator.reset(key, params)[1]
        start = {path: jnp.asarray(x) for path, x in by_path(state).items() if path in shifts}
        before = {path: x + shifts[path].astype(x.dtype) for path, x in start.items()}
        action = env_action(env.spec.action, action, env.action_bounds(env.bind.example()))
        step = env.simulator.step(key, replaced(state, before), action, params)
        after = by_path(step.state)
        return step.terminated, step.obs, {p: jnp.float32(after[p]) - before[p] for p in before}


def find_hidden_limit(
    env: SimulatedEnv, config: EnvConfig, bare: Simulator, states_ends: bool
) -> None:
    """Set `env.hidden_limit` if the env has one, and refuse an end that cannot be told from one.

    Args:
        env: The adapted env.
        config: What it was built from.
        bare: The env without its wrappers and its auto-reset, as far as that is possible.
        states_ends: Whether the env has `is_terminated`, which is meant for the task's own ends.
    """
    simulator, params, field = env.simulator, env.bind.base, env.simulator.limit_field
    stated = [float(getattr(each, field)) for each in (params, simulator.params) if field]
    if field and stated[0] == 1:  # an episode of one step would show no clock
        params, stated = replace(params, **{field: getattr(simulator.params, field)}), stated[1:]
    if config.time_limit_is_terminal:
        return
    flow = Dataflow(simulator, params)
    paths = [p for p in flow.sources(lambda step: step.terminated) if _may_count(p, flow.leaves[p])]
    if not paths:
        return
    clocks = _Clocks(env, params, paths)
    for clock, rate in clocks.rates.items():
        kind = flow.leaves[clock].dtype
        most = min(_LONGEST, jnp.iinfo(kind).max) if jnp.issubdtype(kind, jnp.integer) else _LONGEST
        limits = {math.ceil(limit / abs(rate)) for limit in stated if 1 <= limit < most}
        ends = functools.partial(clocks.ends, clock)
        last = _first_true(ends, most // abs(rate), limits | {config.max_episode_steps or 1})
        if last is None:
            continue
        follows, reached = not ends(last, longer=True), last <= (stated or [math.inf])[0]
        observed = clocks.is_observed(clock, last)
        if not reached and (follows or observed):
            continue
        if observed and (states_ends or not follows):
            env.notes += (f"The end after {last:,} steps is observed, and is the task's own.",)
        elif _is_confirmed(config, last) or ((follows or last in limits) and not observed):
            env.hidden_limit = HiddenLimit(None if follows else clock, rate)
            env.notes += (f"The env is done after {last:,} steps, which counts as a time limit.",)
            return
        elif observed or (reached and _only_counts(Dataflow(bare, params), clock)):
            env.faults += (_unclear(last, config.action_repeat),)


def _may_count(path: str, leaf: Any) -> bool:
    return not leaf.shape and (jnp.issubdtype(leaf.dtype, jnp.integer) or path.endswith(CLOCKS))


def _first_true(ends: Callable[[int], bool], most: int, guesses: set[int]) -> int | None:
    """Find the first step that `ends`. A test for equality shows only at one of the `guesses`."""
    if ends(most):
        return bisect.bisect_left(range(most), True, lo=1, key=ends)
    return next(filter(ends, sorted(guesses)), None)


def _is_confirmed(config: EnvConfig, last: int) -> bool:
    """Return whether the user has given this step as the time limit."""
    return 0 <= (config.max_episode_steps or 0) - last < config.action_repeat


def _only_counts(flow: Dataflow, clock: str) -> bool:
    """Return whether nothing in the task moves the clock, and it decides nothing but the end."""
    own = max((p for p in flow.leaves if p in clock), key=len, default=None)  # without wrappers
    if own is None:
        return clock.endswith(CLOCKS)
    rest = flow.sources(lambda step: (step.reward, replaced(step.state, {own: None})))
    return own not in rest and flow.sources(lambda step: by_path(step.state)[own]) == [own]


def _unclear(last: int, repeat: int) -> ConfigError:
    return ConfigError.at(
        "env.id",
        f"the env's clock ends every episode after {last:,} steps, and the env does not "
        "show whether that is a time limit or the task's own end. For a time limit, after which "
        f"the agent bootstraps, set env.max_episode_steps to {-(-last // repeat)}. For the task's "
        "own end, set env.time_limit_is_terminal to true.",
    )
