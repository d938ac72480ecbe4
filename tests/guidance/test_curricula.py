import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError
from tests.guidance.helpers import ENVS, command, config, cued, train
from tests.run.helpers import saved_arrays

RISING = {"unit": "level", "linear": {0: 0, 4: 1}}


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_each_member_rises_until_it_fails_the_check(name):
    # An episode of 4 steps pays the level, so the checks pass while that is below the threshold.
    own = {"env.params.pay": RISING, "stop.iterations": 13, "evaluate.episodes": 2}
    own |= {"curriculum": {"metric": "train_return", "below": 1, "every_iterations": 3}}
    run = train(name, own, {"sweep": {"curriculum.below": [0.5, 2.5]}, "log.every_iterations": 2})
    levels = run.metrics.groupby("member")["level"].apply(list).tolist()
    assert levels == [[0, 1, 1, 1, 1, 1, 1], [0, 1, 1, 2, 3, 3, 3]]
    assert [(m["level"], m["eval_return"]) for m in run.summary] == [(1, 4), (3, 4)]
    assert len(run._summary["groups"]) == 1


@pytest.mark.parametrize(
    "env",
    [{"id": "Luck", "workers": 1}, {"id": "lucks"}, {"id": "Bonus"}],
    ids=lambda env: env["id"],
)
def test_an_env_without_params_reads_the_level_from_an_attribute(env):
    bonus = {"unit": "level", "linear": {0: 0, 4: 1002}}
    own = env | {"id": f"{ENVS}:{env['id']}", "kwargs": {}, "params.bonus": bonus}
    rule = {"metric": "train_return", "below": 400, "every_iterations": 1}
    run = train(
        "ppo", {"env": own, "curriculum": rule, "stop.iterations": 4, "evaluate.episodes": 2}
    )
    assert run.metrics["train_return"].tolist() == pytest.approx([1, 251.5, 502, 502], abs=1)
    assert run.summary[0]["eval_return"] == pytest.approx(1003, abs=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.params.pay": RISING}, "env.params.pay: a schedule in level needs a curriculum"),
        ({"curriculum": {"metric": "train_return"}}, "curriculum.above: set exactly one"),
        (
            {"curriculum": {"metric": "train_retrun", "above": 1}},
            "curriculum.metric: .*Did you mean train_return",
        ),
        (
            {"curriculum": {"metric": "info_cue_final", "above": 1}},
            "curriculum.metric: .*env.log_info",
        ),
        (
            {"env": {"id": f"{ENVS}:Luck", "kwargs": {}, "params.bonsu": 1}},
            "env.params.bonsu: .*Did you mean bonus",
        ),
        (
            {"env": {"id": f"{ENVS}:Bonus", "kwargs": {}, "params.spare": 2}},
            "env.params.spare: .*never read",
        ),
    ],
)
def test_a_curriculum_that_could_not_work_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        train("ppo", changes)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_state_of_make_is_saved_as_a_run_that_resumes_like_any_other(tmp_path, capsys, name):
    rule = {"metric": "train_return", "above": -1, "every_iterations": 1}
    own = config(
        name, {"env.params.pay": RISING, "curriculum": rule, "stop.iterations": 4, "seed": 7}
    )
    program = jaxrl.make(own)
    states = jax.vmap(program.init)(jax.vmap(jax.random.key)(np.array([7, 8])))
    for _ in range(2):
        states, _ = jax.vmap(program.step)(states)
    run = program.save(states, tmp_path / "made")
    second = jax.tree.map(lambda x: x[1], states)
    np.testing.assert_array_equal(
        run.policy(1)(cued(-1, 1))[0], program.act(second, cued(-1, 1))[0]
    )
    assert [(m["seed"], m["iterations"], m["level"]) for m in run.summary] == [(7, 2, 1), (8, 2, 1)]
    command(capsys, "resume", run.path)
    jaxrl.train(own, {"num_seeds": 2}, out=tmp_path / "whole", progress=False)
    made, whole = saved_arrays(run.path), saved_arrays(tmp_path / "whole")
    assert made.keys() == whole.keys()
    for key in made:
        np.testing.assert_allclose(made[key], whole[key], rtol=1e-3, atol=1e-4, err_msg=key)


def test_a_setting_that_was_passed_to_make_is_in_the_saved_config(tmp_path):
    program = jaxrl.make(config("ppo", {"evaluate.episodes": 2}))
    state, _ = program.step(program.init(jax.random.key(0)), {"env.params.pay": 1.5})
    run = program.save(state, tmp_path / "run")
    assert (run.config.env.params, run.summary[0]["eval_return"]) == ({"pay": 1.5}, 6)
    assert run.metrics["train_return"].tolist() == [6]
    with pytest.raises(ConfigError, match="already holds a run"):
        program.save(state, tmp_path / "run")
