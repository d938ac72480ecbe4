"""PPO on Dict and Tuple actions, from the env's space to the exported policy."""

import contextlib
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector import SyncVectorEnv
from gymnax.environments import spaces
from scipy.stats import norm

import jaxrl
from jaxrl.core.actions import env_action
from jaxrl.core.spaces import EnvSpec
from jaxrl.extend import Hybrid
from jaxrl.learn.build import make_actor
from jaxrl.plan.acceleration import plug_in
from jaxrl.results.export.policies import to_onnx
from jaxrl.results.policy import exported
from tests.envs.driving import make
from tests.envs.python_envs import Adder
from tests.pages import plan_of
from tests.probes import Clock, config_for

SIDES = np.float32([[-1], [1]])
ALLOWED = np.int8([1, 1, 0])
MASK = {"gear": ALLOWED, "lights": (np.ones(2, bool), None)}


class Unmasked(gymnasium.Env):
    """One step. The best action depends on the side that it shows, and gear 3 is refused."""

    observation_space = Box(-1, 1, (1,))
    action_space = Dict(  # not in the order of the alphabet
        throttle=Box(0, 100, (1,), np.float64),
        lights=Tuple([MultiBinary(1), Box(-3, 3, (), np.int64)]),
        gear=Discrete(3, start=1),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return SIDES[self.side], {}

    def step(self, action):
        throttle, (on, angle), gear = action["throttle"], action["lights"], action["gear"]
        assert gear != 3 and self.action_space.contains(action | {"lights": (on, np.array(angle))})
        assert (throttle.dtype, on.dtype, gear.dtype) == (np.float64, np.int8, np.int64)
        misses = abs(throttle[0] - 30 - 40 * self.side) / 50 + abs(angle - 2) / 3
        return (
            SIDES[0],
            int(gear == 1 + self.side) + int(on[0] != self.side) - misses,
            True,
            False,
            {},
        )


class Car(Unmasked):
    def action_masks(self):
        return MASK


class Informing(Unmasked):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": MASK}


class Dial(Clock):
    """A JAX env that pays for the choice 2 and for a number near `params.offset`."""

    def step_env(self, key, state, action, params):
        number, choice = action
        obs, state, _, done, _ = super().step_env(key, state, 0, params)
        reward = jnp.float32(choice["pick"] == 2) - jnp.abs(number[0] - params.offset)
        return obs, state, reward, done, {}

    def action_space(self, params=None):
        return spaces.Tuple(
            [spaces.Box(-2.0, 2.0, (1,)), spaces.Dict({"pick": spaces.Discrete(3)})]
        )


def test_the_probability_and_the_entropy_are_those_of_independent_parts():
    logits, policy = np.log([0.5, 0.25, 0.25, 0.9, 0.1]), Hybrid((3, 2), 1)
    outputs = {"policy": jnp.array([*logits, 1.0]), "log_std": jnp.log(jnp.array([2.0]))}
    mask, noise = jnp.array([1, 1, 0, 1, 1], bool), jnp.array([0, 1, 9, 0, 0, -1.5])
    assert policy.choose(outputs, mask, None).tolist() == [0, 0, 1]
    action = policy.choose(outputs, mask, noise)
    assert action.tolist() == pytest.approx([1, 0, -2])
    entropy = norm(1, 2).entropy() - sum(p * math.log(p) for p in (2 / 3, 1 / 3, 0.9, 0.1))
    expected = [math.log(0.9 / 3) + norm(1, 2).logpdf(-2), entropy]
    np.testing.assert_allclose(policy.log_prob_entropy(outputs, mask, action), expected, 1e-5)


def test_a_flat_action_is_dealt_out_to_the_parts():
    env = make(Car)
    assert EnvSpec.from_json(env.spec.to_json()) == env.spec
    action = env_action(env.spec.action, np.float32([1, 0, 0.5, -0.6]), env.action_bounds({}))
    assert list(env.terms.cast(action)) == ["throttle", "lights", "gear"]
    assert jax.tree.map(lambda x: x.tolist(), action) == {
        "throttle": [75],
        "lights": ([1], -2),
        "gear": 1,
    }


def test_each_worker_gets_its_own_rows():
    env = make(Adder, workers=2)
    with contextlib.closing(env.open(3)) as pool:
        pool.reset([0, 1, 2])
        actions = {"x": np.float32([[0.5], [0.25], [0]]), "n": (np.array([2, 0, 1]),)}
        assert pool.step(actions, np.ones(3, bool))[1].reward.tolist() == [2.5, 0.25, 1]


@pytest.mark.parametrize("kind", [Car, Informing])
def test_a_vector_env_gets_batches_and_allowed_actions_for_its_idle_envs(kind):
    env = make(lambda num_envs: SyncVectorEnv([kind] * num_envs, autoreset_mode="SameStep"))
    flat = np.float32([[1, 0, 0, 0.7], [0, 1, -0.4, 0.7], [0, 2, 0, 0]])  # the last is masked
    with contextlib.closing(env.open(3)) as pool:
        obs = pool.reset([0, 1, 2])
        actions = env_action(env.spec.action, flat, env.action_bounds({}))
        reward = pool.step(actions, np.array([True, True, False]))[1].reward
    assert obs["action_mask"].tolist() == [[1, 1, 1, 1, 0]] * 3
    by_side = np.array([[1.6, 0], [-0.4, 1.2]])[np.int32(obs["observation"][:2, 0] > 0), [0, 1]]
    assert reward[:2] == pytest.approx(by_side, abs=1e-5)


def test_a_python_env_is_learnt_and_the_saved_policies_give_its_dicts(tmp_path):
    changes = {
        "env.id": Car,
        "agent": {"squash": True, "state_dependent_std": True, "entropy_coef": 0},
        "collect": {"num_envs": 8, "steps_per_env": 8},
        "stop.iterations": 50,
        "agent.learning_rate": {"unit": "fraction", "linear": {0: 0.02, 1: 0}},
    }
    run = jaxrl.train(config_for("ppo", changes), out=tmp_path, progress=False)
    assert run.metrics.action_share_gear_3.max() == 0
    policy, mask = jaxrl.load(tmp_path).policy(), np.tile(np.bool_([1, 1, 1, 1, 0]), (2, 1))
    obs, carry = {"observation": SIDES, "action_mask": mask}, np.zeros((2, 0), np.float32)
    action, _ = policy(obs)
    assert list(action) == ["throttle", "lights", "gear"] and action["gear"].dtype == np.int64
    assert (action["gear"].tolist(), action["lights"][0].tolist()) == ([1, 2], [[1], [0]])
    np.testing.assert_allclose(action["throttle"], [[30], [70]], atol=8)

    from_jax, _ = jax.export.deserialize(bytearray(exported(policy))).call(obs, carry)
    gear, on, angle, throttle = onnxruntime.InferenceSession(to_onnx(policy)).run(
        ["action.gear", "action.lights.0", "action.lights.1", "action.throttle"],
        {"obs.observation": SIDES, "obs.action_mask": mask, "carry": carry},
    )
    for found in (from_jax, {"gear": gear, "lights": (on, angle), "throttle": throttle}):
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-5), found, action)


