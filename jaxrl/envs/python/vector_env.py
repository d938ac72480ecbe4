"""The `HostEnv` for a Gymnasium vector env, or for a factory of one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import time
import weakref
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from jaxrl.config.names import resolve
from jaxrl.config.sections import EnvConfig
from jaxrl.core.calling import label
from jaxrl.envs.construct import instantiate, is_instance, takes, wrap
from jaxrl.envs.protocol import EnvPool
from jaxrl.envs.python import pickling, vector_contract
from jaxrl.envs.python.autoreset import is_vector
from jaxrl.envs.python.env import PythonEnv
from jaxrl.envs.python.layers import attribute, layers
from jaxrl.envs.python.limits import shortest
from jaxrl.envs.python.pool import Pool
from jaxrl.envs.python.recipe import OwnRandomness, Recipe
from jaxrl.envs.python.single_group import close
from jaxrl.envs.python.vector_group import (
    VectorGroup,
    VectorGroups,
    can_reset_some,
    check_partial_reset,
)
from jaxrl.errors import ConfigError

TRIAL_ENVS = 2
_TRIAL_STEPS, _TRIAL_SECONDS = 2000, 1.0  # spent looking for the end of an episode
_SKIPPING_NOTE = (
    "This vector env spends a step on each reset. Those steps are left out and not counted, so an "
    "iteration can have fewer env steps than stated, and a budget can take more iterations."
)


def check_size(factory: Any, env: Any, count: int) -> None:
    """Refuse a vector env that does not hold as many envs as its factory was asked for."""
    if env.num_envs != count:
        close(env)
        raise ConfigError.at(
            "env.id",
            f"{label(factory)} does not make as many envs as it is asked for: it made "
            f"{env.num_envs} when jaxrl tried it with {count}. jaxrl asks for collect.num_envs to "
            "train on, and for other numbers to try the env and to evaluate. Pass its num_envs on, "
            "or fix the size with env.kwargs.num_envs.",
        )


@dataclasses.dataclass(frozen=True)
class VectorRecipe(Recipe):
    """The parts of the config that build one vector env.

    Attributes:
        sized: Whether jaxrl chooses the number of envs, and gives the factory that as `num_envs`.
    """

    sized: bool = False

    def takes(self, name: str) -> str | None:
        return takes(resolve(self.id, "env.id"), self.kwargs, name)

    def build(self, drawn: bool = False, seed: int = 0, count: int = 1) -> tuple[Any, int | None]:
        """Build a vector env of `count` envs, unless its size is fixed. See `Recipe.build`."""
        target, kwargs = resolve(self.id, "env.id"), self.arguments(seed)
        if is_instance(target):
            data = pickling.dumps(target)
            return self.finish((data and pickling.loads(data, ())) or _Lent(target))
        sized = {"num_envs": count} if self.sized else {}
        env = instantiate(target, kwargs | sized | ({"render_mode": "rgb_array"} if drawn else {}))
        if sized:
            check_size(target, env, count)
        return self.finish(env)

    def finish(self, env: Any) -> tuple[Any, int | None]:
        env, limit = self.wrapped(env), shortest(self.max_episode_steps, self.cap)
        return OwnRandomness(env) if self.own_randomness else env, limit

    def wrapped(self, env: Any) -> Any:
        """Apply the wrappers, which must be Gymnasium's vector wrappers or like them."""
        for name, kwargs in self.wrappers:
            wrapper = resolve(name, "env.wrappers")
            if inspect.isclass(wrapper) and hasattr(wrapper, "get_wrapper_attr"):
                close(env)
                raise ConfigError.at(
                    "env.wrappers",
                    f"{label(wrapper)} wraps a single env, and this is a vector env. "
                    "Use a wrapper from gymnasium.wrappers.vector.",
                )
            env = wrap(env, wrapper, kwargs)
        return env


class _Lent(VectorWrapper):
    """The user's own instance, if it cannot be copied. It serves one pool at a time."""

    _in_use: ClassVar[Any] = weakref.WeakValueDictionary()

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if self._in_use.setdefault(id(env), self) is not self:
            raise ConfigError.at(
                "env.id",
                "this vector env cannot be copied, and the run needs a second one. Name a "
                "function that takes num_envs and returns a new vector env.",
            )

    def close(self, **_: Any) -> None:
        """Give the env back, and leave it open."""
        if self._in_use.get(id(self.env)) is self:
            del self._in_use[id(self.env)]


