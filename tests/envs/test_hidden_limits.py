"""A gymnax env's time limit is told from its terminations by what the env does."""

import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import LogWrapper

from jaxrl.errors import ConfigError
from tests.envs import jax_envs
from tests.envs.driving import make, of_an_earlier_release, play


@struct.dataclass
class State(environment.EnvState):
    left: int
    fed: int


class Inline(environment.Environment):
    """Has one `done`, which is set by action 1 and at the third step. Observes the last action."""

    default_params = jax_envs.Params()

    def reset_env(self, key, params):
        return jnp.full(1, -1.0), State(time=0, left=3, fed=0)

    def step_env(self, key, state, action, params):
        state = self.moved(state.replace(time=state.time + 1, left=state.left - 1), action)
        done = (action == 1) | self.over(state, params)
        return self.seen(state, action), state, 1.0, done, self.info(state, params)

    def moved(self, state, action):
        return state

    def seen(self, state, action):
        return jnp.full(1, action, float)

    def over(self, state, params):
        return state.time >= params.max_steps_in_episode

    def info(self, state, params):
        return {}

    def action_space(self, params):
        return spaces.Discrete(3)


class InAttribute(Inline):
    def over(self, state, params):
        return state.time >= 3

    is_terminal = over


class CountingDown(Inline):
    def over(self, state, params):
        return state.left == 0


class Discounting(InAttribute):
    def info(self, state, params):
        return {"discount": self.discount(state, params)}


class Sooner(Inline):
    def over(self, state, params):
        return state.time >= 2


class Starving(Inline):
    def moved(self, state, action):
        return state.replace(fed=jnp.where(action == 7, state.time, state.fed))

    def over(self, state, params):
        return state.time - state.fed >= 2


class Timed(Inline):
    def seen(self, state, action):
        return jnp.full(1, state.time, float)


class Day(Timed):
    is_terminated = Timed.over


def ends(env, actions, params=None):
    """The steps that terminate, and those that are cut."""
    outcome = play(env, actions, params)[2]
    return [(flags.nonzero()[0] + 1).tolist() for flags in (outcome.terminated, outcome.truncated)]


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        (Inline, {}),
        (InAttribute, {"max_episode_steps": 9}),
        (CountingDown, {}),
        (Discounting, {}),
        (lambda: LogWrapper(Discounting()), {}),
        (InAttribute, {"wrappers": [{"id": jax_envs.OldScaled, "kwargs": {"scale": 1}}]}),
    ],
)
def test_the_limit_is_a_truncation_and_a_death_at_the_limit_is_not(env_id, settings):
    outcome = play(make(env_id, **settings), [0, 0, 2, 0, 0, 1, 1])[2]
    assert outcome.truncated.tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert outcome.terminated.tolist() == [0, 0, 0, 0, 0, 1, 1]
    assert outcome.next_obs[2].tolist() == [2]


def test_the_limit_follows_its_traced_field():
    env = make(Inline, params={"max_steps_in_episode": 1})
    assert ends(env, [0] * 4, {"max_steps_in_episode": 2.0}) == [[], [2, 4]]


@pytest.mark.parametrize(("env_id", "last"), [(Day, 3), (Starving, 2)])
def test_an_end_that_belongs_to_the_task_stays_a_termination(env_id, last):
    assert ends(make(env_id), [0] * 3) == [[last], []]


@pytest.mark.parametrize(("env_id", "last"), [(Sooner, 2), (Timed, 3)])
def test_the_user_decides_where_behaviour_cannot(env_id, last):
    ways_on = f"env.max_episode_steps to {last}.*env.time_limit_is_terminal"
    with pytest.raises(ConfigError, match=ways_on):
        make(env_id)
    assert ends(make(env_id, max_episode_steps=last), [0] * 3) == [[], [last]]
    assert ends(make(env_id, time_limit_is_terminal=True), [0] * 3) == [[last], []]


def test_a_run_that_began_on_such_an_env_still_opens():
    (warning,) = of_an_earlier_release(Sooner).warnings
    assert "env.max_episode_steps" in warning
