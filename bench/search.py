"""What the population buys a search.

python bench/search.py tune   # examples/tune_acrobot.yaml, then its trials one at a time
python bench/search.py pbt    # examples/pbt_acrobot.yaml beside random search
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import common

from jaxrl.config.loading import load_config
from jaxrl.results.report.statistics import summarize

EXAMPLES = Path(__file__).parents[1] / "examples"


def tune():
    import optuna

    import jaxrl
    from jaxrl.storage.folder import RunFolder
    from jaxrl.tuning import search
    from jaxrl.tuning.space import SearchSpace

    config = load_config(EXAMPLES / "tune_acrobot.yaml")
    with tempfile.TemporaryDirectory() as folder:
        result = search.tune(config, RunFolder(folder)).summary
        trials = optuna.load_study(
            study_name="jaxrl", storage=f"sqlite:///{folder}/study.db"
        ).trials
    start = jaxrl.train(config, {"num_seeds": 8})
    print(f"{result['trials']}, {result['compiles']} compile; best {result['settings']}")
    for name, members in (("start", start.summary), ("winner on fresh seeds", result["members"])):
        print(f"{name}: {summarize([member['eval_return'] for member in members])}")

    space, began = SearchSpace(config), time.perf_counter()
    for trial in trials:
        for rung in range(max(1, len(trial.intermediate_values))):
            changes = {
                **space.settings(trial.params),
                **space.budget(rung),
                "num_seeds": config.tune.seeds,
            }
            jaxrl.train(config, changes, progress=False)
    seconds = {
        "as populations": result["search_seconds"],
        "one at a time": time.perf_counter() - began,
    }
    common.print_table(
        ["trials", "seconds", "per minute"],
        [[k, f"{s:.0f}", f"{60 * len(trials) / s:.1f}"] for k, s in seconds.items()],
    )


def pbt(repeats):
    """Random search is the same run, from the same points, with no selection."""
    import jaxrl

    rows = []
    for name, changes in (
        ("population-based training", {}),
        ("random search", {"pbt.every_iterations": 10**9}),
    ):
        runs = [
            jaxrl.train(EXAMPLES / "pbt_acrobot.yaml", {**changes, "seed": 100 * i})
            for i in range(repeats)
        ]
        # The member is chosen by its training return, and judged by its evaluation.
        chosen = [max(run.summary, key=lambda m: m["train_return"])["eval_return"] for run in runs]
        middle = [statistics.median(m["eval_return"] for m in run.summary) for run in runs]
        rows.append([name, *(", ".join(f"{x:.1f}" for x in values) for values in (chosen, middle))])
    common.print_table(["method", "best member, per repeat", "median member, per repeat"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["tune", "pbt"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{common.hardware()}; {common.versions('jax', 'optuna')}")
    tune() if args.what == "tune" else pbt(args.repeats)
