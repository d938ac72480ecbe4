"""TensorBoard and Weights & Biases, beside the CSV. A sink that fails is dropped with a warning."""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxrl.config.schema import Config
from jaxrl.config.secrets import from_environment, masked, masked_message
from jaxrl.config.sweeps import resolved_data
from jaxrl.storage.table import Rows

_MOST_MEMBERS = 32  # above this, a series is the mean over a setting's seeds


class Sink(Protocol):
    def write(self, series: str, env_steps: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, config: Config, folder: Path) -> None:
        import tensorboardX

        self.writer = tensorboardX.SummaryWriter(str(folder / "tensorboard"), flush_secs=10)

    def write(self, series: str, env_steps: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{name}/{series}", value, env_steps)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """Logs into the caller's own W&B run, if one is open and fits the config, or else a new one."""

    def __init__(self, config: Config, folder: Path) -> None:
        import wandb

        chosen = {
            key: from_environment(value, f"log.wandb.{key}")
            for key, value in config.log.wandb or ()
            if value is not None
        }
        callers: Any = wandb.run
        self.borrowed = callers is not None and all(
            getattr(callers.settings, key) == value for key, value in chosen.items()
        )
        if self.borrowed:
            self.run = callers
        else:
            options = _wandb_defaults(folder, chosen.get("mode")) | chosen
            if callers is not None:  # beside the caller's, which a plain init would finish
                options |= {"reinit": "create_new", "id": _wandb_id(folder)}
            quiet = _unless_set({"console": "off", "silent": True})
            data = resolved_data(config)
            with _masked_command_line(data):
                self.run = wandb.init(
                    **options, config=masked(data), settings=wandb.Settings(**quiet)
                )
        self.known: set[str] = set()

    def write(self, series: str, env_steps: int, values: dict[str, float]) -> None:
        if series not in self.known:
            self.run.define_metric(f"{series}/*", step_metric=f"{series}/env_steps")
            self.known.add(series)
        self.run.log({f"{series}/{name}": value for name, value in values.items()})

    def close(self) -> None:
        if not self.borrowed:
            self.run.finish()


@contextlib.contextmanager
def _masked_command_line(data: dict[str, Any]) -> Iterator[None]:
    """W&B records `sys.argv`, where an override can hold a credential of the config's `data`."""
    words = sys.argv
    sys.argv = masked([masked_message(word, data) for word in words])
    try:
        yield
    finally:
        sys.argv = words


def _wandb_id(folder: Path) -> str:
    """Return one id for each run folder, so that a resumed run continues its page."""
    started = (folder / "run.json").stat().st_mtime_ns
    return f"{zlib.crc32(os.fsencode(f'{folder}{started}')):08x}"


def _wandb_defaults(folder: Path, mode: str | None) -> dict[str, Any]:
    online = (mode or os.environ.get("WANDB_MODE") or "online") == "online"
    options = {"project": "jaxrl", "id": _wandb_id(folder), "name": folder.name, "dir": str(folder)}
    return _unless_set(options | ({"resume": "allow"} if online else {}))


def _unless_set(options: dict[str, Any]) -> dict[str, Any]:
    """An argument of `wandb.init` would beat the user's variable, such as `WANDB_PROJECT`."""
    return {
        name: value
        for name, value in options.items()
        if not os.environ.get("WANDB_RUN_ID" if name == "id" else f"WANDB_{name.upper()}")
    }


SINKS: dict[str, Callable[[Config, Path], Sink]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}


class Sinks:
    def __init__(
        self, config: Config, members: int, folder: Path | None, warn: Callable[[str], None]
    ) -> None:
        self.warn = warn
        self.seeds = 1 if members <= _MOST_MEMBERS else config.num_seeds
        self.open: dict[str, Sink] = {}
        for name in (name for name in SINKS if getattr(config.log, name)):
            if folder is None:
                warn(f"log.{name} is ignored, because the run has no folder. Pass out=.")
                continue
            try:
                self.open[name] = SINKS[name](config, folder)
            except ImportError:
                warn(
                    f"log.{name} is ignored, because its package is missing. Install jaxrl's "
                    f"{name} extra."
                )
            except Exception as error:
                self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        with contextlib.suppress(Exception):
            self.open.pop(name).close()
        self.warn(
            f"log.{name} failed and is off for the rest of this run: {error}. Training and "
            "metrics.csv go on."
        )

    def _series(self, rows: Rows) -> Iterator[tuple[str, int, dict[str, float]]]:
        point = rows["member"] // self.seeds
        for number in np.unique(point):
            columns = {name: x[point == number] for name, x in rows.items() if name != "member"}
            values = {
                name: float(x[x == x].mean()) for name, x in columns.items() if (x == x).any()
            }
            yield (
                f"{'member' if self.seeds == 1 else 'setting'}_{number}",
                int(values["env_steps"]),
                values,
            )

    def write(self, rows: Rows) -> None:
        for name, sink in list(self.open.items()):
            try:
                for series in self._series(rows):
                    sink.write(*series)
            except Exception as error:
                self._drop(name, error)

    def close(self) -> None:
        for name, sink in list(self.open.items()):
            try:
                sink.close()
            except Exception as error:
                self._drop(name, error)
