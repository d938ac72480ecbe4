"""`jaxrl tune`."""

import importlib.util
import shlex
import signal

import typer

from jaxrl.cli.arguments import ConfigArgument, OutFolder, Overrides
from jaxrl.cli.train import new_folder
from jaxrl.errors import ConfigError
from jaxrl.storage.folder import RunFolder


class _Terminated(BaseException):
    """SIGTERM, as KeyboardInterrupt is Ctrl-C."""


def _terminate(number: int, frame: object) -> None:
    raise _Terminated


def tune(config: ConfigArgument, overrides: Overrides = None, out: OutFolder = None) -> None:
    """Search tune.space for the best settings. The same command with the same DIR continues."""
    from jaxrl.config.loading import load_config

    loaded, folder = load_config(config, overrides), RunFolder(out or new_folder(config))
    if importlib.util.find_spec("optuna") is None:
        raise ConfigError(
            'tune needs Optuna. Install the extra: pip install ".[tune]" in a clone of jaxrl.'
        )

    from jaxrl.cli.tables import spread
    from jaxrl.config.values import label
    from jaxrl.tuning import search

    # Training listens for signals itself. Between its rounds the study is on disk, so just leave.
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        result = search.tune(loaded, folder)
    except _Terminated:
        result = search.Result({}, signal.SIGTERM)
    except KeyboardInterrupt:
        result = search.Result({}, signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    if result.signal:
        print(
            f"Interrupted. Continue with the same command and --out {shlex.quote(str(folder.path))}"
        )
        raise typer.Exit(128 + result.signal)
    summary, members = result.summary, result.summary["members"]
    returns = spread(
        [
            member["eval_return" if loaded.evaluate.episodes else "train_return"]
            for member in members
        ]
    )
    print("Trials: " + ", ".join(f"{count} {name}" for name, count in summary["trials"].items()))
    print(f"Best: trial {summary['best_trial']}, {label(summary['settings'])}")
    print(
        f"Return in the search: {summary['search_return']:.5g}; median on {len(members)} fresh "
        f"seeds: {returns}"
    )
    print(f"Train it with: jaxrl train {shlex.quote(str(folder.path / 'best.yaml'))}")
