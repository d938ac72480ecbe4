"""An agent's own state, doing without target networks, scaled rewards, and held noise."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import extend
from jaxrl.config.loading import load_config
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.engine.held_noise import held_noise
from jaxrl.learn.build import make_actor
from tests.games import envs
from tests.pages import ROOT, plan_of
from tests.run.helpers import assert_same_run, stop_at

REPLAY = {"warmup_env_steps": 6, "batch_size": 8, "env_steps_per_update": 4}


def data(agent, env="CartPole-v1", steps=60):
    return {
        "env": {"id": env},
        "agent": agent,
        "network": {"hidden": [4]},
        "collect": {"num_envs": 2, "steps_per_env": 3},
        "stop": {"env_steps": steps},
        "log": {"every_iterations": 1},
        "evaluate": {"episodes": 0},
    }


class Tallies:
    def first_state(self):
        return {"batches": 0}

    def targets(self, networks, *rest):
        networks.state["batches"] += rest[-3].mean(rest[-3].reward)  # each step pays 1
        return super().targets(networks, *rest)

    def logging(self, networks, obs, sample, key, settings):
        loss, _ = self.loss(networks(obs), sample, settings)
        return loss, {"batches": networks.state["batches"]}

    def updates(self):
        return [extend.Update(loss=self.logging)]


class TallyingPQN(Tallies, extend.built_in("pqn")):
    pass


class TallyingDQN(Tallies, extend.built_in("dqn")):
    pass


@pytest.mark.parametrize(
    ("agent", "count"), [({"name": TallyingPQN}, 10), ({"name": TallyingDQN, **REPLAY}, 13)]
)
def test_an_agents_state_moves_once_for_each_batch_and_resumes(tmp_path, agent, count):
    config = data(agent) | {"runtime": {"env_shards": 2}}
    run = jaxrl.train(config, out=tmp_path / "whole", progress=False)
    assert run.metrics["batches"].iloc[-1] == count
    jaxrl.train(config, out=tmp_path / "parts", callbacks=[stop_at(4)], progress=False)
    jaxrl.train(config, out=tmp_path / "parts", resume=True, progress=False)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


class Undeclared(TallyingDQN):
    def targets(self, networks, *rest):
        networks.state["other"] = 1.0
        return super().targets(networks, *rest)


class UndeclaredInCopy(TallyingDQN):
    def targets(self, networks, target_networks, *rest):
        target_networks.state["other"] = 1.0
        return super().targets(networks, target_networks, *rest)


class ChangedInLoss(TallyingDQN):
    def logging(self, networks, *rest):
        networks.state["batches"] += 1
        return super().logging(networks, *rest)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (Undeclared, "first_state gave"),
        (UndeclaredInCopy, "first_state gave"),
        (ChangedInLoss, "Change 'batches' in targets"),
    ],
)
def test_a_change_of_state_that_would_be_lost_is_refused(agent, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        plan_of(load_config(data({"name": agent})))


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ({}, 1),
        ({"normalize_rewards": True}, 0.01),
        ({"normalize_rewards": True, "initial_entropy_coef": 0.5}, 0.5),
    ],
)
def test_sacs_first_temperature_suits_the_scale_of_its_rewards(keys, first):
    config = load_config(data({"name": "sac", **keys}, "Pendulum-v1"))
    agent = make_actor(config, EnvSpec(Box((3,)), Box((1,)))).agent
    assert np.exp(agent.networks()["temperature"].vectors["log"]) == pytest.approx([first])


def test_crossq_has_no_target_networks():
    changes = {"agent": REPLAY | {"critic_width": 4}, "stop.env_steps": 30, "collect.num_envs": 30}
    trainer = jaxrl.Trainer(ROOT / "examples/crossq.yaml", changes)
    state, metrics = trainer.step(trainer.init())
    assert state.learner.extra.target is None
    assert (metrics["gradient_steps"], metrics["target_updates"]) == (6, 0)
    norm = trainer.policy(state).params["critic_1"]["shared"]["torso"]["BatchNorm_0"]
    assert norm["var"].shape == (3 + 1,) and (norm["var"] != 1).all()


def test_scaled_rewards_bring_the_largest_return_to_3_through_time_limits():
    agent = {"name": envs.WatchedDQN, **REPLAY, "gamma": 0.9, "normalize_rewards": True}
    config = data(agent | {"distribution": "categorical"})
    config["env"]["max_episode_steps"] = 2
    run, calls = envs.watched(config)
    largest = (1 - 0.9**30) / (1 - 0.9)
    assert calls[-1]["reward"] == pytest.approx(3 / largest, 1e-4)
    assert run.metrics["outside_value_range"].max() == 0


class Normal:
    def noise(self, key, shape):
        return jax.random.normal(key, (*shape, 1))


def test_held_noise_is_standard_normal_in_runs_of_every_length_wherever_an_iteration_begins():
    key = jax.random.key(0)
    whole = np.asarray(held_noise(Normal(), key, np.uint32(0), (16, 2000), 8))[..., 0]
    np.testing.assert_array_equal(
        held_noise(Normal(), key, np.uint32(5), (6, 2000), 8)[..., 0], whole[5:11]
    )
    assert whole.std() == pytest.approx(1, abs=0.03) and (whole[7] != whole[8]).all()
    lengths = np.bincount((whole[:8] == whole[0]).sum(0))[1:] / 2000
    np.testing.assert_allclose(lengths, np.diff(np.log(np.arange(1, 10))) / np.log(9), atol=0.03)


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_held_noise_reaches_the_actions_across_iterations(env):
    class Watched(extend.built_in("td3")):
        def targets(self, networks, targets, batch, *rest):
            envs._note(batch)
            return super().targets(networks, targets, batch, *rest)

    agent = {"name": Watched, "warmup_env_steps": 126, "batch_size": 2000, "hold_noise_steps": 64}
    config = data(agent, env, 128) | {"collect": {"num_envs": 2, "steps_per_env": 1}}
    _, calls = envs.watched(config)
    assert len(np.unique(calls[0]["obs"], axis=0)) == 128
    assert 2 < len(np.unique(calls[0]["action"])) < 80
