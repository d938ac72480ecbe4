"""The rollout kernels against a scan, on actions that are drawn and so cannot be flipped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.accel.cuda import kernels
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from tests.accel.cuda.reference import apply_mlp, error, exactly, most_spilled, normal, random_mlp


def by_kernel(network, weights, step, state, draws):
    loop = kernels.EnvLoop(lambda state: state[0], step, None)
    carry = jnp.zeros((len(state[0]), 0))
    played = kernels.rollout(network, kernels.TargetGPU(), weights, loop, state, carry, draws)
    return played.state, played.records


def by_scan(network, weights, step, state, draws):
    def one(state, draw):
        return step(state, apply_mlp(network, weights, state[0].ravel()), draw)

    return jax.lax.scan(jax.vmap(one), state, draws)


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "SpaceInvaders"])
def test_minatar_plays_whole_episodes_exactly_as_on_xla(game):
    source = {"env": {"id": f"{game}-MinAtar", "max_episode_steps": 100}, "agent": {"name": "ppo"}}
    (group,) = make_groups(members(load_config(source, {"stop.iterations": 1})), EnvCache())
    env, rng = group.env, np.random.default_rng(0)
    network, weights = random_mlp(rng, env.spec.observation.size, (16,), 2)
    keys = jax.random.split(jax.random.key(0), (130, 8, 2))
    choices = [1, 1, 1, 1, 0, 2] if game == "Freeway" else env.spec.action.sizes[0]  # mostly up
    draws = keys, rng.choice(choices, keys.shape[:2]).astype(np.int32)

    def step(state, outputs, draw):
        fresh = env.reset(draw[0][0], {})
        obs, inner, (*results, _) = env.step(draw[0][1], state[1], draw[1], {}, fresh)
        return (obs, inner), (outputs["y"], results)

    def run(loop, weights, draws):
        start = jax.vmap(lambda key: tuple(env.reset(key, {})))(draws[0][0, :, 0])
        return loop(network, weights, step, start, draws)

    traced = jax.jit(lambda *arguments: run(by_kernel, *arguments)).trace(weights, draws)
    state, (outputs, results) = traced.lower().compile()(weights, draws)
    expected = exactly(lambda *arguments: run(by_scan, *arguments), weights, draws)
    assert error((state, results), (expected[0], expected[1][1])) == 0
    assert error(outputs, expected[1][0]) < 2e-3
    _, reward, terminated, truncated = results
    assert reward.sum() > 0 and (terminated | truncated).sum() >= 3
    if game == "Breakout":
        assert most_spilled(traced) == 0


def drift(state, outputs, draw):
    return (state[0] * draw,), outputs["y"]


@pytest.mark.parametrize("width", [16, 80])
def test_huge_and_broken_envs_leave_their_neighbours_alone(width):
    rng = np.random.default_rng(0)
    network, weights = random_mlp(rng, 3, (width,), 2, "relu")
    scales = np.float32([1, 1e12, np.nan, 1e-12, *[1] * 15])[:, None]
    arguments = (normal(rng, 19, 3) * scales,), normal(rng, 2, 19)
    found, expected = (
        np.asarray(exactly(lambda w, *a, f=f: f(network, w, drift, *a), weights, *arguments)[1])
        for f in (by_kernel, by_scan)
    )
    assert np.isnan(found[:, 2]).all()
    assert max(error(found[:, env], expected[:, env]) for env in range(19) if env != 2) < 5e-3


@pytest.mark.parametrize(
    ("size", "step", "reason"),
    [
        (9000, drift, "states of up to 8,192 numbers, not 9,003"),
        (1, lambda s, y, d: ((s[0], s[1] > 0), d), "changes the type of its state"),
        (1, lambda s, y, d: (s, jnp.fft.fft(s[0]).real), "step cannot run in a kernel: it uses"),
    ],
)
def test_an_env_that_no_kernel_takes_is_declined_with_the_reason(size, step, reason):
    network, weights = random_mlp(np.random.default_rng(0), 3, (8,), 2)
    state = np.ones((2, 3), np.float32), np.ones((2, size), np.float32)
    with pytest.raises(kernels.Unsupported, match=reason):
        by_kernel(network, weights, step, state, np.ones((4, 2), np.float32))
