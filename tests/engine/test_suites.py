import math

import pytest

import jaxrl
from tests.probes import config_for


@pytest.mark.suites
@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("ppo", "brax:inverted_pendulum"),
        ("ppo", "playground:CartpoleBalance"),
        ("dqn", "jumanji:Snake-v1"),
        ("pqn", "navix:Navix-Empty-5x5-v0"),
        ("ppo", "craftax:Craftax-Classic-Symbolic-v1"),
    ],
)
def test_a_suite_trains_saves_and_resumes(tmp_path, name, env):
    config = config_for(name, {"env": {"id": env, "max_episode_steps": 3}, "evaluate.episodes": 2})
    jaxrl.train(config, out=tmp_path, callbacks=[lambda progress: True])
    (member,) = jaxrl.train(config, out=tmp_path, resume=True).summary
    assert (member["env_steps"], member["stopped_by"]) == (32, "iterations")
    assert member["episodes"] >= 10 and math.isfinite(member["eval_return"])
