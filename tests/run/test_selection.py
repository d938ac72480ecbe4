"""What the best policy is chosen on, and the test that nothing is chosen on."""

import pytest

import jaxrl
from jaxrl.cli.tables import closing_table
from jaxrl.engine.evaluation import Evaluation
from jaxrl.run.driver import Driver
from tests.probes import config_for


def test_the_best_policy_is_chosen_once_the_env_is_fixed_and_the_test_is_played_at_the_end(
    tmp_path,
):
    falling = {"unit": "iterations", "step": {0: 9, 2: 1}}
    evaluate = {"episodes": 1, "every_iterations": 1, "test_env.params.reward": 100}
    run = jaxrl.train(config_for("ppo", {"evaluate": evaluate}, reward=falling), out=tmp_path)
    assert run.metrics.eval_return.tolist() == [27, 3, 3, 3]
    (member,) = jaxrl.load(tmp_path).summary
    assert (member["eval_return"], member["best_eval_return"], member["test_return"]) == (3, 3, 300)
    assert closing_table(run._summary).split()[2::7][:2] == ["test_return", "300"]


def test_a_policy_that_has_not_learnt_is_not_the_best(monkeypatch):

    def worse_and_worse(driver, *_):
        return Evaluation(-1.0 * driver.stats.iteration[:, None], None, {})

    monkeypatch.setattr(Driver, "_play", worse_and_worse)
    changes = {"agent.warmup_env_steps": 16, "evaluate": {"episodes": 1, "every_iterations": 1}}
    (member,) = jaxrl.train(config_for("dqn", changes)).summary
    assert (member["best_iteration"], member["best_eval_return"]) == (3, -3)


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        ({"test_env.parms": {}}, "evaluate.test_env.parms: unknown key. Did you mean params"),
        ({"test_env.params.rewad": 1}, "evaluate.test_env.params.rewad: .*Did you mean reward"),
        ({"test_env.action_repeat": 2, "episodes": 0}, "test_env: evaluate.episodes is 0"),
    ],
)
def test_a_test_env_that_cannot_work_is_refused_before_training(evaluate, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(config_for("ppo", {"evaluate": {"episodes": 1} | evaluate}))
