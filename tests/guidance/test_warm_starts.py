import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError
from tests.guidance.helpers import command, config, cued, first_policy, train
from tests.run.helpers import write_config

FLAT = {"env.kwargs": {"box": True, "sensors": 2}, "agent.normalize_observations": True}
OBS = np.float32([[-1, 19], [1, 21], [0.3, 20.5]])
WIDER = np.float32([[*row, 40 + i] for i, row in enumerate(OBS)])


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return train(
        "ppo", FLAT, {"num_seeds": 2, "env.params.pay": 1}, out=tmp_path_factory.mktemp("flat")
    )


def test_a_padded_policy_acts_as_before_and_its_frozen_actor_stays(flat):
    origin = {"init_from": {"run": flat.path, "member": "same"}, "num_seeds": 2}
    grown = {"env.kwargs.sensors": 3, "agent.critic_warmup_env_steps": 33, "stop.iterations": 3}
    trainer = jaxrl.Trainer(config("ppo", FLAT, origin, grown, {"agent.optimizer": "adamw"}))
    states = [trainer.init()]
    for _ in range(3):
        states.append(trainer.step(states[-1])[0])
    for member in (0, 1):
        old, (first, _, warmed, moved) = (
            flat.policy(member),
            (trainer.policy(x, member) for x in states),
        )
        np.testing.assert_allclose(first(WIDER)[0], old(OBS)[0], rtol=1e-6)
        np.testing.assert_allclose(first.value(WIDER), old.value(OBS), rtol=1e-5)
        np.testing.assert_array_equal(warmed(WIDER)[0], first(WIDER)[0])
        np.testing.assert_array_equal(warmed.params["log_std"], first.params["log_std"])
        assert not np.allclose(warmed.value(WIDER), first.value(WIDER))
        assert not np.allclose(moved(WIDER)[0], first(WIDER)[0])
        # The new input is 40 plus or minus 1. With the others' count it would be far from that.
        assert (first.normalizer.mean[2], first.normalizer.variance[2]) == (0, 1)
        assert warmed.normalizer.mean[2] == pytest.approx(40, abs=1)


@pytest.mark.parametrize(
    ("name", "before", "added"),
    [
        ("sac", {}, {"a": 2}),
        ("dqn", {"network": {"hidden": [], "core": "gru", "core_size": 3}}, {"g": 2}),
        (
            "ppo",
            {"network": {"torso": "cnn", "channels": [2]}, "env.kwargs.sensors.image": [4, 4, 1]},
            {"a": [3, 3, 1], "g": 1},
        ),
    ],
)
def test_new_entries_of_a_dict_start_with_zero_weights(tmp_path, name, before, added):
    sensors = {"env.kwargs.sensors": {"hidden": 1, "first": 1}}
    old = train(name, sensors, before, out=tmp_path)
    more = {"env.kwargs.sensors": added, "init_from": tmp_path}
    trainer = jaxrl.Trainer(config(name, sensors, before, more))
    new, random = trainer.policy(trainer.init()), np.random.default_rng(0)
    shapes = trainer.config.env.kwargs["sensors"].items()
    obs = {key: np.float32(random.normal(size=(5, *np.atleast_1d(n)))) for key, n in shapes}
    np.testing.assert_allclose(new(obs)[0], old.policy()(obs)[0], rtol=1e-5)
    if name == "sac":  # the critic's rows for the action come after those of the new entry
        kernels = [
            x.params["critic_1"]["shared"]["hidden_0"]["kernel"] for x in (old.policy(), new)
        ]
        np.testing.assert_array_equal(kernels[1], np.pad(kernels[0], ((2, 0), (0, 0))))
    else:
        np.testing.assert_allclose(new.value(obs), old.policy().value(obs), rtol=1e-5)


def test_a_padded_policy_ties_with_the_run_that_it_came_from(flat):
    grown = {
        "env": {"kwargs.sensors": 3, "log_info": "action"},
        "agent.critic_warmup_env_steps": 99,
    }
    own = {"init_from": flat.path, "evaluate": {"episodes": 9, "baselines.old": flat.path}}
    (member,) = train("ppo", FLAT, grown, own).summary
    assert member["baselines"]["old"]["eval_info_action"] == pytest.approx(
        member["eval_info_action"]
    )


def test_an_actor_moves_to_another_agent(tmp_path):
    old = train("dqn", out=tmp_path / "dqn").policy()
    new = first_policy(config("ppo", {"init_from": tmp_path / "dqn", "network.activation": "relu"}))
    obs = cued(*np.linspace(-9, 9, 19))
    np.testing.assert_array_equal(new(obs)[0], old(obs)[0])
    np.testing.assert_array_equal(
        new.params["actor"]["policy"]["kernel"], old.params["shared"]["q"]["kernel"]
    )


def test_explain_lists_what_is_loaded_padded_and_new(flat, tmp_path, capsys):
    changes = {"init_from": {"run": flat.path, "parts": "actor"}, "env.kwargs.sensors": 3}
    file = write_config(
        tmp_path / "new.yaml", config("ppo", FLAT, changes, {"agent.reward_scale": 2})
    )
    marks = {
        w[0]: w[-1] for w in map(str.split, command(capsys, "explain", file).splitlines()) if w
    }
    wanted = {"actor/hidden_0": "padded", "actor/policy": "loaded", "log_std": "loaded"}
    assert (wanted | {"critic/hidden_0": "new", "critic/value": "new"}).items() <= marks.items()
    said = command(
        capsys,
        "explain",
        file,
        "init_from.parts=null",
        "agent.reward_scale=1",
        "network.critic_hidden=[5]",
    )
    assert "Warning: init_from leaves critic/hidden_0 and critic/value as new, since" in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"init_from.parts": ["critic"], "network.critic_hidden": [5]},
            r"init_from.parts: critic does not fit: .*\[8\] for critic/hidden_0/bias",
        ),
        (
            {"init_from.parts": ["acter"]},
            "init_from.parts: the agent has no part acter. Did you mean actor",
        ),
        ({"env.kwargs.sensors": 1}, r"init_from: that run's observation space is Box\(\[2\]"),
        ({"init_from.member": "same", "num_seeds": 3}, "init_from: There is no member 2"),
    ],
)
def test_what_does_not_fit_is_refused(flat, changes, message):
    with pytest.raises(ConfigError, match=message):
        train("ppo", FLAT, {"init_from": flat.path}, changes)


def test_an_agent_without_a_critic_cannot_warm_one_up():
    with pytest.raises(ConfigError, match=r"agent\.critic_warmup_env_steps: .* no critic"):
        train("dqn", {"agent.critic_warmup_env_steps": 9, "agent.dueling": True})


def test_sacs_actor_and_temperature_wait_for_its_critics():
    trainer = jaxrl.Trainer(config("sac", {"agent.critic_warmup_env_steps": 99}))
    first = trainer.init()
    before, after = (trainer.policy(x).params for x in (first, trainer.step(first)[0]))
    same = {
        k: all(map(np.array_equal, *map(jax.tree.leaves, (before[k], after[k])))) for k in before
    }
    assert same == {"actor": True, "temperature": True, "critic_1": False, "critic_2": False}
