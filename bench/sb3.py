"""jaxrl beside Stable-Baselines3: one update from the same weights and batch, then speed.

    python bench/sb3.py [parity|speed]     # needs the sb3 extra

The speed test steps Gymnasium's CartPole in this process, with the same settings on both sides.
"""

import argparse
import json
import time

import common
import numpy as np

PPO = {
    "env.id": "gymnasium:CartPole-v1",
    "agent": {"name": "ppo", "learning_rate": 2.5e-4, "clip_value": False},
    "stop.env_steps": 102_400,
}
DQN = {
    "env.id": "gymnasium:CartPole-v1",
    "agent": {
        "name": "dqn",
        "learning_rate": 1e-3,
        "loss": "huber",
        "max_grad_norm": 10,
        "warmup_env_steps": 1000,
    },
    "stop.env_steps": 100_000,
}
# One gradient step per 10 env steps: with the speed workloads' settings, and with CleanRL's.
CASES = {
    "ppo, 4 envs": PPO,
    "dqn, 10 envs": {**DQN, "collect.num_envs": 10, "network.hidden": [64, 64]},
    "dqn, 1 env": {**DQN, "collect.steps_per_env": 10},
}


def peer_for(config):
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger

    agent, hidden = config.agent, list(config.network.hidden)
    env = make_vec_env("CartPole-v1", config.collect.num_envs, seed=0)
    shared = {
        "learning_rate": agent.learning_rate,
        "max_grad_norm": agent.max_grad_norm,
        "seed": 0,
        "device": "cpu",
        "policy_kwargs": {"net_arch": hidden},
    }
    if agent.name == "ppo":
        own = {
            "n_steps": config.collect.steps_per_env,
            "batch_size": config.steps_per_iteration // agent.num_minibatches,
            "n_epochs": agent.epochs,
            "ent_coef": agent.entropy_coef,
            "vf_coef": agent.value_coef / 2,  # jaxrl's value loss is half the squared error
        }
    else:
        own = {
            "buffer_size": agent.replay_capacity,
            "learning_starts": agent.warmup_env_steps,
            "batch_size": agent.batch_size,
            "train_freq": config.collect.steps_per_env,
            "target_update_interval": agent.target_every_env_steps,
            "exploration_fraction": 0.5,
        }
    model = getattr(sb3, agent.name.upper())("MlpPolicy", env, **shared, **own)
    model.set_logger(Logger(None, []))
    return model


def flat_of(model):
    """Its weights in the order of jaxrl's flat vector."""
    policy = model.policy
    if hasattr(policy, "q_net"):
        layers = list(policy.q_net.q_net[::2])
    else:
        nets = policy.mlp_extractor
        layers = [*nets.policy_net[::2], policy.action_net, *nets.value_net[::2], policy.value_net]
    return np.concatenate(
        [x.detach().numpy().ravel() for layer in layers for x in (layer.bias, layer.weight.T)]
    )


