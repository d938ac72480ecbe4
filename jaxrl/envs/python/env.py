"""The `HostEnv` for Gymnasium envs, and for other classes with the same methods."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
import random
import time
import tracemalloc
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import suggestion, values_of
from jaxrl.core.actions import env_action
from jaxrl.core.calling import FAILURES
from jaxrl.core.spaces import (
    ACTION_MASK,
    Box,
    Composite,
    EnvSpec,
    box_size,
    choice_sizes,
    flat_action,
    leaves,
    map_leaves,
    parts_of,
)
from jaxrl.envs import spaces
from jaxrl.envs.info import keys_of, unknown_key
from jaxrl.envs.protocol import SHAPING, EnvPool, HostEnv, Params
from jaxrl.envs.python import contract, seeding
from jaxrl.envs.python.contract import Contract, Leaf
from jaxrl.envs.python.group import StepArrays
from jaxrl.envs.python.layers import attribute
from jaxrl.envs.python.limits import own_limits, shortest
from jaxrl.envs.python.pool import Pool
from jaxrl.envs.python.recipe import Recipe
from jaxrl.envs.python.remote import RemoteGroups
from jaxrl.envs.python.settings import check_params, write_params
from jaxrl.envs.python.single_group import EnvGroup, close
from jaxrl.envs.python.statistics import own_faults, wrapper_faults
from jaxrl.errors import ConfigError

_MASK_SOURCES = {
    "observation": "the observation's action_mask",
    "method": "the env's action_masks()",
    "info": 'info["action_mask"]',
}
_RANDOMNESS_NOTE = (
    "The env draws from the global `random` or `numpy.random`, so each copy is given a seeded "
    "stream of its own. Drawing from self.np_random is faster."
)
_SEED_NOTE = (
    "The factory is given a seed, which differs between members and for each evaluation. "
    "env.kwargs.seed would fix it."
)
_SEARCH_STEPS, _SEARCH_SECONDS = 2000, 1.0  # spent looking for `env.log_info` keys
_ONE = np.ones(1, bool)


class PythonEnv(HostEnv):
    """A Python env. One trial copy is built and stepped first, to find its spaces and check it."""

    terms: Contract
    recipe_class: ClassVar[type[Recipe]] = Recipe
    space_prefix: ClassVar[str] = ""  # of the attributes that hold the spaces of a single env

    def __init__(self, config: EnvConfig, made: Any = None, **choices: Any) -> None:
        """`made` is a spare, unused env from `env.id`. `choices` are fields of the recipe."""
        self._config, self.traced_params = config, tuple(config.params)
        wrappers = tuple((entry.id, entry.kwargs) for entry in config.wrappers)
        parts = config.id, config.kwargs, wrappers, config.max_episode_steps
        self.recipe = self.recipe_class(*parts, **choices)
        self._instance_bytes: int | None = None
        env, limit = self.recipe.build() if made is None else self.recipe.finish(made)
        self._limit = shortest(limit, self._own_limit(env))
        randomness = _global_randomness()
        try:
            check_params(env, config.params)
            write_params(env, {name: values_of(x)[0] for name, x in config.params.items()})
            self._describe(env)
            self._try_out(self.alone(env, limit))
            response = self._response(env)
            draws_globally = _global_randomness() != randomness
            self.faults = self._statistics(env, response)
        except FAILURES as error:
            raise contract.as_env_error(error) from None
        finally:
            close(env)
        if draws_globally:
            self.recipe = dataclasses.replace(self.recipe, own_randomness=True)
            self.notes += (_RANDOMNESS_NOTE,)
        self._settle_seed(seeding.Response() if draws_globally else response)

    def time_limit(self, params: Mapping[str, float]) -> int | None:
        return self._limit

    def capped(self, steps: int) -> PythonEnv:
        env = copy.copy(self)
        env.recipe, env._limit = (
            dataclasses.replace(self.recipe, cap=steps),
            shortest(self._limit, steps),
        )
        return env

    def instance_bytes(self) -> int:
        if self._instance_bytes is None:
            with contextlib.ExitStack() as stack:
                if not tracemalloc.is_tracing():
                    tracemalloc.start()
                    stack.callback(tracemalloc.stop)
                before = tracemalloc.get_traced_memory()[0]
                pool = Pool(self.alone(*self.recipe.build()), self.spec, self.terms.log_info)
                stack.callback(pool.close)
                pool.reset([0])
                self._instance_bytes = max(0, tracemalloc.get_traced_memory()[0] - before)
        return self._instance_bytes

    def action_bounds(self, params: Params) -> tuple[Any, Any] | None:
        return self._bounds

    def adopt(self, spec: EnvSpec) -> None:
        self.spec, self.terms = spec, dataclasses.replace(self.terms, leaves=_leaves(spec))

    def alone(self, env: Any, limit: int | None) -> Any:
        """Return a group that steps just one env, from what the recipe has built."""
        return EnvGroup([env], limit, self.terms)

    def open(self, count: int, members: int = 1) -> EnvPool:
        workers = min(self._config.workers, count)
        if workers:
            remote = RemoteGroups(self.recipe, self.terms, count, workers)
            return Pool(remote, self.spec, self.terms.log_info)
        return Pool(EnvGroup.build(self.recipe, self.terms, count), self.spec, self.terms.log_info)

    def _play(self, env: Any, seed: int, steps: int) -> dict[str, Any]:
        """Take some steps from a seed, with actions that are the same at every call."""
        group, rng = self.alone(env, None), np.random.default_rng(0)
        obs, rewards = [group.reset([seed])], []
        for _ in range(steps):
            step = group.step(self._random_action(rng, obs[-1]), _ONE)
            obs += [step.next_obs, step.obs]
            rewards.append(step.reward)
        return {"obs": obs, "reward": rewards}

    def _response(self, env: Any) -> seeding.Response:
        # One step shows little, but a single env's generators can be seen, and it may be slow.
        return seeding.response_of(env, self._play, seeding.LONG_PLAY if self.vector_size else 1)

    def _statistics(self, env: Any, response: seeding.Response) -> tuple[ConfigError, ...]:
        """List the ways in which the trial env scales its results by running statistics."""
        faults: list[ConfigError] = []
        if self._may_spoil(env):
            faults += wrapper_faults(env, "env.wrappers" if self._config.wrappers else "env.id")
        if not (faults or response.repeats):
            faults += own_faults(env, lambda: self._play(env, 0, seeding.LONG_PLAY))
        return tuple({str(fault): fault for fault in faults}.values())

    def _may_spoil(self, env: Any) -> bool:
        """Return whether the trial env is jaxrl's own, and may be given made-up values."""
        return True

    def _settle_seed(self, response: seeding.Response) -> None:
        always = self.vector_size is not None
        self.recipe, ignored = seeding.settle(self.recipe, response, self._play, always)
        if self.recipe.seeded:
            self.notes += (_SEED_NOTE,)
        if ignored:
            self.seed_fault = ConfigError.at("env.id", seeding.IGNORED)
            self.warnings += (str(self.seed_fault),)

    def _own_limit(self, env: Any) -> int | None:
        return shortest(*own_limits(env))

    def _mask_method(self, env: Any) -> Any:
        return attribute(env, "action_masks")

    def _describe(self, env: Any) -> None:
        """Set the spec, the action bounds and the source of the action mask from the trial env."""
        seen = _declared(env, f"{self.space_prefix}observation_space")
        observation = spaces.observation_space(seen, wide=True)
        declared = _declared(env, f"{self.space_prefix}action_space")
        self._bounds = spaces.inner_bounds(declared)
        action = spaces.within(spaces.action_space(declared), self._bounds)
        source = None
        starts: tuple[int, ...] = ()
        if self._config.use_action_mask and (sizes := choice_sizes(action)):
            source = _mask_source(env, observation, self._mask_method(env))
            starts = tuple(np.cumsum((0, *sizes[:-1])).tolist())
            if source in ("method", "info"):
                mask = Box((sum(sizes),), "bool")
                observation = {ACTION_MASK: mask, "observation": observation}
        self.spec = spaces.env_spec(observation, action, self._config)
        dtypes = map_leaves(lambda part: np.dtype(part.dtype), spaces.nested(declared))
        names = tuple(dtype.name for dtype in leaves(dtypes))
        own = names if isinstance(action, Composite) else names[0]
        self.spec = dataclasses.replace(self.spec, action_dtype=own)
        self.notes = (spaces.mask_note(_MASK_SOURCES[source]),) if source else ()
        self.terms = Contract(
            _leaves(self.spec),
            dtypes,
            self._config.log_info + SHAPING * self.shaped,
            self._config.time_limit_is_terminal,
            source,
            starts,
        )

    def _try_out(self, group: EnvGroup) -> None:
        """Take random steps, to check that the numbers are finite and the logged keys exist."""
        rng = np.random.default_rng(0)
        first = group.reset([0])
        _check_finite(first, "reset returned an observation")
        batch = group.step(self._random_action(rng, first), _ONE)
        _check_finite(batch.next_obs, "step returned an observation")
        _check_finite([batch.reward], "step returned a reward")
        self.peaks = tuple(
            float(np.abs(np.asarray(pair, float)).max(initial=0))
            for pair in zip(first, batch.next_obs, strict=True)
        )
        missing, seen = self._search_info(group, batch, rng)
        for key in missing:
            # A key may belong to a rare event, which only a likely misspelling rules out.
            if not seen or suggestion(key, seen):
                raise unknown_key(key, seen)
            self.notes += (f"env.log_info: a trial episode's info never held {key}.",)

    def _search_info(
        self, group: EnvGroup, batch: StepArrays, rng: np.random.Generator
    ) -> tuple[list[str], set[str]]:
        """Return the `env.log_info` keys that a whole episode lacked, and the keys that it had."""
        seen: set[str] = set()
        deadline = time.monotonic() + _SEARCH_SECONDS
        with contextlib.suppress(*FAILURES):  # a later failure is for the run to report
            for _ in range(_SEARCH_STEPS):
                seen.update(keys_of(group.last_info))
                missing = [key for key in self.terms.log_info if key not in seen]
                if not missing or batch.terminated[0] or batch.truncated[0]:
                    return missing, seen
                if time.monotonic() > deadline:
                    break
                batch = group.step(self._random_action(rng, batch.obs), _ONE)
        return [], seen

    def _random_action(self, rng: np.random.Generator, obs: list[np.ndarray]) -> Any:
        space, sizes = self.spec.action, choice_sizes(self.spec.action)
        scores = 1 + rng.random(sum(sizes))
        for leaf, rows in zip(self.terms.leaves, obs, strict=True):
            scores *= rows[0] if leaf.is_mask else 1
        choices = [part.argmax() for part in np.split(scores, np.cumsum(sizes, dtype=int))[:-1]]
        action = [*choices, *rng.uniform(-1, 1, box_size(space))]
        return env_action(space, np.array([action], flat_action(space).dtype), self._bounds)


def _declared(env: Any, name: str) -> Any:
    space = attribute(env, name)
    if space is None:
        raise ConfigError.at(
            "env.id", f"the env has no {name}. Set it to a Gymnasium space in __init__."
        )
    return space


def _mask_source(env: Any, observation: Any, method: Any) -> str | None:
    if isinstance(observation, dict) and ACTION_MASK in observation:
        return "observation"
    if callable(method):
        return "method"
    return "info" if ACTION_MASK in contract.reset(env, 0)[1] else None


def _leaves(spec: EnvSpec) -> tuple[Leaf, ...]:
    found = []
    for keys, space in jax.tree.leaves_with_path(spec.observation):
        path = tuple(key.key if hasattr(key, "key") else key.idx for key in keys)
        is_mask = spec.masked and path == (ACTION_MASK,)
        found.append(Leaf(path, space, is_mask, parts_of(spec.action) if is_mask else None))
    return tuple(found)


def _check_finite(arrays: list[np.ndarray], what: str) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise ConfigError.at(
            "env.id",
            f"{what} with NaN, infinity or a number beyond float32's 3.4e38. "
            "Return finite numbers, nearer to unit scale.",
        )


def _global_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_bit_generator().state))  # type: ignore[attr-defined]
