"""Warnings about wrappers that normalise by running statistics, which a saved policy would lack."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import jax
from gymnasium.utils.env_checker import data_equivalence

from jaxrl.envs.construct import FAILURES
from jaxrl.envs.host.layers import is_wrapped, layers

_OBSERVATIONS = (
    "{} observations by running statistics. Each copy of the env keeps its own, evaluation starts "
    "without them, and a saved policy lacks them. Remove it, and set agent.normalize_observations "
    "to true."
)
_REWARDS = (
    "{} rescales rewards by running statistics, so returns are logged in a unit that keeps "
    "changing. Remove it, and set agent.normalize_rewards (PPO) or agent.reward_scale."
)


def python_warnings(env: Any, repeatable: bool) -> Iterator[str]:
    """Yield the warnings for a Python env that has already been stepped.

    If the env is `repeatable`, meaning that its seed decides all its randomness, this may reset it.
    """
    stack = [(type(x).__name__, getattr(x, "__dict__", {})) for x in layers(env, deep=True)]
    scaling = [name for name, own in stack if "obs_rms" in own]
    if scaling:
        yield _OBSERVATIONS.format(f"{scaling[0]} scales")
    elif repeatable and is_wrapped(env) and _remembers(env):
        yield _OBSERVATIONS.format("A wrapper seems to change")
    yield from (_REWARDS.format(name) for name, own in stack if "return_rms" in own)


def jax_warnings(state: Any) -> Iterator[str]:
    """Yield a warning if a wrapped JAX env keeps a mean and a variance in its state."""
    fields = {jax.tree_util.keystr(path[-1:]) for path, _ in jax.tree.leaves_with_path(state)}
    if {".mean", ".var"} <= fields:
        yield _OBSERVATIONS.format("A wrapper seems to scale rewards or")


def _remembers(env: Any) -> bool:
    """Return whether a seed repeats the bare env's first observation, but not the wrapped one's."""

    def repeats(layer: Any) -> bool:
        first = copy.deepcopy(layer.reset(seed=0)[0])
        layer.reset(seed=1)
        return data_equivalence(first, layer.reset(seed=0)[0], exact=True)

    with contextlib.suppress(*FAILURES):  # a failure is for the run to report
        return not repeats(env) and repeats(list(layers(env))[-1])
    return False
