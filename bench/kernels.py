"""Whether the kernels change learning: the final return over many seeds, with and without them.

python bench/kernels.py [PRESET] [KEY=VALUE ...] [--seeds 256] [--twice]
"""

import argparse

import common
import numpy as np

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("preset", nargs="?", default="ppo_cartpole")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=256)
    parser.add_argument("--twice", action="store_true", help="see whether each run repeats exactly")
    args, rows = parser.parse_intermixed_args(), []
    for mode in ("off", "on"):
        overrides = [f"runtime.kernels={mode}", f"num_seeds={args.seeds}", *args.overrides]
        run, summary = common.train(args.preset, overrides)
        repeats = "not tried"
        if args.twice:
            logs = [
                r.metrics.drop(columns="seconds")
                for r in (run, common.train(args.preset, overrides)[0])
            ]
            repeats = "yes" if logs[0].equals(logs[1]) else "NO"
        returns = np.array([member["train_return"] for member in run.summary])
        half = 1.96 * returns.std(ddof=1) / np.sqrt(len(returns))
        fused = [
            stage
            for stage, path in summary["groups"][0]["kernels"].items()
            if path["path"] == "kernel"
        ]
        rows.append(
            [
                ", ".join(fused) or "none",
                f"{returns.mean():.2f} ± {half:.2f}",
                f"{summary['train_seconds']:.1f}",
                repeats,
            ]
        )
    print(f"{summary['device_kind']}; {common.hardware()}; {common.versions('jax')}")
    common.print_table(
        ["kernels", "mean training return, 95% interval", "seconds", "repeats"], rows
    )
