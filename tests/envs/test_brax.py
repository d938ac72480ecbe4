"""A user's env with Brax's interface. `test_suites.py` has the real libraries."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.errors import ConfigError
from tests.envs.brax_envs import Cart, draw_colour, draw_pay
from tests.envs.driving import assert_keeps_its_types, make, play
from tests.probes import config_for

pytestmark = pytest.mark.usefixtures("kept_programs")


def test_episodes_end_with_their_final_observation_and_start_afresh():
    env = make(Cart(), max_episode_steps=2)
    assert_keeps_its_types(env)
    first, obs, outcome = play(env, [[0], [0], [1], [1], [0]])
    assert outcome.next_obs["time"][:, 0].tolist() == [1, 2, 1, 1, 1]
    assert obs["time"][:, 0].tolist() == [1, 0, 0, 0, 1]
    assert outcome.truncated.tolist() == [0, 1, 0, 0, 0]
    assert outcome.terminated.tolist() == [0, 0, 1, 1, 0]
    assert len({*first["start"], *obs["start"][:, 0]}) == 4


def starts(env, actions):
    """The start of the episode that each env is in after each step, `[T, N]`."""

    def step(state, action):
        one = jax.vmap(lambda state, action: env.step(keys[0], state, action, {}, None))
        obs, state, _ = one(state, action[:, None])
        return state, obs["start"][:, 0]

    keys = jax.random.split(jax.random.key(0), actions.shape[1])
    run = jax.jit(lambda: jax.lax.scan(step, jax.vmap(env.reset, (0, None))(keys, {})[1], actions))
    return np.asarray(run()[1])


def test_resets_are_rare_and_do_not_depend_on_the_other_envs():
    resets = []
    env = make(lambda: Cart(on_reset=lambda: resets.append(1)))
    in_turn = np.concatenate([np.eye(4, dtype=np.float32)] * 2)
    jax.effects_barrier()
    resets.clear()
    among_others = starts(env, in_turn)
    jax.effects_barrier()
    assert len(resets) == 3  # at the start, and once for each round of four ends
    alone = starts(env, in_turn * np.float32([0, 0, 1, 0]))
    assert among_others[:, 2].tolist() == alone[:, 2].tolist() and len(set(alone[:, 2])) == 3


def test_terms_of_the_reward_are_summed_over_a_repeated_action():
    outcome = play(make(Cart, action_repeat=3), [[0], [1]])[2]
    logged = {name: values.tolist() for name, values in outcome.info.items()}
    assert logged == {"reward/pay": [3, 1], "time": [3, 4]}


def test_physics_that_blows_up_ends_only_the_episode():
    class Fragile(Cart):
        def step(self, state, action):
            return super().step(state, action - 0.7)  # so that the start-up trial passes

    outcome = play(make(Fragile(blows_up=True)), [[0], [1]])[2]
    assert outcome.next_obs["time"][:, 0].tolist() == [1, 1] and outcome.reward.tolist() == [1, 0]
    assert outcome.terminated.tolist() == [0, 1]


def test_a_curriculum_outlasts_the_episode_and_other_info_does_not():
    key = "AutoResetWrapper_preserve_info"

    class Levels(Cart):
        def reset(self, rng):
            return super().reset(rng).replace(info={key: {"level": 0}, "steps": 0})

        def step(self, state, action):
            info = jax.tree.map(lambda x: x + 1, state.info)
            return super().step(state.replace(info=info), action)

    env = make(Levels, log_info=[f"{key}.level", "steps"], randomize=draw_pay)
    logged = play(env, [[0], [1], [0], [1], [0]])[2].info
    assert logged[f"{key}.level"].tolist() == [1, 2, 3, 4, 5]
    assert logged["steps"].tolist() == [1, 2, 1, 2, 1]


def test_the_physics_multiplies_in_full_precision_and_the_network_does_not():
    class Spinning(Cart):
        def step(self, state, action):
            return super().step(state, jnp.ones((1, 1)) @ action)

    env = make(Spinning)

    def act(key, weights):
        obs, state = fresh = env.reset(key, {})
        return env.step(key, state, weights @ obs["time"], {}, fresh)

    text = jax.jit(act).lower(jax.random.key(0), np.ones((1, 1), np.float32)).as_text()
    assert re.findall(r"dot_general.*precision = \[(\w+)", text) == ["DEFAULT", "HIGHEST"]


def test_a_randomiser_draws_the_model_of_each_episode():
    cart = Cart()
    rewards = play(make(cart, randomize=draw_pay), [[0], [1], [0], [1]])[2].reward
    assert rewards[0] == rewards[1] != rewards[2] == rewards[3] and (abs(rewards - 5.5) < 0.5).all()
    assert cart.sys.pay == 1


@pytest.mark.parametrize(
    ("randomize", "message"),
    [
        (True, ": this env has no randomiser of its own"),
        (draw_colour, ": the function changes nothing that the env reads"),
        (lambda sys, rng: sys, ": .*Return the model and its in_axes"),
        (lambda sys: sys, ": calling .* failed"),
        ({"pay": {"uniform": [1, 2]}}, ".pay: this env has no params"),
    ],
)
def test_a_randomiser_that_cannot_work_is_refused(randomize, message):
    with pytest.raises(ConfigError, match=f"^env.randomize{message}"):
        make(Cart, randomize=randomize)


def test_a_run_logs_the_reward_terms():
    env = {"id": Cart, "randomize": draw_pay, "max_episode_steps": 1}
    config = config_for("ppo", {"env": env, "evaluate": {"episodes": 2, "env.randomize": None}})
    whole = jaxrl.train(config)
    assert whole.metrics["info_reward/pay"].between(5, 6).all()
    assert whole.summary[0]["eval_return"] == 1
