"""SAC's and TD3's targets and losses, worked by hand on networks whose outputs are constants."""

import math

import jax
import numpy as np
import pytest
from scipy.stats import norm

import jaxrl
from jaxrl.core.spaces import Box, EnvSpec
from tests.probes import agent_for, config_for, rollout_of, with_params

SPEC = EnvSpec(Box((1,)), Box((1,), rescaled=True))
ONE_STEP = {
    "agent": {"gamma": 0.5, "env_steps_per_update": 1, "batch_size": 20_000},
    "network.hidden": [],
    "collect": {"num_envs": 1, "steps_per_env": 1},
}


def one_update(name, changes, params):
    """What one gradient step on a step with a reward of 1 logs, and the parameters after it."""
    regime, settings = agent_for(name, {**ONE_STEP, **changes}, SPEC)
    learner = with_params(regime, lambda path, _: params.get(path.replace("shared/", ""), 0))
    rollout = rollout_of([[0]], reward=[1])._replace(action=np.zeros((1, 1, 1), np.float32))
    after, _, report = jax.jit(regime.learn)(
        jax.random.key(0), learner, regime.init_memory(rollout), rollout, settings
    )
    logged = {name: float(total / count) for name, (total, count) in report.metrics.items()}
    return logged, regime.actor.params(after.weights.flat)


def test_td3_targets_the_lowest_critic_at_a_clipped_noisy_action():
    # Each critic is its bias plus the action. The actor's 0.9 meets noise of ±0.25, and the bound.
    params = {f"critic_{i + 1}/q/bias": bias for i, bias in enumerate([6, 3, 9])}
    params |= {f"critic_{i}/q/kernel": np.array([[0], [1]]) for i in (1, 2, 3)}
    changes = {"agent.num_critics": 3, "agent.target_noise": 1e6, "agent.target_noise_clip": 0.25}
    logged, after = one_update("td3", changes, params | {"actor/policy/bias": math.atanh(0.9)})
    target = 1 + 0.5 * (3 + (0.65 + 1) / 2)
    assert logged["td_error"] == pytest.approx(6 - target, abs=0.005)
    assert logged["actor_loss"] == pytest.approx(-6.9, abs=0.002)  # the first critic's
    # Adam's first step is as long as its learning rate.
    assert after["actor"]["shared"]["policy"]["bias"] - math.atanh(0.9) == pytest.approx(0.01, 1e-3)
    assert after["critic_1"]["shared"]["q"]["bias"] == pytest.approx(6 - 3e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "temperature", "moved"),
    [({}, 2, -0.01), ({"target_entropy": 0.69}, 2, 0.01), ({"entropy_coef": 3}, 3, None)],
)
def test_sac_adds_the_squashed_entropy_and_steers_it(changes, temperature, moved):
    drawn = norm(0.5, math.exp(-0.5))
    entropy = drawn.entropy() + drawn.expect(lambda x: -2 * np.log(np.cosh(x)), lb=-9, ub=9)
    params = {"actor/policy/bias": 0.5, "actor/log_std/bias": -0.5, "temperature/log": math.log(2)}
    params |= {"critic_1/q/bias": 28, "critic_2/q/bias": 26}
    logged, after = one_update("sac", {f"agent.{k}": v for k, v in changes.items()}, params)
    assert logged["entropy"] == pytest.approx(entropy, abs=0.02)
    assert logged["temperature"] == pytest.approx(temperature, 1e-4)
    assert logged["actor_loss"] == pytest.approx(-temperature * entropy - 26, abs=0.05)
    assert logged["td_error"] == pytest.approx(27 - 1 - (26 + temperature * entropy) / 2, abs=0.03)
    if moved is None:
        assert "temperature" not in after
    else:
        assert after["temperature"]["log"] - math.log(2) == pytest.approx(moved, 1e-3)


@pytest.mark.parametrize(("name", "first"), [("td3", 0), ("dqn", 0.5)])
def test_a_random_warmup_is_uniform_and_ends_on_time(name, first):
    keys = {"random_warmup": True, "warmup_env_steps": 4000, "env_steps_per_update": 1e6}
    changes = {
        "agent": keys | {"epsilon" if name == "dqn" else "exploration_noise": 0},
        "env": {"kwargs.continuous": name == "td3", "log_info": ["taken"]},
        "collect": {"num_envs": 2000, "steps_per_env": 1},
    }
    run = jaxrl.train(config_for(name, changes, speed=0), progress=False)
    greedy = np.sum(run.policy()([0, 0])[0])
    assert run.metrics["random_actions"].tolist() == [1, 1, 0, 0]
    assert run.metrics["info_taken"][:2].tolist() == pytest.approx([first] * 2, abs=0.04)
    assert run.metrics["info_taken"][2:].tolist() == pytest.approx([greedy] * 2, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("sac", {"env.kwargs.continuous": False}, "agent.name: sac needs continuous.*dqn or pqn"),
        ("dqn", {}, "agent.name: dqn needs discrete.*sac or td3"),
        ("sac", {"env.id": "tests.probes:Unbounded"}, "agent.name: sac needs .* finite bounds"),
        ("ppo", {"env.id": "tests.probes:Unbounded", "agent.squash": True}, "agent.squash: "),
        ("sac", {"agent.entropy_coef": "automatic"}, "entropy_coef: expected auto or a number"),
        ("td3", {"agent": {"distribution": "categorical", "value_range": [1, 0]}}, "value_range"),
    ],
)
def test_what_cannot_work_is_refused_by_its_key(name, changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(config_for(name, {"env.kwargs.continuous": True, **changes}), progress=False)
