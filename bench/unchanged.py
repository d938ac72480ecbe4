"""Show that a change to jaxrl leaves its results as they were.

    python bench/unchanged.py record DIR      # before the change
    python bench/unchanged.py compare DIR     # after it

Short runs cover every agent, kind of env and path, with the compiler's usual settings. Their counts
must be equal, and their weights and logs equal within rounding.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import jaxrl

TOLERANCE = 1e-3  # of an array's difference, relative to its norm
SMALL = {"network.hidden": [16, 16], "evaluate.episodes": 4, "log.every_iterations": 2}
EPOCHS = {"collect": {"num_envs": 4, "steps_per_env": 16}, "stop.env_steps": 300}
REPLAY = {
    "agent": {"warmup_env_steps": 20, "batch_size": 16, "replay_capacity": 120},
    "agent.env_steps_per_update": 3,
    "agent.target_every_env_steps": 10,
    "collect": {"num_envs": 4},
    "stop.env_steps": 202,
}
NORMALISED = {"agent.normalize_observations": True, "agent.normalize_rewards": True}
GRU = {"network.core": "gru", "network.core_size": 8, "agent.sequence_length": 4}
PBT = {"pbt": {"every_iterations": 2, "space": {"agent.gamma": {"low": 0.5, "high": 0.99}}}}
VECTOR = {"env.kwargs": {"id": "CartPole-v1"}, "num_seeds": 2}
EPISODES = {"collect.episodes_per_env": 1, "env.max_episode_steps": 20, "stop.iterations": 4}
KERNELS = {"runtime.kernels": "on"}
# name: the env, the agent, further keys, and whether the run goes through `jaxrl.make`.
RUNS = {
    "ppo": ("CartPole-v1", "ppo", EPOCHS | PBT | {"num_seeds": 4}, False),
    "ppo-box-shards": ("Pendulum-v1", "ppo", EPOCHS | NORMALISED | {"runtime.env_shards": 2}, 0),
    "ppo-episodes-gru": ("CartPole-v1", "ppo", EPISODES | GRU, False),
    "pqn-image": ("Breakout-MinAtar", "pqn", EPOCHS, False),
    "dqn": ("CartPole-v1", "dqn", REPLAY | {"num_seeds": 3, "stop.episodes": 6}, False),
    "dqn-gru": ("Catch-bsuite", "dqn", REPLAY | GRU | {"agent.prioritized": True}, False),
    "sac": ("Pendulum-v1", "sac", REPLAY | {"agent.n_step": 2}, False),
    "td3-python": ("gymnasium:Pendulum-v1", "td3", REPLAY, False),
    "ppo-python": ("gymnasium:CartPole-v1", "ppo", EPOCHS | {"num_seeds": 2}, False),
    "dqn-vector": ("gymnasium:make_vec", "dqn", REPLAY | VECTOR, False),
    "ppo-kernels": ("CartPole-v1", "ppo", EPOCHS | KERNELS, False),
    "dqn-kernels": ("CartPole-v1", "dqn", REPLAY | KERNELS | {"stop.episodes": 6}, False),
    "ppo-make": ("CartPole-v1", "ppo", EPOCHS, True),
    "dqn-make": ("CartPole-v1", "dqn", REPLAY, True),
}


def results(env, agent, keys, by_make):
    """A run's weights and each column of its log."""
    config, keys = {"env": {"id": env}, "agent": {"name": agent}}, SMALL | keys
    if by_make:
        state, metrics = jaxrl.make(config, keys).train(jax.random.key(0))
        return {**metrics, "weights": state.training.learner.weights.flat}
    run = jaxrl.train(config, keys, progress=False)
    params = [run.policy(member).params for member in range(len(run.summary))]
    return dict(run.metrics.drop(columns="seconds")) | {
        "weights": np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)]),
        "final_return": [member["eval_return"] for member in run.summary],
    }


def difference(old, new):
    """The norm of the difference, relative to that of `old`. Counts allow none."""
    if old.shape != new.shape or (np.isnan(old) != np.isnan(new)).any():
        return np.inf
    if old.dtype.kind in "ib":
        return np.inf if (old != new).any() else 0.0
    old, new = np.nan_to_num(np.float64([old, new]))
    return np.linalg.norm(new - old) / max(np.linalg.norm(old), 1e-3)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(RUNS))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    changed = []
    for name in args.runs or RUNS:
        new = {key: np.asarray(x) for key, x in results(*RUNS[name]).items()}
        if args.action == "record":
            np.savez(args.folder / name, **new)
            continue
        old = dict(np.load(args.folder / f"{name}.npz"))
        found = {k: difference(old[k], new[k]) if k in new else np.inf for k in old}
        worst = max(found, key=found.get)
        print(f"{name}: {f'{worst} differs by {found[worst]:.1g}' if found[worst] else 'equal'}")
        changed += [name] * bool(found[worst] > TOLERANCE)
    raise SystemExit(f"Changed: {', '.join(changed)}" if changed else 0)


if __name__ == "__main__":
    main()
