"""The run folder's layout and its lock. `docs/run-folder.md` describes the format."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrl.errors import ConfigError
from jaxrl.storage.files import writing
from jaxrl.storage.paths import refuse_url


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.config = self.path / "config.yaml"
        self.config_lock = self.path / "config.lock.yaml"  # the config as jaxrl last wrote it
        self.layout = self.path / "run.json"
        self.code = self.path / "code.json"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        if not self.holds_run:
            refuse_url(path)

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> RunFolder:
        folder = cls(path)
        if os.path.isfile(folder.path / "tune.json"):
            winner = next((str(run) for run in folder.path.glob("trial-*")), "none yet")
            raise ConfigError(f"{path} holds a study, not a run. Give its winner's run: {winner}.")
        if not folder.holds_run:
            cause = "holds no jaxrl run" if os.path.exists(folder.path) else "does not exist"
            raise ConfigError(f"{path} {cause}. Give the folder that `jaxrl train` wrote.")
        return folder

    @property
    def holds_run(self) -> bool:
        return os.path.isfile(self.layout) and os.path.isfile(self.config)

    @property
    def has_checkpoint(self) -> bool:
        return any(self.path.glob("checkpoints/*/[0-9]*"))

    def checkpoints(self, batch: int) -> Path:
        return self.path / "checkpoints" / f"group-{batch}"

    def require_unused(self, resume: bool) -> None:
        """A start that was killed between its first two files leaves only the layout."""
        if self.holds_run and not resume and not self.has_checkpoint:
            raise ConfigError(
                f"{self.path} already holds a run, with no checkpoint so far. If that run has "
                "ended, delete the folder; or choose another --out."
            )
        if self.holds_run and not resume:
            raise ConfigError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose another "
                "--out."
            )
        if os.path.exists(self.path) and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file. Choose a folder for --out.")
        names = (
            self.config,
            self.config_lock,
            self.metrics,
            self.summary,
            self.path / "checkpoints",
        )
        taken = [path.name for path in names if os.path.exists(path)]
        if not self.holds_run and (taken := taken or self._foreign_layout()):
            raise ConfigError(
                f"{self.path} has a {taken[0]} that a run would overwrite. Choose another --out."
            )

    def _foreign_layout(self) -> list[str]:
        from jaxrl.storage import documents  # pydantic would slow `jaxrl --help`

        try:
            if os.path.exists(self.layout):
                documents.read(self.layout, documents.RunLayout)
        except ConfigError:
            return [self.layout.name]
        return []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise ConfigError(
                    f"Another process is writing {self.path}. Wait for it, or choose another --out."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def prepare_output(self, path: Path, option: str = "--out") -> None:
        """Make room for a file that is made from this run, and must not replace a part of it."""
        refuse_url(path)
        target = path.resolve()
        parts = (self.config, self.config_lock, self.layout, self.code, self.metrics, self.summary)
        own = [file.resolve() for file in parts]
        folders = [(self.path / name).resolve() for name in ("checkpoints", "code")]
        if target in own or any(map(target.is_relative_to, folders)):
            raise ConfigError(f"{path} is part of the run. Choose another {option}.")
        if os.path.isdir(target):
            raise ConfigError(f"{path} is a folder. Give {option} a file name.")
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
