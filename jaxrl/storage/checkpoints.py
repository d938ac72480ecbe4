"""One group's checkpoints: Orbax arrays and a manifest, in a folder that appears whole."""

from __future__ import annotations

import logging
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import ConfigError
from jaxrl.storage import files

MANIFEST = "manifest.json"


def _orbax() -> Any:
    import orbax.checkpoint  # slow, and not needed by a run that has no folder

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # its failures are raised as well
    return orbax.checkpoint


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted((folder / "arrays").rglob("*")):
        if path.is_file():
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(2**22):
                    checksum = zlib.crc32(block, checksum)
            sums[path.relative_to(folder).as_posix()] = checksum
    return sums


class Checkpoint(NamedTuple):
    path: Path
    manifest: dict[str, Any]

    def arrays(self, *prefixes: str) -> dict[str, np.ndarray]:
        """Those whose names start so, on the host: they open on any devices."""
        ocp = _orbax()
        names = [name for name in self.manifest["arrays"] if name.startswith(prefixes)]
        as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
        wanted = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), as_numpy, partial_restore=True)
        with ocp.PyTreeCheckpointer() as reader:
            return reader.restore(self.path / "arrays", args=wanted)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: list[Path] = []

    def _numbered(self) -> Iterator[Path]:
        """Newest first."""
        found = (path for path in self.folder.glob("*") if path.name.isdigit())
        return iter(sorted(found, key=lambda path: -int(path.name)))

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest that is intact."""
        self.damaged = []
        for path in self._numbered():
            try:
                manifest = files.read_json(path / MANIFEST)
                if manifest.get("checksums") == _checksums(path):
                    if self.damaged:
                        warn(
                            f"The checkpoint {self.damaged[0]} is damaged. Using the earlier "
                            f"{path.name}."
                        )
                    return Checkpoint(path, manifest)
            except files.NewerFormat:
                raise
            except (ConfigError, OSError):
                pass
            self.damaged.append(path)
        if self.damaged:
            raise ConfigError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or remove "
                "them to train these members from the start."
            )
        return None

    def set_aside_damaged(self) -> None:
        """So that they do not count among those that are kept."""
        for path in self.damaged:
            with files.writing(path):
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(path.with_suffix(".damaged"))

    def save(
        self, arrays: dict[str, Any], manifest: dict[str, Any], keep: int
    ) -> Callable[[], None]:
        """Copy the arrays off the devices and start writing. Every process calls this.

        The returned function waits for the writing and makes the checkpoint count.
        """
        ocp, partial, primary = _orbax(), self.folder / "partial", jax.process_index() == 0
        writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
        with files.writing(self.folder, ValueError):
            if primary:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
            if jax.process_count() > 1:
                multihost_utils.sync_global_devices("checkpoint")
            writer.save(partial / "arrays", args=ocp.args.PyTreeSave(arrays))

        def commit() -> None:
            try:
                with files.writing(self.folder, ValueError):
                    writer.close()
                    if primary:
                        self._commit(partial, {**manifest, "arrays": list(arrays)}, keep)
            finally:
                if primary:
                    shutil.rmtree(partial, ignore_errors=True)

        return commit

    def _commit(self, partial: Path, manifest: dict[str, Any], keep: int) -> None:
        files.write_json(partial / MANIFEST, {**manifest, "checksums": _checksums(partial)})
        for path in (*partial.rglob("*"), partial):
            files.sync(path)
        older = list(self._numbered())
        partial.rename(self.folder / f"{int(older[0].name) + 1 if older else 1:06d}")
        files.sync(self.folder)
        for path in older[keep - 1 :]:
            shutil.rmtree(path.rename(partial))  # a half-deleted one must not look damaged
