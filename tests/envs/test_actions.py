"""The env gets actions in its space's range and dtype, from training and from saved policies."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from gymnax.environments import spaces

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.core.actions import cast_action, env_action
from jaxrl.core.spaces import EnvSpec
from jaxrl.envs import make_env
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.results import scoring
from jaxrl.results.policy import exported
from jaxrl.storage import documents
from tests.envs import jax_envs
from tests.envs.driving import make, play
from tests.probes import config_for
from tests.run.helpers import ROOT

SAMPLE = ROOT / "tests/samples/format-1-own-envs/ppo"
SEEN = np.ones(1, np.float32)


class Target(gymnasium.Env):
    """One step, which costs the distance from `best`. It refuses actions outside its space."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, space, best=0):
        self.action_space, self.best = space, best

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        assert action.dtype == self.action_space.dtype and self.action_space.contains(action)
        return SEEN, -float(np.abs(action.astype(float) - self.best).sum()), True, False, {}


class Shelf(jax_envs.Walk):
    """Uses its action as an index."""

    def step_env(self, key, state, action, params):
        obs, state, _, done, info = super().step_env(key, state, 0, params)
        return obs, state, jnp.array([0.0, 5.0, 7.0, 9.0])[action[0]], done, info

    def action_space(self, params):
        return spaces.Box(1, 3, (1,), jnp.int32)


def taken(space, chosen):
    env = make(Target(space))
    action = env_action(env.spec.action, np.float32(chosen)[:, None], env.action_bounds({}))
    action = cast_action(action, np.dtype(env.spec.action_dtype))
    assert all(map(space.contains, action))
    return action[:, 0].tolist()


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (16, 26, "float32", [16, 16, 21, 23.5, 26]),
        (-2, 2, "float32", [-2, -1, 0, 0.5, 2]),  # centred on zero: only clipped
        (-8, 0, "float16", [-8, -8, -4, -2, 0]),
        (0.1, 0.3, "float64", [0.1, 0.1, 0.2, 0.25, 0.3]),  # float32(0.3) lies outside
        (5, np.inf, "float32", [5, 5, 5, 5.5, 14]),
        (0, np.finfo("float32").max, "float32", [0, 0, 0, 0.5, 9]),
        (0, 4, "int64", [0, 0, 2, 3, 4]),
        (0, 200, "uint8", [0, 0, 100, 150, 200]),
        (3, 2**31 - 1, "int32", [3, 3, 3, 4, 12]),
        (0, 2**40, "int64", [0, 0, 2**39, 3 * 2**38, 2**40]),
    ],
)
def test_how_a_box_is_reached(low, high, dtype, expected):
    found = taken(Box(low, high, (1,), np.dtype(dtype)), [-9, -1, 0, 0.5, 9])
    assert found == pytest.approx(expected, rel=1e-6)


def test_a_jax_env_gets_integers():
    env = make(Shelf)
    actions = env_action(env.spec.action, jnp.array([[-4.0], [0.3], [0.6]]), env.action_bounds({}))
    assert actions.dtype == np.int32
    assert play(env, actions)[2].reward.tolist() == [5, 7, 9]


def exported_action(policy):
    program = jax.export.deserialize(bytearray(exported(policy)))
    return np.asarray(program.call(SEEN[None], np.zeros((1, 0), np.float32))[0][0])


def test_an_integer_box_far_from_zero_is_learnt_and_saved(tmp_path):
    changes = {
        "env": {"id": Target(Box(1000, 1008, (1,), np.int64), best=1006)},
        "agent": {"entropy_coef": 0, "learning_rate": 0.003},
        "collect.steps_per_env": 32,
        "stop.iterations": 60,
        "evaluate.episodes": 2,
    }
    run = jaxrl.train(config_for("ppo", changes), out=tmp_path, progress=False)
    assert run.summary[0]["eval_return"] == 0
    policy = jaxrl.load(tmp_path).policy()
    action, from_file = policy(SEEN)[0], exported_action(policy)
    assert (action.tolist(), action.dtype) == ([1006], np.int64)
    assert (from_file.tolist(), from_file.dtype) == ([1006], np.int32)  # JAX has no int64


@pytest.mark.parametrize("space", [MultiDiscrete([3, 2], dtype=np.uint8), MultiBinary(2)])
def test_a_policys_choices_have_the_spaces_dtype(space):
    trainer = jaxrl.Trainer(config_for("ppo", {"env.id": Target(space)}))
    policy = trainer.policy(trainer.init())
    assert policy(SEEN)[0].dtype == exported_action(policy).dtype == space.dtype


def test_a_sweep_over_the_bounds_rescales_each_member_as_its_own_run_would():
    sweep = {"env.params.min_action": [-1, 0, 0.5]}
    config = load_config("ppo_mountaincar_continuous", {"sweep": sweep})
    groups = make_groups(members(config), EnvCache())
    assert [(len(g.members), g.env.spec.action.rescaled) for g in groups] == [(1, False), (2, True)]


def test_the_env_of_a_run_of_the_first_release_keeps_its_spaces():
    spec = EnvSpec.from_json(
        documents.read(SAMPLE / "run.json", documents.RunLayout)["groups"][0]["spec"]
    )
    config = jaxrl.load(SAMPLE).config.env
    assert make_env(config).spec.action.rescaled and not spec.action.rescaled
    assert make_env(config, [spec]).spec == spec == EnvSpec.from_json(spec.to_json())


def test_a_policy_of_the_first_release_keeps_its_actions_in_eval_and_in_a_new_run():
    old = jaxrl.load(SAMPLE)
    obs = np.random.default_rng(0).random((2000, 2), np.float32)
    actions = old.policy()(obs)[0]
    options = {"episodes": 200, "greedy": True, "best": False, "member": None, "seed": 0}
    (score,) = scoring.score(old._policies, [], **options)
    each_step = -np.abs(actions - [1, -0.5]).sum(-1).mean()
    assert score.entry["mean_return"] == pytest.approx(5 * each_step, abs=0.05)

    trainer = jaxrl.Trainer(old.config, {"init_from": str(SAMPLE)})
    new, key = trainer.policy(trainer.init()), jax.random.key(0)
    assert new._actor.spec.action.rescaled
    np.testing.assert_allclose(new(obs, key=key)[0], old.policy()(obs, key=key)[0], atol=1e-5)
