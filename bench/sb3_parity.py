"""jaxrl's updates beside Stable-Baselines3's, from the same weights, batches and noise.

python bench/sb3_parity.py     # needs the sb3 extra

PPO and DQN make one update. SAC and TD3 make four, each followed by a target update.
"""

import sys
from unittest import mock

import common
import jax
import numpy as np
import torch
from sb3 import DQN, PPO, SAC, peer_for
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from jaxrl.config.loading import load_config
from jaxrl.config.values import values_of
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.core.types import Rollout
from jaxrl.learn.build import make_actor, make_regime
from jaxrl.learn.planner import Backend

STEPS, ENVS = 128, 4
FOUR = {"warmup_env_steps": 0, "env_steps_per_update": 128, "target_every_env_steps": 128}
# With its usual epsilon, Adam makes a full step of a gradient that is only a rounding error.
FOUR["adam_epsilon"] = 1e-4
CASES = {
    "ppo": (PPO, {"epochs": 1, "num_minibatches": 1}),
    "dqn": (DQN, {"warmup_env_steps": 0, "env_steps_per_update": 512}),
    "sac": (SAC, FOUR),
    "td3": (SAC, FOUR | {"name": "td3"}),
}


def flat_of(name, model):
    """Its weights in the order of jaxrl's flat vector."""
    policy, rest = model.policy, []
    if name == "dqn":
        layers = list(policy.q_net.q_net[::2])
    elif name == "ppo":
        nets = policy.mlp_extractor
        layers = [*nets.policy_net[::2], policy.action_net, *nets.value_net[::2], policy.value_net]
    else:
        actor, critics = policy.actor, [x for net in policy.critic.q_networks for x in net[::2]]
        if name == "sac":
            layers = [*actor.latent_pi[::2], actor.log_std, actor.mu, *critics]
            rest = [model.log_ent_coef]
        else:
            layers = [*actor.mu[::2], *critics]
    parts = [x for layer in layers for x in (layer.bias, layer.weight.T)]
    return np.concatenate([x.detach().numpy().ravel() for x in (*parts, *rest)])


def made_up_rollout(random, spec):
    shape = (STEPS, ENVS)
    obs = np.float32(random.normal(size=(STEPS + 1, ENVS, *spec.observation.shape)))
    done, no = random.random(shape) < 0.05, np.zeros(shape, bool)
    if isinstance(spec.action, Box):
        action = np.float32(random.uniform(-1, 1, (*shape, 1)))
    else:
        action = random.integers(2, size=(*shape, 1), dtype=np.int32)
    reward, carry = np.float32(random.normal(size=shape)), np.zeros((*shape, 0), np.float32)
    return Rollout(obs[:-1], np.roll(done, 1, 0), carry, action, reward, done, no, obs[1:], ~no)


def train_on_rollout(model, rollout):
    with torch.no_grad():
        for t in range(STEPS):
            obs, action = rollout.obs[t], rollout.action[t]
            value, log_prob, _ = model.policy.evaluate_actions(
                *map(torch.tensor, (obs, action[:, 0]))
            )
            model.rollout_buffer.add(
                obs, action, rollout.reward[t], rollout.first[t], value, log_prob
            )
        last = model.policy.predict_values(torch.tensor(rollout.next_obs[-1]))
        model.rollout_buffer.compute_returns_and_advantage(last, rollout.terminated[-1])
    model.train()


def train_on_draws(model, rollout, minibatches, noise):
    """Train on the draws that jaxrl made, with `noise` for every standard normal draw."""
    indices = [
        np.reshape(x, (-1, len(noise))) for x in (minibatches.time_index, minibatches.env_index)
    ]
    ends, reward = np.float32(rollout.terminated)[..., None], rollout.reward[..., None]
    columns = rollout.obs, rollout.action, rollout.next_obs, ends, reward
    draws = [
        ReplayBufferSamples(*(torch.tensor(x[at]) for x in columns))
        for at in zip(*indices, strict=True)
    ]
    model.replay_buffer.sample, noise = mock.Mock(side_effect=draws), torch.tensor(noise)
    with (
        mock.patch("torch.distributions.normal._standard_normal", return_value=noise),
        mock.patch("torch.Tensor.normal_", lambda _, mean, std: mean + std * noise),
    ):
        model.train(len(draws), len(noise))


def parity(name):
    base, keys = CASES[name]
    config = load_config(
        base, {"agent": keys, "collect": {"num_envs": ENVS, "steps_per_env": STEPS}}
    )
    spec = EnvSpec(Box((4,)), Discrete((2,), (0,)))
    spec = EnvSpec(Box((3,)), Box((1,), rescaled=True)) if base is SAC else spec
    model, random = peer_for(config), np.random.default_rng(0)
    rollout, actor = made_up_rollout(random, spec), make_actor(config, spec)
    noise = np.float32(random.normal(size=(getattr(config.agent, "batch_size", 1), 1)))
    regime, key = make_regime(config, actor, Backend("cpu", 1)), jax.random.key(0)
    actor.agent.noise = lambda key, shape: noise.reshape(*shape, 1)
    settings = {
        k: np.float32(np.inf if v is None else values_of(v)[0]) for k, v in config.settings.items()
    }
    if base is SAC:
        learned = [model.ent_coef_optimizer] if name == "sac" else []
        for optimizer in (model.actor.optimizer, model.critic.optimizer, *learned):
            optimizer.param_groups[0]["eps"] = config.agent.adam_epsilon
    before = flat_of(name, model)
    learner = regime.init(key, actor.init(key)._replace(flat=before), settings)
    with jax.default_matmul_precision("highest"):
        learner, _, report = jax.jit(regime.learn, static_argnums=5)(
            key, learner, regime.init_memory(rollout), rollout, settings, 1
        )
    if name == "ppo":
        train_on_rollout(model, rollout)
    else:
        train_on_draws(model, rollout, report.minibatches, noise)
    after = flat_of(name, model)
    moved, error = np.abs(after - before).max(), np.abs(after - learner.weights.flat).max()
    return [name, f"{moved:.1e}", f"{error:.1e}", "yes" if error < moved / 100 else "NO"]


if __name__ == "__main__":
    print(f"{common.hardware()}; {common.versions('jax', 'stable-baselines3', 'torch')}")
    rows = [parity(name) for name in sys.argv[1:] or CASES]
    common.print_table(["agent", "largest step", "largest difference", "within 1%"], rows)
    sys.exit(any(row[-1] == "NO" for row in rows))
