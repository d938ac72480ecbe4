"""Finding a Python env that scales by running statistics, which a saved policy would lack.

A wrapper is given very large values for one episode. If that changes the scale of the next
episode, it keeps statistics. An env that keeps them itself is found by enlarging its attributes.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl.core.calling import FAILURES
from jaxrl.envs.jax.statistics import FAULTS, LARGE, SPREAD, shrinks
from jaxrl.envs.python.layers import attribute, held, is_wrapped, layers
from jaxrl.envs.python.single_group import close
from jaxrl.errors import ConfigError

_STEPS = 16  # of each episode beneath the wrappers
_MOST_CALLS = 100 * _STEPS  # a wrapper may step until something happens that never will
_LOUD = 1e6


def wrapper_faults(env: Any, key: str) -> Iterator[ConfigError]:
    """Yield a message for each result that the wrappers scale. The env is unfit for use afterwards.

    `key` is the config key that names the wrappers.
    """
    *outer, bare = layers(env)
    for result, fault in FAULTS.items():
        with contextlib.suppress(*FAILURES):  # a wrapper need not accept made-up values
            if is_wrapped(env) and _remembers(env, bare, result):
                names = [type(x).__name__ for x in outer if "jaxrl." not in type(x).__module__]
                yield ConfigError.at(key, fault.format(culprit=" or ".join(names)))
    own = getattr(bare, "__dict__", {})
    if isinstance(own.get("envs"), list):
        yield from wrapper_faults(own["envs"][0], "env.id")
    elif "env_fns" in own:  # its envs live in other processes
        with contextlib.suppress(*FAILURES), contextlib.ExitStack() as stack:
            stack.callback(close, single := own["env_fns"][0]())
            yield from wrapper_faults(single, "env.id")


def _remembers(env: Any, bare: Any, result: str) -> bool:
    """Return whether an episode of large values changes `result` in the episode after it."""
    space = copy.deepcopy(attribute(env, "action_space"))
    space.seed(0)
    action, index, replay = space.sample(), list(FAULTS).index(result), _Replay(bare.step, result)

    def episode(loudness: float) -> tuple[np.ndarray, np.ndarray]:
        replay.loudness, replay.calls = loudness, 0
        env.reset(seed=0)
        rows = [_flat(env.step(action)[index]) for _ in range(_STEPS)][_STEPS // 2 :]
        return np.mean(rows, 0), np.median(np.abs(np.diff(rows, axis=0)), 0)

    shadowed = vars(bare).get("step")
    vars(bare)["step"] = replay
    try:
        (mean, spread), (second_mean, second_spread), _, (last_mean, last_spread) = map(
            episode, (1, 1, _LOUD, 1)
        )
    finally:
        del vars(bare)["step"]
        vars(bare).update({"step": shadowed} if shadowed else {})
    narrowed = last_spread < np.minimum(spread, second_spread) / 10
    usual = np.abs(second_mean - mean) + spread
    return bool((narrowed | (np.abs(last_mean - second_mean) > 1000 * usual))[spread > 0].any())


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


class _Replay:
    """Stands in for an env's `step`. It takes one real step, and then repeats that with changes."""

    def __init__(self, step: Callable[[Any], Any], result: str) -> None:
        self._step, self._result, self._first = step, result, ()
        self.loudness, self.calls = 1.0, 0

    def __call__(self, action: Any) -> tuple[Any, ...]:
        self._first = self._first or self._step(action)
        self.calls += 1
        if self.calls > _MOST_CALLS:
            raise TimeoutError
        obs, reward, terminated, truncated, info = self._first
        # An odd period still shows under a wrapper that repeats actions.
        size = self.loudness * (self.calls % 7) / 6
        if self._result == "obs":
            obs = jax.tree.map(lambda leaf: _raised(leaf, size), obs)
        else:
            reward = reward + size * (1 + np.abs(reward))
        return obs, reward, terminated & False, truncated & False, dict(info)


def _raised(leaf: Any, size: float) -> Any:
    if np.asarray(leaf).dtype.kind == "f":
        return leaf + size * (1 + np.abs(leaf))
    if np.ndim(leaf) and leaf.dtype.kind in "iu":
        return np.full_like(leaf, min(round(6 * size), np.iinfo(leaf.dtype).max))
    return leaf


def own_faults(env: Any, replay: Callable[[], dict[str, Any]]) -> Iterator[ConfigError]:
    """Yield a message for each result that the env divides by a number that outlasts its episodes.

    `replay` plays a few steps from one seed, and returns their observations and rewards.
    """
    found = [(own, name) for own, name in held(env) if SPREAD.search(name) and _is_real(own[name])]
    values = [copy.copy(own[name]) for own, name in found]
    with contextlib.suppress(*FAILURES):
        if found:
            replay()
        changed = (np.any(own[name] != x) for (own, name), x in zip(found, values, strict=True))
        for own, name in itertools.compress(found, list(changed)):
            value, results = own[name], []
            try:
                for large in LARGE:
                    own[name] = 0 * value + large
                    results.append(replay())
            finally:
                own[name] = value
            for result, fault in FAULTS.items():
                if shrinks(*(each[result] for each in results)):
                    yield ConfigError.at(
                        "env.id", fault.format(culprit=f"the env, with its {name},")
                    )


def _is_real(value: Any) -> bool:
    return isinstance(value, float | np.floating | np.ndarray) and np.result_type(value).kind == "f"
