import gymnax
import jax
import numpy as np
import pytest

from jaxrl.core.spaces import Box, Discrete
from jaxrl.envs import list_envs
from jaxrl.errors import ConfigError
from tests.envs import jax_envs
from tests.envs.driving import assert_keeps_its_types, make, play

RISING = {"unit": "iterations", "linear": {0: 1, 10: 5}}


@pytest.mark.parametrize("name", list_envs())
def test_every_id(name):
    env = make(name)
    assert_keeps_its_types(env)
    assert (getattr(env.spec.observation, "dtype", None) == "bool") == name.endswith("MinAtar")


def test_a_bool_observation_loses_nothing():
    original, params = gymnax.make("Breakout-MinAtar")
    obs, _ = jax.jit(make("Breakout-MinAtar").reset)(jax.random.key(0), {})
    np.testing.assert_array_equal(obs, original.reset(jax.random.key(0), params)[0])


def test_an_unused_key_is_dead_code():
    env, key = make("CartPole-v1"), jax.random.key(0)
    fresh = jax.eval_shape(env.reset, key, {})
    program = jax.make_jaxpr(env.step)(key, fresh[1], 0, {}, fresh).jaxpr
    assert not any(program.invars[0] is v for step in program.eqns for v in step.invars)


def test_numbers_are_traced_and_the_rest_is_built_in():
    settings = {"pay": RISING, "bonus": 1, "max_steps_in_episode": 9, "negate": True, "label": 4}
    env = make(jax_envs.Walk, params=settings)
    assert env.traced_params == ("pay", "bonus", "max_steps_in_episode")
    params = {"pay": 0.5, "bonus": 9.8, "max_steps_in_episode": 1.9}
    _, _, outcome = play(env, [0, 0], params)
    assert outcome.reward.tolist() == [9.5, 9.0]
    assert outcome.truncated.tolist() == [0, 1]
    assert env.time_limit(params) == 2


def test_shapes_and_large_integers_are_built_in():
    env = make(jax_envs.Wide, params={"width": 5, "pay": 2, "max_steps_in_episode": 2**24 + 1})
    assert env.traced_params == ("pay",)
    assert env.spec.observation == Box((5,))
    assert env.time_limit({"pay": 2.0}) == 2**24 + 1


def test_action_bounds_follow_traced_params():
    env = make("Pendulum-v1", params={"max_torque": 1})
    low, high = jax.jit(env.action_bounds)({"max_torque": 0.5})
    assert (low.tolist(), high.tolist()) == ([-0.5], [0.5])


def test_an_older_wrapper_gets_its_true_final_observation_at_the_limit():
    env = make(jax_envs.Walk, wrappers=[{"id": jax_envs.OldScaled, "kwargs": {"scale": 5}}])
    _, obs, outcome = play(env, [0, 0, 0])
    assert obs[:, 0].tolist() == [5, 10, 0]
    assert outcome.next_obs[:, 0].tolist() == [5, 10, 15]
    assert outcome.truncated.tolist() == [0, 0, 1]


def test_masks_and_gymnasium_spaces():
    env = make(jax_envs.Masked)
    assert env.spec.masked
    assert env.spec.action == Discrete((2, 3), (0, 4), (2,))
    assert env.spec.observation == {"action_mask": Box((5,), "bool"), "time": Discrete((9,), (-1,))}
    assert play(env, [[0, 5]])[1]["action_mask"].tolist() == [[1, 0, 0, 1, 1]]
    assert not make(jax_envs.Masked, use_action_mask=False).spec.masked


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("cartpole-v1", {}, "^env.id: .*Did you mean CartPole-v1"),
        ("Blackjack-v1", {}, "^env.id: .*Did you mean gymnasium:Blackjack-v1"),
        ("ALE/Pong-v5", {}, r"^env.id: .*Did you mean atari:Pong\?"),
        ("MsPacmanNoFrameskip-v4", {}, r"^env.id: .*Did you mean atari:MsPacman\?"),
        ("builtins:dict", {}, "^env.id: .*no reset and step"),
        ("CartPole-v1", {"params": {"gravty": 1}}, "^env.params.gravty: .*Did you mean gravity"),
        ("CartPole-v1", {"params": {"gravity": "low"}}, "^env.params.gravity: expected"),
        ("Catch-bsuite", {"kwargs": {"row": 3}}, "^env.kwargs.row: .*Did you mean rows"),
        (jax_envs.Walk, {"kwargs": {"size": 3}}, "^env.kwargs.size: "),
        (jax_envs.Faulty, {}, "^env.kwargs: Faulty needs fault"),
        (jax_envs.Walk, {"log_info": ["duble"]}, "^env.log_info: .*Did you mean double"),
        (jax_envs.Walk, {"params": {"bonus": 0.5}}, "^env.params.bonus: .*whole number"),
        (jax_envs.Walk, {"params": {"label": RISING}}, "^env.params.label: .*schedule"),
        (jax_envs.Wide, {"params": {"width": RISING}}, "^env.params.width: .*schedule"),
        (jax_envs.Walk, {"wrappers": [jax_envs.Stale]}, "^env.wrappers: .*final_observation"),
        (jax_envs.Masked, {"kwargs": {"mask": [[1, 1]]}}, "^env.id: .*2 entries.*needs 5"),
        (jax_envs.Masked, {"kwargs": {"mask": [[0, 0], [1, 1, 1]]}}, "allows nothing"),
        (jax_envs.Faulty("four"), {}, "^env.id: step_env returned 4 values"),
        (jax_envs.Faulty("shape"), {}, r"^env.id: .*\(2,\) from reset and \(1,\) from step"),
        (jax_envs.Faulty("state"), {}, r"^env.id: .*\.start is \(\) from reset"),
        (jax_envs.Faulty("nan"), {}, "^env.id: step returned an observation with NaN"),
        (jax_envs.Faulty("vector"), {}, r"^env.id: step returned a reward of shape \(2,\)"),
    ],
)
def test_bad_input_is_named(env_id, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(env_id, **settings)
