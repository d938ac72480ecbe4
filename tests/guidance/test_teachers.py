import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError
from tests.guidance.helpers import ENVS, config, cued, train
from tests.run.helpers import stop_at

RANDOM = np.random.default_rng(0)
CORE = {"network": {"core": "gru", "core_size": 6, "actor_inputs": ["first"]}}


def remembered(policy):
    """The actions for both cues, two steps after they were last shown."""
    carry = None
    for first in (True, False, False):
        action, carry = policy(cued(-1, 1, first=first), carry)
    return np.ravel(action).tolist()


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    taught = {"teacher.policy": f"{ENVS}:choose", "stop.iterations": 12, "num_seeds": 2}
    return train("ppo", CORE, taught, out=tmp_path_factory.mktemp("student"))


def test_with_no_reward_a_student_learns_what_only_its_teacher_sees(student):
    assert remembered(student.policy(0)) == remembered(student.policy(1)) == [5, 6]
    losses = student.metrics["imitation_loss"]
    assert losses.iloc[-1] < 0.02 < losses.iloc[0]


@pytest.mark.parametrize(
    ("name", "teacher", "changes"),
    [
        ("dqn", "choose_in_python", {"agent.dueling": True}),
        ("td3", "push", {}),
        ("ppo", "push", {"env.kwargs.box": True, "agent.squash": True}),
    ],
)
def test_every_kind_of_policy_reaches_its_teacher(name, teacher, changes):
    taught = {"teacher": {"policy": f"{ENVS}:{teacher}", "own_weight": 0}, "stop.iterations": 60}
    policy = train(name, taught, changes).policy()
    wanted = [3, 5] if teacher == "push" else [5, 6]
    assert np.ravel(policy(cued(-1, 1))[0]) == pytest.approx(wanted, abs=0.15)


def test_a_recurrent_run_teaches_and_takes_its_share_of_the_steps(student):
    acts = {"unit": "iterations", "step": {0: 1, 1: 0.5, 2: 0}}
    teacher = {"policy": {"run": student.path, "member": "same"}, "acts": acts, "weight": 0}
    changes = {"teacher": teacher, "env.log_info": ["action", "cue"], "agent.learning_rate": 0}
    log = train(
        "ppo", changes, {"collect.num_envs": 256, "stop.iterations": 3, "num_seeds": 2}
    ).metrics
    followed = log["info_action"] - 5.5 - log["info_cue"] / 2
    assert followed[log["iteration"] == 1].tolist() == pytest.approx([0, 0], abs=1e-5)
    assert log["teacher.acts"].tolist() == [1, 1, 0.5, 0.5, 0, 0]


def test_a_teachers_steps_add_nothing_to_the_policys_ratio_or_gradient():
    # So small a deviation puts the teacher's action thousands of them away.
    teacher = {
        "policy": f"{ENVS}:push",
        "acts": {"unit": "iterations", "step": {0: 1, 1: 0.5}},
        "weight": 0,
    }
    changes = {"env": {"kwargs.box": True, "params.pay": 1, "log_info": ["action", "cue"]}}
    changes |= {"agent": {"initial_log_std": -8, "learning_rate": 1e-6}, "collect.num_envs": 256}
    trainer = jaxrl.Trainer(config("ppo", changes, {"teacher": teacher}))
    first = trainer.init()
    second, all_taught = trainer.step(first)
    np.testing.assert_array_equal(second.learner.weights.flat, first.learner.weights.flat)
    assert (all_taught["approx_kl"], all_taught["grad_norm"]) == (0, 0)
    _, half = trainer.step(second)
    assert 0 < half["approx_kl"] < 0.1
    assert half["entropy"] == pytest.approx(-8 + 1.4189, abs=1e-2)  # a mean over its own steps


def test_a_run_notices_that_its_teacher_has_changed(tmp_path):
    train(out=tmp_path / "teacher")
    own = {"teacher": tmp_path / "teacher"}
    train("ppo", own, out=tmp_path / "run", callbacks=[stop_at(1)])
    train("ppo", {"stop.iterations": 3}, out=tmp_path / "teacher", resume=True)
    with pytest.raises(
        ConfigError, match=r"teacher\.policy: this has changed since .* --accept-edits"
    ):
        train("ppo", own, out=tmp_path / "run", resume=True)
    run = train("ppo", own, out=tmp_path / "run", resume=True, accept_edits=True)
    assert run.summary[0]["iterations"] == 2


def test_a_wrong_choice_later_in_an_episode_stops_the_member():
    run = train("ppo", {"teacher.policy": lambda obs: jnp.where(obs["first"][0] == 0, 7, 5)})
    assert run.summary[0]["fault"] == {"iteration": 1, "cause": "teacher"}


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: obs["speed"], "(?s)on one observation of .*hidden.*KeyError: 'speed'"),
        (lambda obs: 0, "returned an action that holds 0, .* from 5 to 6"),
        (lambda obs: 5.5, "returned an action that holds 5.5"),
        (lambda obs: jnp.array([5, 6]), r"returned an action of shape \(2,\)"),
        (
            lambda obs: RANDOM.integers(5, 7),
            "gave two actions for one",
        ),
        ("absent", "absent does not exist"),
    ],
)
def test_a_wrong_teacher_is_refused(policy, message):
    with pytest.raises(ConfigError, match=r"teacher\.policy: ") as error:
        train("ppo", {"teacher.policy": policy})
    error.match(message)


def test_a_teacher_that_reads_what_the_env_lacks_is_refused(student):
    with pytest.raises(ConfigError, match=r"teacher\.policy: that policy reads the entry first"):
        train("ppo", {"teacher": student.path, "env.kwargs.sensors": {"hidden": 1}})
    with pytest.raises(ConfigError, match=r"teacher\.policy: that policy's actions are Discrete"):
        train("sac", {"teacher": student.path})
