"""`env.frame_stack`, from the env through replay to the agent's targets and the saved policy."""

import gymnasium
import jax
import numpy as np

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.envs import make_env
from jaxrl.envs.drawing import record_episode
from jaxrl.networks.images import layouts
from jaxrl.plan.batches import Builder
from jaxrl.plan.description import make_plan
from tests.probes import Masked, Numbered, config_for, flat_weights


def test_stacks_are_gymnasiums_and_survive_saving():
    config = config_for("ppo", {"env": {"id": Masked, "frame_stack": 3}})
    stacked = jax.tree.map(str, make_env(config.env).spec.observation)
    assert stacked == {
        "action_mask": "Box([5], bool)",
        "image": "Box([3, 4, 4, 1], uint8)",
        "more": ("MultiDiscrete([3, 3, 3], start=[1, 1, 1])", "Box([3, 2], bool)"),
    }
    env = {"id": Numbered, "kwargs": {"length": 4}, "frame_stack": 3}
    env, actions = make_env(config_for("ppo", {"env": env}).env), np.zeros(2, int)
    pool, theirs = env.open(2), gymnasium.wrappers.FrameStackObservation(Numbered(length=4), 3)
    np.testing.assert_array_equal(pool.reset([0, 1])[0], theirs.reset()[0])
    for step in range(9):
        obs, outcome = pool.step(actions, np.array([True, step < 2]))
        after, _, done, _, _ = theirs.step(0)
        np.testing.assert_array_equal(outcome.next_obs[0], after)
        np.testing.assert_array_equal(obs[0], theirs.reset()[0] if done else after)
        saved, pool = pool.save(), env.open(2)
        assert pool.restore(saved)
    assert obs[1].ravel().tolist() == outcome.next_obs[1].ravel().tolist() == [0, 1, 2]


def test_replay_gives_the_stacks_of_one_episode(tmp_path, capsys):
    """The Clock shows its step and its episode's tag. Its episodes last 3 steps."""
    agent = {"replay_capacity": 14, "replay_episodes": 1, "n_step": 2, "prioritized": True}
    changes = {"env.frame_stack": 3, "agent": agent, "num_seeds": 2, "stop.iterations": 9}
    config = config_for("dqn", changes, tags=1)
    (batch,) = Builder().batches(members(config))
    program, hparams = batch.program, batch.program.population.place(batch.group.hparams())
    state, point = program.init(hparams), program.standstill()[0]
    state, *_ = program.run_chunk(state, hparams, [point._replace(until=point.until + 9)])
    ring, priorities, _ = jax.tree.map(lambda x: np.asarray(x)[0], state.memory)
    replay = program.setup.regime.replay(program.setup.collector.rollout_shapes)
    slots = np.flatnonzero(priorities.levels[0])
    assert len(slots) == ring.held == 13
    steps, _ = replay.steps(jax.device_put(ring), slots)
    both = np.concatenate([steps.obs, steps.next_obs], 1)
    expected = {(0, 0, 0, 0, 0, 1), (0, 0, 1, 0, 1, 2), (0, 1, 2, 1, 2, 3)}
    assert set(map(tuple, both[..., 0].tolist())) == expected
    assert (both[..., 1] == both[:, :1, 1]).all() and len(set(both[:, 0, 1])) == 5

    run = jaxrl.train(config, out=tmp_path)
    assert "dropped up to 1 of its 14 steps" in " ".join(capsys.readouterr().err.split())
    np.testing.assert_array_equal(flat_weights(run), np.asarray(state.learner.weights.flat)[0])
    assert jaxrl.load(tmp_path).policy()(steps.obs)[0].shape == (13,)


def test_a_frame_decides_what_is_an_image():
    found = layouts("auto", [(8, 5), (8, 10, 20), (8, 10, 20, 3), (8, 3, 10, 20)], frame_stack=8)
    assert [each and each.size for each in found] == [None, (10, 20, 8), *[(10, 20, 24)] * 2]


def test_a_drawn_episode_acts_on_stacks():
    class Drawn(Numbered):
        def render(self):
            return np.eye(4)

    env = {"id": Drawn, "kwargs": {"length": 6}, "frame_stack": 2, "action_repeat": 2}
    env, seen = make_env(config_for("ppo", {"env": env}).env), []
    record_episode(env, {}, lambda obs: seen.append(obs.ravel().tolist()) or 0, 0, 9)
    assert seen == [[0, 0], [0, 2], [2, 4]]


class Screen(Numbered):
    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)

    def look(self):
        return np.full((84, 84), 200, np.uint8)


def test_a_million_steps_of_four_frames_take_a_million_frames(monkeypatch):
    monkeypatch.setattr("jaxrl.plan.memory.MemoryEstimate.share", 0)
    source = {"env": {"id": Screen}, "agent": {"name": "dqn", "replay_capacity": 10**6}}
    wrapper = {"id": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 4}}
    ours, wrapped = (
        make_plan(Builder().batches(members(load_config(source, {"stop.iterations": 1} | more))))
        for more in ({"env.frame_stack": 4}, {"env.wrappers": [wrapper]})
    )
    assert 7.056e9 < ours["groups"][0]["member_bytes"]["replay"] < 7.6e9
    assert "each frame once, and has room for 62,501 episodes" in ours["groups"][0]["notes"][0]
    assert 4 * 7.056e9 < wrapped["groups"][0]["member_bytes"]["replay"] < 4 * 7.6e9
    assert any("set env.frame_stack" in text for text in wrapped["warnings"])
