"""No env, wrapper or network shares a mutable argument with another, or with the config."""

import contextlib
import threading
import types

import flax.linen as nn
import gymnasium
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.config.sweeps import members
from jaxrl.core.calling import own_copy
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from tests.envs import jax_envs, python_envs
from tests.envs.driving import make, play
from tests.probes import Clock, config_for


class Popping(python_envs.Walk):
    def __init__(self, options):
        self.pay = options["terms"].pop("pay", 1.0)

    def step(self, action):
        return self.obs, self.pay, True, False, {}


class PoppingBonus(gymnasium.RewardWrapper):
    def __init__(self, env, bonuses):
        super().__init__(env)
        self.bonus = bonuses.pop()

    def reward(self, reward):
        return reward + self.bonus


def popping_torso(options):
    return nn.Dense(options.pop("width", 1))


def popping_gymnax(options):
    return jax_envs.Walk(), jax_envs.Params(pay=options.pop("pay", 1.0))


if "Popping-v0" not in gymnasium.registry:
    gymnasium.register("Popping-v0", Popping)


@pytest.mark.parametrize("env_id", [Popping, "gymnasium:Popping-v0"])
def test_every_python_env_and_wrapper_gets_the_whole_argument(env_id):
    wrapper = {"id": PoppingBonus, "kwargs": {"bonuses": [20.0]}}
    env = make(env_id, kwargs={"options": {"terms": {"pay": 5.0}}}, wrappers=[wrapper])
    with contextlib.closing(env.open(2)) as pool:
        pool.reset([0, 1])
        assert pool.step(np.zeros(2, int), np.ones(2, bool))[1].reward.tolist() == [25, 25]


def test_a_gymnax_factory_leaves_its_argument_alone():
    kwargs = {"options": {"pay": 5.0}}
    assert play(make(popping_gymnax, kwargs=kwargs), [0])[2].reward.tolist() == [5]
    assert kwargs == {"options": {"pay": 5.0}}


def test_the_run_and_its_stored_config_keep_every_argument(tmp_path):
    changes = {
        "env": {"id": Popping, "kwargs": {"options": {"terms": {"pay": 5.0}}}},
        "network": {"torso": popping_torso, "kwargs": {"options": {"width": 3}}},
        "evaluate.episodes": 2,
    }
    run = jaxrl.train(config_for("ppo", changes), out=tmp_path, progress=False)
    assert run.summary[0]["eval_return"] == 5
    assert run.policy().params["actor"]["torso"]["kernel"].shape == (2, 3)
    stored = jaxrl.load(tmp_path).config
    assert stored.env.kwargs == {"options": {"terms": {"pay": 5.0}}}
    assert stored.network.kwargs == {"options": {"width": 3}}


def test_what_is_copied_and_what_is_shared():
    frozen, table = np.zeros(3), pd.DataFrame({"price": [1.0]})
    frozen.flags.writeable = False
    shared = [frozen, threading.Lock(), types.MethodType(print, [])]
    given = {"array": np.zeros(1), "table": table, "thing": types.SimpleNamespace(seen=set())}
    copied = own_copy(given | {"shared": shared})
    copied["array"][0] = copied["table"].loc[0, "price"] = 7
    copied["thing"].seen.add(7)
    assert (given["array"][0], table.price[0], given["thing"].seen) == (0, 1, set())
    assert copied["shared"] is not shared
    assert all(a is b for a, b in zip(copied["shared"], shared, strict=True))


def test_swept_objects_that_print_alike_get_an_env_each_and_one_object_shares_its_env():
    def clock(table):
        return Clock()

    def sizes(sweep):
        env = {"id": clock, "kwargs": {"table": tables[0]}}
        config = config_for("ppo", {"env": env, "sweep": sweep})
        return [len(group.members) for group in make_groups(members(config), EnvCache())]

    tables = [np.zeros(5000), np.eye(1, 5000, 2500)[0]]
    assert repr(tables[0]) == repr(tables[1])
    assert sizes({"env.kwargs.table": tables}) == [1, 1]
    assert sizes({"agent.gamma": [0.5, 0.9]}) == [2]
