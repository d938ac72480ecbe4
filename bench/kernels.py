"""Whether the kernels change learning: the final return over many seeds, with and without them.

python bench/kernels.py [PRESET] [KEY=VALUE ...]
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
    args, rows = parser.parse_args(), []
    for mode in ("off", "on"):
        run, summary = common.train(
            args.preset, [f"runtime.kernels={mode}", f"num_seeds={args.seeds}", *args.overrides]
        )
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
            ]
        )
    print(f"{summary['device_kind']}; {common.hardware()}; {common.versions('jax')}")
    common.print_table(["kernels", "mean training return, 95% interval", "seconds"], rows)