class VectorPythonEnv(PythonEnv):
    """A vector env. Each member gets its own, so that it trains as it would alone."""

    recipe: VectorRecipe
    recipe_class = VectorRecipe
    space_prefix = "single_"

    def __init__(self, config: EnvConfig, made: Any = None, **choices: Any) -> None:
        super().__init__(config, made, **choices)
        if config.workers:
            self.notes += ("env.workers has no effect: a vector env steps its envs itself.",)
        if self.skips_steps:
            self.notes += (_SKIPPING_NOTE,)

    def alone(self, env: Any, limit: int | None) -> VectorGroup:
        return VectorGroup(env, limit, self.terms)

    def open(self, count: int, members: int = 1) -> EnvPool:
        each, groups = count // members, []
        size = each if self.vector_size == 1 else self.vector_size or 1
        with contextlib.ExitStack() as on_failure:
            for used in [min(size, each - start) for start in range(0, each, size)] * members:
                env, limit = self.recipe.build(count=used)
                on_failure.callback(close, env)
                rebuild = functools.partial(self._rebuilt, used) if self.recipe.seeded else None
                groups.append(VectorGroup(env, limit, self.terms, used, rebuild, self.recipe.files))
            pool = Pool(VectorGroups(groups), self.spec, self.terms.log_info)
            on_failure.pop_all()
        return pool

    def instance_bytes(self) -> int:
        return super().instance_bytes() // (self.vector_size or 1)

    def _rebuilt(self, count: int, seed: int) -> Any:
        return self.recipe.build(seed=seed, count=count)[0]

    def _may_spoil(self, env: Any) -> bool:
        return not any(isinstance(layer, _Lent) for layer in layers(env))

    def _own_limit(self, env: Any) -> int | None:
        spec = attribute(env, "spec")
        stated = (
            getattr(getattr(spec, "config", None), "max_episode_steps", None),  # envpool's
            attribute(env, "max_episode_steps"),
            getattr(spec, "kwargs", {}).get("max_episode_steps"),
            getattr(spec, "max_episode_steps", None),
        )
        return next((limit for limit in stated if isinstance(limit, int) and limit > 0), None)

    def _describe(self, env: Any) -> None:
        resets_some, limit = can_reset_some(env), self._config.max_episode_steps
        if limit and not resets_some:
            raise ConfigError.at(
                "env.max_episode_steps",
                "jaxrl cannot reset one env of this vector env. Set the "
                "limit in the env itself, through env.kwargs.",
            )
        if limit and limit > (own := self._own_limit(env) or limit):
            raise ConfigError.at(
                "env.max_episode_steps",
                f"the vector env ends its episodes after {own:,} steps, and "
                "jaxrl can only shorten that. Set the limit in the env itself, through env.kwargs.",
            )
        self.vector_size = 1 if self.recipe.sized else attribute(env, "num_envs")
        mode = vector_contract.reset_mode(env)
        self.skips_steps = mode is AutoresetMode.NEXT_STEP and not resets_some
        super()._describe(env)
        if self.terms.mask_source is None:  # or the actions of this check might not be allowed
            check_partial_reset(env)

    def _mask_method(self, env: Any) -> Any:
        return vector_contract.mask_method(env)

    def _try_out(self, group: Any) -> None:
        """Also play to the end of an episode, which shows whether the reset mode is as declared."""
        super()._try_out(group)
        rng, deadline = np.random.default_rng(0), time.monotonic() + _TRIAL_SECONDS
        obs = group.reset([0])
        for _ in range(_TRIAL_STEPS):
            step = group.step(self._random_action(rng, obs), np.ones(1, bool))
            obs = step.obs
            if step.terminated[0] or step.truncated[0] or time.monotonic() > deadline:
                break


def refuse_other_batches(env: Any) -> None:
    """Refuse a batch of envs from another library, which would be read as a single env."""
    if not is_vector(env) and any(hasattr(layer, "step_wait") for layer in layers(env)):
        close(env)
        raise ConfigError.at(
            "env.id",
            f"{label(env)} holds several envs, but is not a gymnasium.vector.VectorEnv. "
            "Name the single env, or a factory of a Gymnasium vector env.",
        )