def test_each_member_learns_its_own_action_on_a_jax_env():
    changes = {
        "env.id": Dial,
        "collect": {"num_envs": 8, "steps_per_env": 6},
        "stop.iterations": 60,
        "sweep": {"env.params.offset": [-1.0, 0.5]},
    }
    run = jaxrl.train(config_for("ppo", changes, speed=0), progress=False)
    for member, best in enumerate([-1, 0.5]):
        (number, choice), _ = run.policy(member)(np.float32([best, 0]))
        assert choice == {"pick": 2} and number == pytest.approx([best], abs=0.2)


@pytest.mark.skipif(not plug_in(), reason="needs the kernels")
def test_the_kernels_take_such_actions():
    (group,) = plan_of(config_for("ppo", {"env.id": Dial, "runtime.kernels": "on"}))["groups"]
    assert {group["kernels"][stage]["path"] for stage in ("rollout", "values", "update")} == {
        "kernel"
    }


class Idle(gymnasium.Env):
    observation_space = Box(-1, 1, (1,))

    def __init__(self, space, **info):
        self.action_space, self.info = space, info

    def reset(self, *, seed=None, options=None):
        return SIDES[0], self.info

    def step(self, action):
        assert self.action_space.contains(action)
        return SIDES[0], 0.0, True, False, self.info


CHOICES, BOXES = Tuple([Discrete(2), MultiDiscrete([2, 3])]), Dict(a=Box(-1, 1), b=Box(0, np.inf))


@pytest.mark.parametrize("space", [CHOICES, BOXES])
def test_the_parts_may_all_be_of_one_kind(space):
    env = make(Idle(space))
    actor = make_actor(config_for("ppo"), env.spec)
    weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), actor.weight_shapes)
    policy = jaxrl.Policy(actor, weights, {}, env.action_bounds({}))
    assert space.contains(policy(SIDES[0], key=jax.random.key(0))[0])


@pytest.mark.parametrize(
    ("env", "agent", "words"),
    [
        (Idle(CHOICES), {"name": "dqn"}, "dqn takes no Dict or Tuple actions.*Use ppo"),
        (Idle(BOXES), {"name": "sac"}, "sac takes no Dict or Tuple actions"),
        (Idle(CHOICES), {"squash": True}, "agent.squash: tanh needs continuous actions"),
        (Idle(BOXES), {"squash": True}, "agent.squash: tanh needs actions with finite bounds"),
        (Idle(Dict(a=Tuple([Text(3)]))), {}, r"Text.* of the entry a\.0 is not supported"),
        (Idle(Dict({1: Discrete(2)})), {}, "keys of a Dict action must be strings"),
        (Idle(Tuple([Dict()])), {}, "is empty"),
        (Idle({"a": Discrete(2)}), {}, "is a dict of spaces. Put it in a Dict"),
        (Idle(Dict(a=Discrete(3)), action_mask={"b": ALLOWED}), {}, "mask has an entry b"),
        (Idle(CHOICES, action_mask=(ALLOWED, None)), {}, r"mask of shape \(3,\).* shape \(7,\)"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_cause(env, agent, words):
    with pytest.raises(jaxrl.ConfigError, match=words):
        jaxrl.Trainer({"env.id": env, "agent": {"name": "ppo"} | agent, "stop.iterations": 1})
