"""Every adapter, on a walk that observes its step count, ends on action 1 and is cut at 3."""

import numpy as np
import pytest

from tests.envs import jax_envs, python_envs
from tests.envs.driving import make, play

LOG = "gymnax.wrappers:LogWrapper"
WALKS = {
    "gymnax": {"env_id": "tests.envs.jax_envs:Walk"},
    "gymnax wrapped": {"env_id": jax_envs.walk_with_params, "wrappers": [LOG]},
    "older step_env": {"env_id": jax_envs.OldParts()},
    "older step_env wrapped": {"env_id": jax_envs.OldParts, "wrappers": [LOG]},
    "older step": {"env_id": jax_envs.OldWalk},
    "older wrapper": {"env_id": jax_envs.Walk, "wrappers": [jax_envs.OldPassThrough]},
    "gymnasium id": {"env_id": "gymnasium:tests.envs.python_envs:LimitedWalk-v0"},
    "gymnasium factory": {"env_id": f"{python_envs.__file__}:limited_walk"},
    "gymnasium instance": {"env_id": python_envs.limited_walk()},
    "gymnasium wrapped": {
        "env_id": python_envs.limited_walk,
        "wrappers": ["gymnasium.wrappers:FlattenObservation"],
    },
    "workers": {"env_id": python_envs.limited_walk, "workers": 1},
}
every_walk = pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)


@every_walk
def test_episode_boundaries(walk):
    env = make(**walk, log_info=["double"])
    first, obs, outcome = play(env, [0, 0, 0, 1, 0, 0, 1])
    assert env.time_limit({}) == 3
    assert obs[:, 0].tolist() == [1, 2, 0, 0, 1, 2, 0]
    assert outcome.next_obs[:, 0].tolist() == outcome.reward.tolist() == [1, 2, 3, 1, 1, 2, 3]
    assert outcome.info["double"].tolist() == [2, 4, 6, 2, 2, 4, 6]
    assert outcome.truncated.tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert outcome.terminated.tolist() == [0, 0, 0, 1, 0, 0, 1]  # at the limit, termination wins
    assert outcome.next_obs[2, 1] == first[1]
    assert len({first[1], *obs[:, 1]}) == 4  # each episode has a start of its own
    assert obs.dtype == outcome.reward.dtype == outcome.info["double"].dtype == np.float32


@pytest.mark.parametrize("limit", [2, 4])
@pytest.mark.parametrize(
    "name", ["gymnax", "older step_env", "older wrapper", "gymnasium id", "gymnasium wrapped"]
)
def test_another_time_limit(name, limit):
    env = make(**WALKS[name], max_episode_steps=limit)
    _, obs, outcome = play(env, [0] * 8)
    counts = np.arange(8) % limit + 1
    assert env.time_limit({}) == limit
    assert outcome.next_obs[:, 0].tolist() == counts.tolist()
    assert obs[:, 0].tolist() == (counts % limit).tolist()
    assert outcome.truncated.tolist() == (counts == limit).tolist()
    assert not outcome.terminated.any()


@pytest.mark.parametrize("name", ["gymnax", "gymnasium id"])
def test_time_limit_is_terminal(name):
    _, _, outcome = play(make(**WALKS[name], time_limit_is_terminal=True), [0, 0, 0])
    assert outcome.terminated.tolist() == [0, 0, 1]
    assert not outcome.truncated.any()
