"""`evaluate.env` and `evaluate.greedy`, in a run and in `jaxrl eval`."""

import pytest

import jaxrl
from jaxrl.config.sweeps import members
from jaxrl.errors import ConfigError
from jaxrl.plan.batches import Builder
from jaxrl.results.scoring import score
from tests.envs import python_envs
from tests.probes import config_for

pytestmark = pytest.mark.usefixtures("kept_programs")


def returns(run, overrides=(), greedy=None):
    options = {"episodes": 4, "best": False, "member": None, "seed": 0}
    return [
        r.entry["mean_return"] for r in score(run._policies, overrides, greedy=greedy, **options)
    ]


def test_every_evaluation_takes_the_other_env_and_each_members_own_params(tmp_path):
    changes = {
        "env.randomize.reward.uniform": [1, 2],
        "sweep.env.params.max_steps_in_episode": [2, 3],
        "evaluate": {"episodes": 4, "every_iterations": 2, "env.params.reward": 10},
    }
    config = config_for("ppo", changes)
    run = jaxrl.train(config, out=tmp_path)
    assert len(run._summary["groups"]) == 1 and run.metrics.train_return.max() <= 6
    assert run.metrics.eval_return.dropna().tolist() == [20, 30, 20, 30]
    run = jaxrl.load(tmp_path)
    assert returns(run) == [20, 30]
    assert returns(run, ["env.params.max_steps_in_episode=1"]) == [10, 10]
    assert max(returns(run, ["evaluate.env=null"])) <= 6
    run = jaxrl.train(config, {"evaluate.env.params.reward": 11}, out=tmp_path, resume=True)
    assert [member["eval_return"] for member in run.summary] == [22, 33]


def test_actions_are_drawn_unless_evaluation_is_greedy():
    changes = {"evaluate": {"episodes": 50, "greedy": False}, "stop.iterations": 1}
    run = jaxrl.train(config_for("ppo", changes, reward=0, bonus=1))
    (sampled,), (greedy,) = returns(run), returns(run, greedy=True)
    assert run.summary[0]["eval_return"] == pytest.approx(1.5, abs=0.4)
    assert run.summary[0]["eval_return"] % 1 and sampled % 1 and greedy % 1 == 0


def test_a_python_env_is_evaluated_with_other_keys():
    changes = {
        "env": {"id": python_envs.Walk, "max_episode_steps": 1, "wrappers": []},
        "evaluate": {"episodes": 2, "env.wrappers": [times_ten]},
        "stop.iterations": 1,
    }
    (member,) = jaxrl.train(config_for("ppo", changes)).summary
    assert (member["train_return"], member["eval_return"]) == (1, 10)


def times_ten(env):
    return python_envs.gymnasium.wrappers.TransformReward(env, lambda reward: 10 * reward)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"parms": {}}, "evaluate.env.parms: unknown key. Did you mean params"),
        ({"action_repeat": 0}, "evaluate.env.action_repeat: expected a whole number"),
        ({"params.rewad": 1}, "^evaluate.env.params.rewad: .*Did you mean reward"),
        ({"params.reward": {"unit": "iterations", "step": {0: 1}}}, "reward: .*Give one value"),
        ({"kwargs.continuous": True}, "^evaluate.env: the policy was trained on the spaces"),
        ({"id": python_envs.Walk}, "^evaluate.env.id: a run cannot mix"),
    ],
)
def test_an_evaluation_env_that_cannot_work_is_refused_before_training(env, message):
    with pytest.raises(ConfigError, match=message):
        Builder().batches(members(config_for("ppo", {"evaluate": {"episodes": 1, "env": env}})))
