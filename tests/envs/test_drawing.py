import numpy as np
import pytest

from jaxrl.envs.drawing import record_episode
from jaxrl.errors import ConfigError
from tests.envs import jax_envs, python_envs
from tests.envs.driving import make


def record(env, max_steps):
    return record_episode(env, {}, lambda obs: np.int32(0), seed=0, max_steps=max_steps)


@pytest.mark.parametrize("walk", [jax_envs.PaintedWalk, python_envs.PaintedWalk])
def test_the_frames_run_from_the_start_to_the_final_state(walk):
    frames, returns, _ = record(make(walk, max_episode_steps=3), 10)
    assert [(frame[:, 0] == 255).all(axis=-1).sum() for frame in frames] == [1, 2, 3, 4]
    assert returns.tolist() == [6]


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "gymnasium:CartPole-v1", "Catch-bsuite", "FourRooms-misc"]
)
def test_drawable_envs(name):
    frames, *_ = record(make(name), 2)
    assert len(frames) == 3
    assert {(frame.shape[2:], frame.dtype.name) for frame in frames} == {((3,), "uint8")}


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("SimpleBandit-bsuite", "cannot be drawn"),
        (python_envs.Walk, "cannot be drawn"),
        (python_envs.PaintedWalk(ink=0), "blank frames"),
    ],
)
def test_an_env_that_cannot_be_drawn_says_so(env_id, message):
    with pytest.raises(ConfigError, match=f"^env.id: .*{message}"):
        record(make(env_id), 2)
