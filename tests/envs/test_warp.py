"""MuJoCo Warp as the physics of Playground's tasks."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.sections import EnvConfig
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.plan import env_cache
from tests import pages
from tests.envs.driving import assert_keeps_its_types, make, play
from tests.envs.test_playground import draw_gravity
from tests.run.helpers import assert_same_run, stop_at

needs_warp = [pytest.mark.suites, pytest.mark.timeout(900)]  # its kernels compile for minutes


def on_warp(test):
    for mark in needs_warp:
        test = mark(test)
    return test


def data(task, **kwargs):
    return {
        "env": {"id": f"playground:{task}", "kwargs": {"impl": "warp", **kwargs}},
        "agent": {"name": "ppo"},
        "network": {"hidden": [4]},
        "collect": {"num_envs": 2, "steps_per_env": 4},
        "stop": {"iterations": 3},
        "log": {"every_iterations": 1},
        "evaluate": {"episodes": 2, "env": {"max_episode_steps": 3}},
    }


@pytest.mark.parametrize(
    ("gpu", "began_on_warp", "kwargs", "impl"),
    [
        (True, None, {}, None),  # the task's own
        (False, None, {}, "jax"),
        (False, None, {"vision": True}, "warp"),
        (True, False, {}, "jax"),
        (False, True, {}, "warp"),
        (True, True, {"impl": "jax"}, "jax"),
    ],
)
def test_a_run_keeps_the_physics_that_it_began_with(monkeypatch, gpu, began_on_warp, kwargs, impl):
    monkeypatch.setattr(env_cache, "_is_nvidia", lambda: gpu)
    specs = [] if began_on_warp is None else [EnvSpec(Box(()), Box(()), warp=began_on_warp)]
    config = env_cache.with_physics(EnvConfig(id="playground:CheetahRun", kwargs=kwargs), specs)
    assert config.kwargs.get("impl") == impl


@on_warp
@pytest.mark.parametrize("task", ["CartpoleBalance", "PendulumSwingup", "AcrobotSwingup"])
def test_warp_agrees_with_mjx_through_resets(task):
    envs = [
        make(f"playground:{task}", kwargs={"impl": x}, max_episode_steps=7) for x in ("warp", "jax")
    ]
    actions = np.random.default_rng(0).uniform(-1, 1, (20, *envs[0].spec.action.shape))
    ours, theirs = (jax.tree.leaves(play(env, actions)) for env in envs)
    assert_keeps_its_types(envs[0])
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@on_warp
def test_a_population_with_random_physics_resumes_evaluates_and_is_drawn(tmp_path, capfd):
    config = data("PendulumSwingup") | {"num_seeds": 2}
    config["env"] |= {"randomize": draw_gravity, "max_episode_steps": 5}
    whole = jaxrl.train(config, out=tmp_path / "whole", progress=False)
    jaxrl.train(config, out=tmp_path / "parts", callbacks=[stop_at(1)], progress=False)
    jaxrl.train(config, out=tmp_path / "parts", resume=True, progress=False)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert capfd.readouterr().out == "" and whole.summary[1]["episodes"] == 4
    words = ["render", str(whole.path), "--steps=2", f"--out={tmp_path}/a.html"]
    assert "3 frames" in pages.run(words)


@on_warp
def test_each_env_gets_its_own_random_physics():
    env = make("playground:PendulumSwingup", kwargs={"impl": "warp"}, randomize=draw_gravity)

    def speed(key):
        fresh = env.reset(key, {})
        return env.step(key, fresh[1], np.zeros(1, np.float32), {}, fresh)[2].next_obs[-1]

    speeds = jax.jit(jax.vmap(jax.vmap(speed)))(jax.random.split(jax.random.key(0), (2, 10)))
    assert 3 < (speeds == 0).sum() < 17


@on_warp
def test_the_room_for_contacts_follows_the_envs_and_too_little_is_an_error():
    changes = {"collect": {"num_envs": 40, "steps_per_env": 60}, "stop.iterations": 1}
    changes |= {"evaluate.episodes": 0}
    run = jaxrl.train(data("HopperStand"), changes, progress=False)
    assert run.summary[0]["stopped_by"] == "iterations"
    with pytest.raises(
        jaxrl.ConfigError, match=r"env\.kwargs\.naconmax: .* 8 contacts in all 40 envs"
    ):
        jaxrl.train(data("HopperStand", naconmax=8), changes, progress=False)


@on_warp
def test_a_vision_task_gives_each_env_its_own_picture():
    env = make(
        "playground:CartpoleBalance", kwargs={"vision": True, "vision_config.cam_res": (24, 24)}
    )

    def pushed(push):
        state = (fresh := env.reset(key := jax.random.key(0), {}))[1]

        def step(state, _):
            obs, state, _ = env.step(key, state, push[None], {}, fresh)
            return state, obs["pixels/view_0"]

        return jax.lax.scan(step, state, length=15)[1][-1, ..., -1]

    pictures = jax.jit(jax.vmap(jax.vmap(pushed)))(np.float32([[-1, 1], [1, 1]]))
    assert pictures.shape == (2, 2, 24, 24)
    np.testing.assert_array_equal(pictures[0, 1], pictures[1, 0])
    assert np.abs(pictures[0, 0] - pictures[0, 1]).max() > 0.1
