"""`jaxrl tune`, which searches for hyperparameters."""

import importlib.util
import shlex

import typer

from jaxrl.cli.arguments import ConfigArgument, OutFolder, Overrides
from jaxrl.cli.train import new_folder
from jaxrl.errors import ConfigError
from jaxrl.storage.folder import RunFolder


def tune(config: ConfigArgument, overrides: Overrides = None, out: OutFolder = None) -> None:
    """Search tune.space for the best settings. The same command with the same DIR continues."""
    from jaxrl.plan.loading import load_to_run

    loaded = load_to_run(config, overrides, join=False)
    folder = RunFolder(out or new_folder(config))
    if importlib.util.find_spec("optuna") is None:
        raise ConfigError(
            'tune needs Optuna. Install the extra: pip install ".[tune]" in a clone of jaxrl.'
        )

    from jaxrl.config.values import label
    from jaxrl.display import rounded
    from jaxrl.results.report.statistics import summarize
    from jaxrl.tuning import search

    result = search.tune(loaded, folder)
    if result.signal:
        print(
            f"Interrupted. Continue with the same command and --out {shlex.quote(str(folder.path))}"
        )
        raise typer.Exit(128 + result.signal)
    summary, members = result.summary, result.summary["members"]
    returns = summarize(
        [
            member["eval_return" if loaded.evaluate.episodes else "train_return"]
            for member in members
        ]
    )
    print("Trials: " + ", ".join(f"{count} {name}" for name, count in summary["trials"].items()))
    print(f"Best: trial {summary['best_trial']}, {label(summary['settings'])}")
    print(
        f"Return in the search: {rounded(summary['search_return'], 5)}; interquartile mean on "
        f"{len(members)} fresh seeds: {returns}"
    )
    if loaded.evaluate.test_env:
        tested = summarize([member["test_return"] for member in members])
        print(f"Their test_return, on which nothing was chosen: {tested}")
    print(f"Train it with: jaxrl train {shlex.quote(str(folder.path / 'best.yaml'))}")
