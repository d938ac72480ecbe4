"""Writing a run's logs, checkpoints and summary, in order, on a background thread."""

from __future__ import annotations

import concurrent.futures
import functools
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from typing import Any

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.plan.batches import MemberBatch
from jaxrl.results.report.baselines import overall
from jaxrl.run import rows
from jaxrl.storage import arrays as stored_arrays
from jaxrl.storage import files
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.sinks import Sinks
from jaxrl.storage.table import MetricsTable, Rows
from jaxrl.version import VERSION

CLOCKS = ("compile_seconds", "train_seconds", "closing_seconds")
_MOST_PENDING = 8


class Recorder:
    """Queues a run's writes, so that training need not wait for the disk.

    In a run on several hosts, only the first process writes logs, and all take part in a
    checkpoint.
    """

    def __init__(
        self,
        config: Config,
        batches: Sequence[MemberBatch],
        folder: RunFolder | None,
        records: list[dict[str, Any]],
        warn: Callable[[str], None],
    ) -> None:
        """`records` holds each batch's summary as of its last checkpoint."""
        self.batches, self.folder, self.records = batches, folder, records
        self.writes = folder if jax.process_index() == 0 else None
        logged = {n: at for record in records for n, at in record["logged"]}
        self.table = MetricsTable(
            self.writes.metrics if self.writes else None, rows.columns(batches), logged
        )
        members = sum(len(batch.group.members) for batch in batches)
        self.sinks = Sinks(config, members, self.writes.path if self.writes else None, warn)
        self._thread = ThreadPoolExecutor(1, "jaxrl-recorder")
        self._pending: list[Future[None]] = []
        self._failed = self._saving = False
        self.write_summary()

    def _later(self, *steps: Callable[[], object]) -> None:
        """Run `steps` in order on the background thread."""

        def run() -> None:
            # After a lost row nothing more is written, until `recover` says that the run ends.
            if not self._failed:
                self._failed = True
                for step in steps:
                    step()
                self._failed = False

        self._pending.append(self._thread.submit(run))

    def get_ready(self) -> None:
        """Import what writes checkpoints now, so that the end of the run need not wait for that."""
        if self.folder is not None:
            self._later(stored_arrays.orbax)

    def check(self, most: int = _MOST_PENDING) -> None:
        """Wait until at most `most` writes are pending, and raise the error of any that failed."""
        while self._pending and (len(self._pending) > most or self._pending[0].done()):
            self._pending.pop(0).result()

    def recover(self) -> bool:
        """Forget failed writes, so that the run can still save its weights before it ends.

        Returns:
            False if it was a checkpoint that failed, since its last writes may still be under way.
        """
        concurrent.futures.wait(self._pending)
        self._pending, self._failed = [], False
        return not self._saving

    def log(self, points: Iterable[Rows]) -> None:
        """Write each log point's rows. If `points` is lazy, they are made on the thread too."""

        def write() -> None:
            for new in points:
                self.table.append(new)
                self.sinks.write(new)

        self._later(write)

    def save(
        self, index: int, arrays: Callable[[], dict[str, Any]], record: dict[str, Any]
    ) -> None:
        """Start a checkpoint of one batch. `check(0)` waits until it is on disk."""
        self.check(0)
        if self.folder is None:
            self.records[index] = record
            return
        keep = self.batches[index].group.config.checkpoint.keep
        named, self._saving = arrays(), True
        commit = Checkpoints(self.folder.checkpoints(index)).save(named, record, keep)
        self._later(self.table.sync, commit, lambda: self._note(index, record))

    def amend(self, index: int, arrays: Mapping[str, np.ndarray], record: dict[str, Any]) -> None:
        """Add the closing evaluation to the checkpoint that was saved before it."""
        self.check(0)
        if self.writes is not None:
            Checkpoints(self.writes.checkpoints(index)).amend(arrays, record)
        self._note(index, record)

    def _note(self, index: int, record: dict[str, Any]) -> None:
        self.records[index], self._saving = record, False
        self.write_summary()

    def summary(self) -> dict[str, Any]:
        """Return the contents of `summary.json`, as of each batch's last checkpoint."""
        members = sorted(
            (entry for record in self.records for entry in record["members"]),
            key=lambda e: e["member"],
        )
        groups = [
            {
                "members": [m.number for m in batch.group.members],
                "kernels": batch.kernels.to_json(),
            }
            for batch in self.batches
        ]
        return {
            "members": members,
            **({"baselines": baselines} if (baselines := overall(members)) else {}),
            "versions": _versions(),
            "devices": max(batch.program.population.mesh.size for batch in self.batches),
            "device_kind": jax.devices()[0].device_kind,
            **{key: sum(record[key] for record in self.records) for key in CLOCKS},
            "groups": groups,
        }

    def write_summary(self) -> None:
        """Write `summary.json`, if this process writes to a folder."""
        if self.writes is not None:
            files.write_json(self.writes.summary, self.summary())

    def close(self) -> None:
        """Wait for the pending writes, and close the logging services."""
        self._thread.shutdown()
        self.sinks.close()


@functools.cache
def _versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "flax", "optax", "gymnax")
    own = {"jaxrl": VERSION, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in libraries}


def blank_record(batch: MemberBatch) -> dict[str, Any]:
    """Return the summary of a batch that has not started to train."""
    return {
        "members": [rows.blank_entry(member) for member in batch.group.members],
        "logged": [],
        "finished": None,
        **dict.fromkeys(CLOCKS, 0.0),
    }
