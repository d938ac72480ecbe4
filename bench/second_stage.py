"""What a teacher, a curriculum and demonstrations gain over plain training, on 8 seeds each.

python bench/second_stage.py [teacher] [curriculum] [demonstrations] [--env FILE.py:Name]
"""

import argparse
import tempfile
from pathlib import Path

import common
import numpy as np

import jaxrl
from jaxrl.cli import main as command

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = {"seed": 100, "num_seeds": 8}


def decay(rate):
    return {"unit": "fraction", "linear": {0: rate, 1: 0}}


def row(name, run, mark):
    """The final return, and the env steps of each seed's first evaluation at the mark."""
    final = [member["eval_return"] for member in run.summary]
    met = run.metrics[run.metrics["eval_return"] >= mark].groupby("member")["env_steps"].min()
    steps = np.median([met.get(member["member"], np.inf) for member in run.summary])
    return [
        name,
        f"{run.summary[0]['env_steps']:,}",
        f"{np.median(final):.3g} ({min(final):.3g} to {max(final):.3g})",
        f"{mark:.3g}",
        f"{len(met)} of {len(final)}",
        f"{steps:,.0f}" if np.isfinite(steps) else "not reached",
    ]


def train(config, changes=None, **options):
    return jaxrl.train(config, changes, progress=False, **options)


def teacher(folder, env):
    ppo = {"name": "ppo", "gamma": 0.95, "entropy_coef": 0, "normalize_rewards": True}
    privileged = {
        "env.id": env,
        "agent": ppo | {"learning_rate": decay(2e-3)},
        "network.actor_inputs": ["privileged"],
        "collect": {"num_envs": 32, "steps_per_env": 50},
        "stop.env_steps": 800_000,
        "evaluate.episodes": 1000,
    }
    mark = 0.9 * train(privileged, out=folder / "teacher").summary[0]["eval_return"]
    student = SEEDS | {
        "env.id": env,
        "agent": ppo | {"learning_rate": decay(5e-3), "sequence_length": 50},
        "network": {"actor_inputs": ["state"], "critic_inputs": ["state"], "hidden": [32]},
        "network.core": "gru",
        "network.core_size": 32,
        "collect": {"num_envs": 16, "steps_per_env": 50},
        "evaluate": {"every_iterations": 10, "episodes": 128},
    }
    acts = {"unit": "fraction", "linear": {0: 1, 0.2: 0}}
    taught = {"teacher": {"policy": folder / "teacher", "own_weight": 0, "acts": acts}}
    run = train(student, taught | {"stop.env_steps": 160_000, "agent.initial_log_std": -1})
    yield row("Reach: a student of a teacher", run, mark)
    yield row("Reach: PPO from nothing", train(student, {"stop.env_steps": 800_000}), mark)
    jaxrl.export(run, folder / "student.onnx")  # this checks it in onnxruntime


def curriculum(folder, env):
    dock = SEEDS | {
        "env": {"id": f"{EXAMPLES}/reach.py:Dock", "log_info": ["success"]},
        "agent": {"name": "ppo", "learning_rate": decay(2e-3), "entropy_coef": 0},
        "collect": {"num_envs": 32, "steps_per_env": 50},
        "stop.env_steps": 320_000,
        "evaluate.every_iterations": 10,
    }
    staged = {
        "env.params.distance": {"unit": "level", "linear": {0: 0.5, 20: 11}},
        "curriculum": {"metric": "info_success_final", "above": 0.8, "every_iterations": 4},
    }
    yield row("Dock: PPO with a curriculum", train(dock, staged), 0.9)
    yield row("Dock: PPO", train(dock), 0.9)


def demonstrations(folder, env):
    train("ppo_cartpole", out=folder / "expert")
    try:
        command(["record", f"{folder}/expert", "--episodes=10", f"--out={folder}/expert.npz"])
    except SystemExit as end:
        assert not end.code
    short = SEEDS | {
        "stop.env_steps": 200_000,
        "evaluate": {"every_iterations": 500, "episodes": 20},
    }
    shown = {"source": folder / "expert.npz", "replay_share": 0.25, "weight": 1}
    yield row(
        "CartPole: DQN with 10 episodes",
        train("dqn_cartpole", short | {"demonstrations": shown}),
        475,
    )
    yield row("CartPole: DQN", train("dqn_cartpole", short), 475)


def main():
    parts = {part.__name__: part for part in (teacher, curriculum, demonstrations)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--env", default=f"{EXAMPLES}/reach.py:Reach", help="of the teacher")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part {min(unknown)}; choose from {', '.join(parts)}")
    print(f"{common.hardware()}; {common.versions('jax')}\n")
    header = ["Run", "Env steps", "Final return", "Mark", "Seeds that reach it", "Env steps to it"]
    with tempfile.TemporaryDirectory() as folder:
        rows = [x for name in args.parts or parts for x in parts[name](Path(folder), args.env)]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