def parity(name):
    import jax
    import torch

    from jaxrl.build.agents import make_actor, make_regime
    from jaxrl.build.regimes.planner import Backend
    from jaxrl.config.loading import load_config
    from jaxrl.config.values import values_of
    from jaxrl.core.spaces import Box, Discrete, EnvSpec
    from jaxrl.core.types import Rollout

    one_update = {
        "ppo": {"epochs": 1, "num_minibatches": 1},
        "dqn": {"warmup_env_steps": 0, "env_steps_per_update": 512},
    }
    config = load_config(
        {"ppo": PPO, "dqn": DQN}[name],
        {"agent": one_update[name], "collect": {"num_envs": 4, "steps_per_env": 128}},
    )
    model, random, shape = peer_for(config), np.random.default_rng(0), (128, 4)
    obs, done = np.float32(random.normal(size=(129, 4, 4))), random.random(shape) < 0.05
    action, reward, no = (
        random.integers(2, size=(*shape, 1), dtype=np.int32),
        np.float32(random.normal(size=shape)),
        np.zeros(shape, bool),
    )
    rollout = Rollout(
        obs[:-1],
        np.roll(done, 1, 0),
        np.zeros((*shape, 0), np.float32),
        action,
        reward,
        done,
        no,
        obs[1:],
        ~no,
    )

    agent = make_regime(
        config, make_actor(config, EnvSpec(Box((4,)), Discrete((2,), (0,)))), Backend("cpu", 1)
    )
    key, before = jax.random.key(0), flat_of(model)
    settings = {
        k: np.float32(np.inf if v is None else values_of(v)[0]) for k, v in config.settings.items()
    }
    learner = agent.init(key, agent.actor.init(key)._replace(flat=before), settings)
    with jax.default_matmul_precision("highest"):
        learner, _, report = jax.jit(agent.learn, static_argnums=5)(
            key, learner, agent.init_memory(rollout), rollout, settings, 1
        )

    if name == "ppo":
        with torch.no_grad():
            for t in range(128):
                value, log_prob, _ = model.policy.evaluate_actions(
                    torch.tensor(obs[t]), torch.tensor(action[t, :, 0])
                )
                model.rollout_buffer.add(
                    obs[t], action[t], reward[t], rollout.first[t], value, log_prob
                )
            model.rollout_buffer.compute_returns_and_advantage(
                model.policy.predict_values(torch.tensor(obs[-1])), done[-1]
            )
        model.train()
    else:
        from stable_baselines3.common.type_aliases import ReplayBufferSamples

        at = tuple(
            np.ravel(x) for x in (report.minibatches.time_index, report.minibatches.env_index)
        )
        columns = (
            obs[at],
            action[at],
            obs[1:][at],
            np.float32(done[at])[:, None],
            reward[at][:, None],
        )
        model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(
            *map(torch.tensor, columns)
        )
        model.train(1, config.agent.batch_size)
    moved, error = (
        np.abs(flat_of(model) - before).max(),
        np.abs(flat_of(model) - learner.weights.flat).max(),
    )
    return [name, f"{moved:.1e}", f"{error:.1e}", "yes" if error < 1e-5 < moved else "NO"]


def speed(side, name):
    from jaxrl.config.loading import load_config

    config = load_config(CASES[name])
    if side == "jaxrl":
        run, summary = common.train(config, {"evaluate.episodes": 0})
        seconds, final = summary["train_seconds"], run.summary[0]["train_return"]
    else:
        import torch

        torch.set_num_threads(1)  # its faster setting for networks this small
        model, began = peer_for(config), time.perf_counter()
        model.learn(config.stop.env_steps)
        seconds, final = (
            time.perf_counter() - began,
            np.mean([e["r"] for e in model.ep_info_buffer]),
        )
    return [config.stop.env_steps / seconds, float(final)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", nargs="?", choices=["parity", "speed"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(speed(*args.worker)))
    print(
        f"{common.hardware()}; {common.versions('jax', 'stable-baselines3', 'torch', 'gymnasium')}"
    )
    if args.what != "speed":
        common.print_table(
            ["agent", "largest step", "largest difference", "within 1e-5"],
            [parity(name) for name in ("ppo", "dqn")],
        )
    if args.what != "parity":
        rows = []
        for name in CASES:
            runs = [
                [common.in_new_process(__file__, side, name) for side in ("jaxrl", "sb3")]
                for _ in range(args.repeats)
            ]
            ours, theirs = map(max, zip(*runs, strict=True))
            rows.append(
                [
                    name,
                    f"{ours[0]:,.0f}",
                    f"{theirs[0]:,.0f}",
                    f"{ours[0] / theirs[0]:.1f}",
                    common.ratio_range([side[0] for side in pair] for pair in runs),
                    f"{ours[1]:.0f} / {theirs[1]:.0f}",
                ]
            )
        common.print_table(
            ["agent", "jaxrl steps/s", "SB3 steps/s", "ratio", "by repeat", "training return"], rows
        )


if __name__ == "__main__":
    main()
