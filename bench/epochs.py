"""The epochs study: each setting of the preset `ppo_epochs_study`, timed on its own.

python bench/epochs.py [--seeds 8] [--out docs/images/epochs.png] [KEY=VALUE ...]
python bench/epochs.py --cap     # what 5 epochs cost under a cap of 30
"""

import argparse
import time
from pathlib import Path

import common

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.results.report import plots
from jaxrl.results.report.layout import Panel
from jaxrl.results.report.series import Series
from jaxrl.results.report.statistics import summarize


def name_of(epochs):
    if not isinstance(epochs, dict):
        return f"{epochs} epochs"
    kind = "step" if "step" in epochs else "linear"
    return f"{kind}: " + ", ".join(f"{value} at {at}" for at, value in epochs[kind].items())


def study(seeds, out, overrides):
    config, series, rows = load_config("ppo_epochs_study", overrides), [], []
    for epochs in config.sweep["agent.epochs"]:
        run, summary = common.train(config, {"agent.epochs": epochs, "num_seeds": seeds})
        series.append(Series(name_of(epochs), run.summary, run.metrics))
        early = run.metrics.query("80 < iteration <= 100").groupby("member").train_return.mean()
        final = [
            summarize([member[key] for member in run.summary])
            for key in ("train_return", "eval_return")
        ]
        rows.append(
            [series[-1].name, f"{summary['train_seconds']:.0f}", summarize(early.tolist()), *final]
        )
    common.print_table(
        ["setting", "seconds", "return at 100", "final return", "greedy return"], rows
    )
    panels = [
        [Panel("train_return", "iterations"), Panel("train_return", "seconds")],
        [Panel("epochs_run", "iterations"), Panel("approx_kl", "iterations")],
    ]
    out.write_bytes(plots.figure(series, panels, out.suffix[1:]))


def cap():
    """The two take turns, and each one's fastest stretch of 20 iterations counts."""
    import jax

    settings = {
        "constant 5": 5,
        "5 under a cap of 30": {"unit": "iterations", "step": {0: 5, 10**6: 30}},
    }
    loops, best = {}, dict.fromkeys(settings, float("inf"))
    for name, epochs in settings.items():
        trainer = jaxrl.Trainer("ppo_cartpole", {"agent.epochs": epochs, "num_seeds": 4})
        loop = jax.jit(
            lambda state, t=trainer: jax.lax.scan(lambda s, _: t.step(s), state, length=20)
        )
        loops[name] = (loop, trainer.init())
    for _ in range(15):
        for name, (loop, state) in loops.items():
            began = time.perf_counter()
            _, metrics = jax.block_until_ready(loop(state))
            best[name] = min(best[name], time.perf_counter() - began)
            assert (metrics["epochs_run"] == 5).all()
    common.print_table(
        ["epochs", "ms per iteration", "ratio"],
        [[name, f"{50 * t:.2f}", f"{t / best['constant 5']:.3f}"] for name, t in best.items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("epochs.png"))
    parser.add_argument("--cap", action="store_true")
    args = parser.parse_args()
    print(f"{common.hardware()}; {common.versions('jax')}")
    cap() if args.cap else study(args.seeds, args.out, args.overrides)
