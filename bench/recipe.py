"""What each option of SAC's recipe is worth, by leaving out one at a time.

python bench/recipe.py [cheetah] [mountaincar] [--seeds N] [--steps N]

HalfCheetah needs MuJoCo. Its runs are `sac_halfcheetah_fast` at half the width, with under a third
of the steps and of the warm-up, so that a CPU can make them. The seconds are for all seeds.
"""

import argparse

import common
from scores import FIRST_SEED

from jaxrl.results.report.statistics import summarize

SMALL = {
    "extends": "sac_halfcheetah_fast",
    "agent.warmup_env_steps": 2500,
    "network.kwargs": {"width": 32, "critic_width": 64},
}
MLP = {"network.torso": "mlp", "network.kwargs": {}, "network.hidden": [128, 128]}
SCALAR = {"agent.distribution": None}
UNSCALED = SCALAR | {"agent.normalize_rewards": False}
CHEETAH = {
    "The recipe": {},
    "Layer norm in place of batch norm": {"network.kwargs.norm": "layer"},
    "An MLP of 128-128 in place of the residual torso": MLP,
    "Without `distribution`": SCALAR,
    "Without `distribution` and `normalize_rewards`": UNSCALED,
}
MOUNTAINCAR = {
    "SAC": {},
    "With `hold_noise_steps: 16`": {"agent.hold_noise_steps": 16},
}
PLAIN_SAC = {
    "env": {"id": "MountainCarContinuous-v0"},
    "agent": {"name": "sac", "env_steps_per_update": 8, "batch_size": 128},
    "network": {"hidden": [64, 64]},
    "collect": {"num_envs": 8},
}
# name: the config, its variants, and the seeds and env steps.
STUDIES = {
    "cheetah": (SMALL, CHEETAH, 3, 30_000),
    "mountaincar": (PLAIN_SAC, MOUNTAINCAR, 8, 100_000),
}


def rows(study, seeds, steps):
    config, variants, usual_seeds, usual_steps = STUDIES[study]
    seeds, steps = seeds or usual_seeds, steps or usual_steps
    size = {"seed": FIRST_SEED, "num_seeds": seeds, "stop.env_steps": steps}
    for label, changes in variants.items():
        run, summary = common.train(config, size | changes)
        returns = [member["eval_return"] for member in run.summary]
        each = ", ".join(f"{value:.0f}" for value in returns)
        seconds = f"{summary['train_seconds']:.0f}"
        yield [study, label, summarize(returns), each, f"{seeds} x {steps:,}", seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"no study {min(unknown)}")
    print(f"{common.hardware()}; {common.versions('jax')}")
    header = ["study", "variant", "return", "by seed", "seeds x env steps", "seconds"]
    studies = args.studies or STUDIES
    common.print_table(header, (r for s in studies for r in rows(s, args.seeds, args.steps)))
