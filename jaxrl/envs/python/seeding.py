"""Finding out what a seed does to a Python env, and whether its factory needs to be given one."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import random
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core.calling import FAILURES
from jaxrl.envs.python import pickling
from jaxrl.envs.python.layers import held
from jaxrl.envs.python.recipe import Recipe
from jaxrl.envs.python.single_group import close

# Resets an env with a seed, takes so many steps, and returns their observations and rewards.
Play = Callable[[Any, int, int], Any]
LONG_PLAY = 32  # steps

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
IGNORED = (
    "the env is random, but plays the same whatever seed it is given, so several seeds and the "
    "evaluation would all see the same episodes. Seed its randomness in reset(seed=...), or let "
    "its factory take a `seed` and leave that out of env.kwargs."
)


@dataclasses.dataclass(frozen=True)
class Response:
    """What the seed of `reset` does to an env.

    Attributes:
        repeats: The same seed gives the same episode.
        varies: Another seed gives another episode.
        draws: It has randomness that the seed does not reach, as far as can be seen.
    """

    repeats: bool = True
    varies: bool = True
    draws: bool = False


def response_of(env: Any, play: Play, steps: int) -> Response:
    """Try an env with two seeds, for some `steps` each."""
    with contextlib.suppress(*FAILURES):  # a failure is for the run to report
        first, other, again = ((_bytes(play(env, s, steps)), _streams(env)) for s in (0, 1, 0))
        draws = first != again and (first[1] != again[1] or pickling.dumps(env) is None)
        return Response(first == again, first[0] != other[0], draws)
    return Response()


def settle(recipe: Recipe, response: Response, play: Play, always: bool) -> tuple[Recipe, bool]:
    """Return a recipe whose envs depend on their seed, and whether that could not be had.

    A factory that names `seed` gets one if `reset`'s seed does not do the job, or else `always`.
    One that takes any keyword gets it if that turns out to help.
    """
    seeded, takes = dataclasses.replace(recipe, seeded=True), recipe.takes("seed")
    if takes in ("named", "required") and (always or not (response.repeats and response.varies)):
        recipe = seeded
    if response.repeats or _differs(recipe, play) is not False:
        return recipe, False
    if takes == "any" and _differs(seeded, play):
        return seeded, False
    return recipe, response.draws


def _differs(recipe: Recipe, play: Play) -> bool | None:
    """Return whether new envs with different seeds play differently, or None if one fails."""

    def episodes(seed: int) -> Any:
        with contextlib.ExitStack() as stack:
            stack.callback(close, env := recipe.build(seed=seed)[0])
            return _bytes(play(env, seed, LONG_PLAY))

    with contextlib.suppress(*FAILURES):
        first = episodes(0)
        return any(episodes(seed) != first for seed in (1000, 2000))
    return None


def _bytes(tree: Any) -> list[bytes]:
    return [leaf.tobytes() for leaf in jax.tree.leaves(tree)]


def _streams(env: Any) -> list[bytes]:
    """Return the state of each random generator that the env holds."""
    return [
        pickle.dumps(own[name])
        for own, name in held(env)
        if isinstance(own[name], _GENERATORS)
        or (re.search("rng|key|seed", name) and isinstance(own[name], int | jax.Array))
    ]
