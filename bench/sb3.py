"""jaxrl's speed beside Stable-Baselines3's and SBX's, on a Gymnasium env with the same settings.

    python bench/sb3.py [CASE ...] [--peers sb3 sbx]     # needs the sb3 extra

Only training is timed. SBX is written in JAX, so its first steps, in which it compiles, are not.
"""

import argparse
import importlib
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
# The settings of RL Baselines3 Zoo, for a quarter of its budget.
SAC = {
    "env.id": "gymnasium:Pendulum-v1",
    "agent": {
        "name": "sac",
        "learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "actor_every_updates": 1,
        "warmup_env_steps": 100,
    },
    "stop.env_steps": 5000,
}
PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}
# One gradient step per 10 env steps: with the speed workloads' settings, and with CleanRL's.
CASES = {
    "ppo, 4 envs": PPO,
    "dqn, 10 envs": {**DQN, "collect.num_envs": 10, "network.hidden": [64, 64]},
    "dqn, 1 env": {**DQN, "collect.steps_per_env": 10},
    "sac, 256-256": SAC,
    "sac, 64-64": {**SAC, "network.hidden": [64, 64]},
}


def peer_for(config, library):
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(config.env.id.removeprefix("gymnasium:"), config.collect.num_envs, seed=0)
    sizes = {"net_arch": list(config.network.hidden)}
    return peer_on(env, config, "MlpPolicy", library, device="cpu", policy_kwargs=sizes)


def peer_on(env, config, policy, library="stable_baselines3", **options):
    """The agent of Stable-Baselines3 or of SBX, with the settings of the config's."""
    from stable_baselines3.common.logger import Logger

    agent = config.agent
    shared = {"learning_rate": agent.learning_rate, "seed": 0, **options}
    if agent.name == "ppo":
        own = {
            "max_grad_norm": agent.max_grad_norm,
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
            "tau": agent.target_tau,
        }
    if agent.name == "dqn":
        own["target_update_interval"] = agent.target_every_env_steps
        own |= {"max_grad_norm": agent.max_grad_norm, "exploration_fraction": 0.5}
    if agent.name == "td3":
        own["policy_delay"] = agent.actor_every_updates
    if library == "sbx" and agent.name == "dqn":  # it has one width of layers, and does not clip
        del own["max_grad_norm"]
    model = getattr(importlib.import_module(library), agent.name.upper())(
        policy, env, **shared, **own
    )
    model.set_logger(Logger(None, []))
    return model


def speed(side, name):
    from jaxrl.config.loading import load_config

    config = load_config(CASES[name])
    if side == "jaxrl":
        run, summary = common.train(config, {"evaluate.episodes": 0})
        seconds, final = summary["train_seconds"], run.summary[0]["train_return"]
    else:
        import torch

        if max(config.network.hidden) < 256:
            torch.set_num_threads(1)  # its faster setting for networks this small
        model = peer_for(config, PEERS[side])
        if side == "sbx":
            warmup = getattr(config.agent, "warmup_env_steps", 0)
            model.learn(warmup + 3 * config.steps_per_iteration)
        steps, began = config.stop.env_steps - model.num_timesteps, time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        seconds = (time.perf_counter() - began) * config.stop.env_steps / steps
        final = np.mean([episode["r"] for episode in model.ep_info_buffer])
    return [config.stop.env_steps / seconds, float(final)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="the start of a case's name")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(speed(*args.worker)))
    packages = [
        "jax",
        "gymnasium",
        "stable-baselines3",
        "torch",
        *["sbx-rl"] * ("sbx" in args.peers),
    ]
    print(f"{common.hardware()}; {common.versions(*packages)}")

    def row(name):
        runs = [
            [common.in_new_process(__file__, side, name) for side in ("jaxrl", *args.peers)]
            for _ in range(args.repeats)
        ]
        ours, *peers = map(max, zip(*runs, strict=True))
        cells = [f"{rate:,.0f} = {ours[0] / rate:.1f}x" for rate, _ in peers]
        returns = " / ".join(f"{final:.0f}" for _, final in (ours, *peers))
        return [name, f"{ours[0]:,.0f}", *cells, returns]

    names = [name for name in CASES if name.startswith(tuple(args.cases) or "")]
    common.print_table(["Case", "Steps/s", *args.peers, "Training return"], map(row, names))


if __name__ == "__main__":
    main()
