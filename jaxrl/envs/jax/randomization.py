"""`env.randomize`: each env draws its own physics at every reset, and keeps them in its state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.config.sections import EnvConfig
from jaxrl.core.spaces import SpaceTree
from jaxrl.envs import spaces
from jaxrl.envs.jax.params import build_in, is_leaf, replace
from jaxrl.envs.jax.simulator import Drawn, Pose, Simulator, SimulatorStep
from jaxrl.errors import ConfigError

_KEY = "env.randomize"


class Randomized(Simulator):
    """A simulator whose state is a pair: the state of `inner`, and the values that were drawn."""

    def __init__(self, inner: Simulator, sample: Callable[[jax.Array], Drawn]) -> None:
        self.inner, self._sample = inner, sample
        for name in Simulator.__annotations__:
            setattr(self, name, getattr(inner, name))

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        key, sample_key = jax.random.split(key)
        drawn = self._sample(sample_key)
        obs, state = self.inner.reset(key, self.inner.with_drawn(params, drawn))
        return obs, (state, drawn)

    def step(self, key: jax.Array, state: Any, action: Any, params: Any) -> SimulatorStep:
        state, drawn = state
        step = self.inner.step(key, state, action, self.inner.with_drawn(params, drawn))
        # An env that resets itself has done so with the old values, so the caller resets it again.
        return step._replace(state=(step.state, drawn), restart_obs=None)

    def action_space(self, params: Any) -> Any:
        return self.inner.action_space(params)

    def observation_space(self, params: Any) -> SpaceTree:
        return self.inner.observation_space(params)

    def carried_over(self, last: Any, start: Any) -> Any:
        return self.inner.carried_over(last[0], start[0]), start[1]

    def draw(self, state: Any, params: Any) -> Any:
        return self.inner.draw(state[0], self.inner.with_drawn(params, state[1]))

    def pose(self, state: Any) -> Pose | None:
        return self.inner.pose(state[0])


def randomized(simulator: Simulator, config: EnvConfig, params: Any) -> Simulator:
    """Return `simulator` as `env.randomize` asks for it, with the env's own `params`."""
    if not config.randomize:
        return simulator
    if isinstance(config.randomize, dict):
        fields = {
            name: _field(simulator, params, name, *distribution)
            for name, entry in config.randomize.items()
            for distribution in entry.items()
        }

        sample: Callable[[jax.Array], Drawn] = functools.partial(_sample, fields)
        names = list(fields)
    else:
        sample = simulator.randomizer(config.randomize)
        drawn = jax.eval_shape(sample, jax.random.key(0))
        if not (names := _read_by(simulator, params, drawn)):
            raise ConfigError.at(
                _KEY,
                "the function changes nothing that the env reads. Mark each field that "
                "it draws with a 0 in in_axes, and let the env read its model at every step.",
            )
    result = Randomized(simulator, sample)
    result.notes = (*simulator.notes, f"Each env draws {', '.join(names)} at every reset.")
    return result


def _sample(fields: Mapping[str, Callable[[jax.Array], jax.Array]], key: jax.Array) -> Drawn:
    keys = jax.random.split(key, len(fields))
    return {name: fields[name](keys[i]) for i, name in enumerate(sorted(fields))}


def _field(
    simulator: Simulator, params: Any, name: str, kind: str, given: tuple[Any, ...]
) -> Callable[[jax.Array], jax.Array]:
    """Return the function that draws one field of `params`, or say why it cannot be drawn."""
    if simulator.params is None or not simulator.draws_params:
        raise ConfigError.at(
            f"{_KEY}.{name}",
            f"this env has no params to draw. For Brax and Playground, set "
            f"{_KEY} to a function that randomises the model.",
        )
    values = [getattr(build_in(params, {name: value}, _KEY), name) for value in given]
    if obstacle := _obstacle(simulator, params, name, values):
        raise ConfigError.at(f"{_KEY}.{name}", f"{obstacle}")
    options = np.stack(values)
    shape, whole = options.shape[1:], options.dtype.kind in "iu"
    if kind == "choice":
        return lambda key: jnp.asarray(options)[jax.random.randint(key, (), 0, len(options))]
    if options.dtype == bool:
        raise ConfigError.at(
            f"{_KEY}.{name}", "this is true or false. Use {choice: [true, false]}."
        )
    low, high = given
    if kind == "uniform" and whole:
        return lambda key: jax.random.randint(key, shape, int(low), int(high) + 1)
    if kind == "uniform":
        return lambda key: jax.random.uniform(key, shape, jnp.float32, low, high)

    def log_uniform(key: jax.Array) -> jax.Array:
        log = jax.random.uniform(key, shape, jnp.float32, np.log(low), np.log(high + whole))
        return jnp.exp(log).clip(low, high).astype(options.dtype)

    return log_uniform


def _obstacle(simulator: Simulator, params: Any, name: str, values: list[Any]) -> str | None:
    """Say why envs that are stepped together cannot differ in the field `name`, if they cannot."""
    static = (
        "the env needs this value when it is compiled (it is not a number in the pytree, or it "
        f"sets a shape), so its copies cannot differ in it. Sweep env.params.{name} instead."
    )
    if name == simulator.limit_field:
        return "this is the time limit, which all envs share. Give it one value in env.params."
    if not all(isinstance(value, np.generic | jax.Array) for value in values):
        return static
    if len({np.shape(value) for value in values}) > 1 or not is_leaf(params, name):
        return static
    try:
        read = _read_by(simulator, params, {name: values[0]})
    except Exception:  # a fault that is not about tracing comes up again without this field
        _read_by(simulator, params, {})
        return static
    declared = [simulator.action_space(replace(params, **{name: value})) for value in values]
    described = [
        (spaces.action_space(space), np.asarray(spaces.bounds(space, np)).tolist())
        for space in declared
    ]
    if any(each != described[0] for each in described):
        return (
            "the action space depends on this, and a policy has one action space. Sweep "
            f"env.params.{name} instead."
        )
    if not read:
        return (
            "the env's reset and step never read this field, so drawing it would change nothing. "
            "Draw the fields that are computed from it."
        )
    return None


def _read_by(simulator: Simulator, params: Any, drawn: Mapping[str, Any]) -> list[str]:
    return read_by(simulator, lambda **own: simulator.with_drawn(params, own), drawn)


def read_by(simulator: Simulator, bind: Callable[..., Any], drawn: Mapping[str, Any]) -> list[str]:
    """List the entries of `drawn` that a reset or a step reads. `bind` makes params of them."""
    action = spaces.action_space(simulator.action_space(bind()))

    def episode(drawn: Drawn) -> Any:
        bound, key = bind(**drawn), jax.random.key(0)
        start = simulator.reset(key, bound)
        return start, simulator.step(key, start[1], spaces.blank_action(action), bound)

    jaxpr = jax.make_jaxpr(episode)(dict(drawn)).jaxpr
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return [name for name, read in zip(sorted(drawn), used, strict=True) if read]
