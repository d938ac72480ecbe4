"""`atari:` beside ale-py's own vector env, and what learning and the log see of it."""

import contextlib

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

import jaxrl
from jaxrl import extend
from jaxrl.agents.pqn import PQN
from jaxrl.config.loading import load_config
from jaxrl.envs.drawing import record_episode
from jaxrl.envs.protocol import TRAINING_REWARD, TRAINING_TERMINATED
from jaxrl.errors import ConfigError
from tests.envs.driving import make, play

FIRE = 1


def test_a_game_equals_ale_pys_and_goes_on_after_a_lost_life():
    actions = np.random.default_rng(0).integers(6, size=700)
    first, obs, outcome = play(make("atari:SpaceInvaders", frame_stack=4), actions)
    theirs = AtariVectorEnv("space_invaders", 1, reward_clipping=False, life_loss_info=True)
    np.testing.assert_array_equal(first, [theirs.reset(seed=0)[0][0, -1]] * 4)
    end = outcome.terminated.argmax()
    stacks, rewards, ends, _, _ = zip(*map(theirs.step, actions[: end + 1, None]), strict=True)
    np.testing.assert_array_equal(outcome.next_obs[3 : end + 1], np.concatenate(stacks)[3:])
    assert outcome.reward[: end + 1].tolist() == np.concatenate(rewards).tolist()
    assert outcome.reward.max() >= 5
    assert outcome.info[TRAINING_REWARD].tolist() == np.sign(outcome.reward).tolist()
    lost = outcome.info[TRAINING_TERMINATED][:end].nonzero()[0]
    assert len(lost) == 2 and [*lost, end] == np.concatenate(ends).nonzero()[0].tolist()
    assert (obs[end] == obs[end, 0]).all() and (obs[end] != outcome.next_obs[end]).any()


class Witness(PQN):
    """Logs the rewards and terminations that it is given to learn from."""

    def diagnostics(self, batch: extend.Batch, targets):
        return {"seen_reward": batch.reward.max(), "seen_ends": 1.0 * (batch.discount == 0).sum()}


def test_learning_sees_clipped_rewards_and_lives_and_the_log_sees_whole_games():
    config = {
        "env": {"id": "atari:SpaceInvaders", "kwargs": {"img_height": 4, "img_width": 4}},
        "agent": {"name": Witness, "epsilon": 1, "epochs": 1, "num_minibatches": 1},
        "network": {"torso": "mlp", "hidden": []},
        "collect": {"num_envs": 1, "episodes_per_env": None, "steps_per_env": 700},
        "stop": {"iterations": 1},
    }
    with contextlib.closing(jaxrl.Trainer(config)) as trainer:
        _, row = trainer.step(trainer.init())
    assert (row["episodes"], row["seen_reward"], row["reward_size"]) == (1, 1, 1)
    assert row["seen_ends"] >= 3
    assert row["train_return"] >= 50 and row["train_return"] % 5 == 0


def test_a_game_is_drawn_in_colour_up_to_its_time_limit():
    env = make("atari:pong", kwargs={"max_num_frames_per_episode": 80}, frame_stack=4)
    assert env.time_limit({}) == 20
    frames = record_episode(env, {}, lambda obs: FIRE * (obs.shape == (4, 84, 84)), 0, 99).frames
    assert np.shape(frames) == (21, 210, 160, 3)
    assert np.ptp(frames[-1], axis=-1).any() and (frames[-1] != frames[-2]).any()


def test_the_defaults_are_four_frames_and_the_nature_network():
    base = {"env": {"id": "atari:Pong"}, "agent": {"name": "dqn"}, "stop": {"iterations": 1}}
    config = load_config(base)
    assert (config.env.frame_stack, config.network.torso, config.network.hidden) == (
        (4, "cnn", (512,))
    )
    assert load_config(base, {"network.torso": "impala"}).network.hidden == (256,)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("MsPacMan", {}, "atari has no env MsPacMan.*mean MsPacman"),
        ("Pong", {"kwargs": {"stack_num": 4}}, "^env.kwargs.stack_num: .*Set env.frame_stack"),
        ("Pong", {"kwargs": {"frame_skip": 4}}, "^env.kwargs.frame_skip: .*mean frameskip"),
        ("Pong", {"kwargs": {"img_width": 0}}, "^env.kwargs.img_width: .*whole number from 1"),
        ("Pong", {"kwargs": {"episodic_life": "no"}}, "true or false"),
    ],
)
def test_bad_names_and_arguments_are_refused(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(f"atari:{name}", **settings)
