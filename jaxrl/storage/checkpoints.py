"""One group's checkpoints: arrays and a manifest, in a folder that appears whole."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from jax.experimental import multihost_utils

from jaxrl.errors import ConfigError
from jaxrl.storage import arrays as stored_arrays
from jaxrl.storage import documents, files

MANIFEST = "manifest.json"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


class _ByName(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise ConfigError(f"The checkpoint's {MANIFEST} lists no {name}. Restore it from a copy.")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def intact(cls, path: Path) -> Checkpoint:
        """Raises a ConfigError that says what is wrong. Files that it does not list are ignored."""
        checkpoint = cls(path, documents.read(path / MANIFEST, documents.Manifest))
        with checkpoint.reading():
            for name, checksum in checkpoint.manifest["checksums"].items():
                if _checksum(path / name) != checksum:
                    raise ValueError(f"{name} has changed")
            checkpoint.stored("")
        return checkpoint

    def outdated(self, parts: Sequence[str]) -> Checkpoint:
        """The same checkpoint with some parts marked as void. Its run is then not finished."""
        parts = sorted({*parts, *self.manifest.get("outdated", ())})
        marks = {"outdated": parts, "finished": None} if parts else {}
        return Checkpoint(self.path, self.manifest | marks)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            name = getattr(error, "filename", None) or self.path
            raise ConfigError(f"Could not read {name}: {files.cause_of(error)}.") from None

    def stored(self, *prefixes: str) -> dict[str, ts.TensorStore]:
        """The arrays whose names start so, still on disk."""
        names = [name for name in self.manifest["arrays"] if name.startswith(prefixes)]
        found = _ByName(stored_arrays.open_arrays(self.path / "arrays", names))
        if amendment := self.manifest.get("amendment"):
            with np.load(self.path / amendment) as newer:
                found |= {
                    name: ts.array(newer[name]) for name in newer if name.startswith(prefixes)
                }
        return found

    def arrays(self, *prefixes: str) -> dict[str, np.ndarray]:
        """Read the arrays whose names start so onto the host, whatever devices saved them."""
        with self.reading():
            return _ByName({name: np.asarray(x) for name, x in self.stored(*prefixes).items()})


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: list[Path] = []

    def _numbered(self) -> list[Path]:
        """List the checkpoints' folders, with the newest first."""
        found = (path for path in self.folder.glob("*") if path.name.isdecimal() and path.is_dir())
        return sorted(found, key=lambda path: -int(path.name))

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest that is intact."""
        self.damaged, causes = [], []
        for path in self._numbered():
            try:
                checkpoint = Checkpoint.intact(path)
            except documents.NewerFormat:
                raise
            except ConfigError as error:
                self.damaged.append(path)
                causes.append(str(error).removesuffix(" Restore it from a copy."))
                continue
            if causes:
                warn(
                    f"The checkpoint {self.damaged[0]} is damaged. Using the earlier {path.name}. "
                    f"{causes[0]}"
                )
            return checkpoint
        if causes:
            raise ConfigError(
                f"Every checkpoint in {self.folder} is damaged. {causes[0]} Restore it from a "
                "copy, or move the checkpoints elsewhere to train these members from the start."
            )
        return None

    def outdate(self, parts: Sequence[str]) -> None:
        """Note `Checkpoint.outdated` in each checkpoint, for whichever process resumes from it."""
        for path in self._numbered():
            with contextlib.suppress(ConfigError):  # a damaged one is never resumed from
                checkpoint = Checkpoint(path, documents.read(path / MANIFEST, documents.Manifest))
                files.write_json(path / MANIFEST, checkpoint.outdated(parts).manifest)

    def set_aside_damaged(self) -> None:
        """Rename the damaged checkpoints, so that they do not count among those that are kept."""
        for path in self.damaged:
            names = (path.with_suffix(f".damaged{n or ''}") for n in itertools.count())
            with files.writing(path):
                path.rename(next(name for name in names if not os.path.lexists(name)))

    def save(
        self, arrays: dict[str, Any], manifest: dict[str, Any], keep: int
    ) -> Callable[[], None]:
        """Start writing the arrays. Every process calls this.

        The returned function waits for the writing, reads all of it back, makes the checkpoint
        count, and only then removes those beyond the newest `keep`.
        """
        partial, primary, names = self.folder / "partial", jax.process_index() == 0, list(arrays)

        @contextlib.contextmanager
        def writing() -> Iterator[None]:
            try:
                with files.writing(self.folder, ValueError):
                    yield
            except BaseException:
                if primary:
                    shutil.rmtree(partial, ignore_errors=True)
                raise

        with writing():
            if primary:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
            if jax.process_count() > 1:
                multihost_utils.sync_global_devices("checkpoint")
            wait = stored_arrays.start_writing(partial / "arrays", arrays)

        def commit() -> None:
            with writing():
                wait()
                if primary:
                    self._commit(partial, {**manifest, "arrays": names}, keep)

        return commit

    def _commit(self, partial: Path, manifest: dict[str, Any], keep: int) -> None:
        written = sorted(path for path in partial.rglob("*") if path.is_file())
        checksums = {path.relative_to(partial).as_posix(): _checksum(path) for path in written}
        manifest = {**manifest, "checksums": checksums, "amendment": None}
        files.write_json(partial / MANIFEST, manifest)
        for path in (*partial.rglob("*"), partial):
            files.sync(path)
        for stored in Checkpoint(partial, manifest).stored("").values():
            stored_arrays.read_through(stored)
        older = self._numbered()
        partial.rename(self.folder / f"{int(older[0].name) + 1 if older else 1:06d}")
        files.sync(self.folder)
        for path in older[keep - 1 :]:
            shutil.rmtree(path.rename(partial))  # a half-deleted one must not look damaged

    def amend(self, arrays: Mapping[str, np.ndarray], manifest: dict[str, Any]) -> None:
        """Give the checkpoint that was just saved newer values of some arrays and manifest keys.

        The rest is not written again, and a kill leaves it as it was or wholly amended.
        """
        path, name = self._numbered()[0], "amendment.npz"
        saved = documents.read(path / MANIFEST, documents.Manifest)
        with files.replacing(path / name) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        with files.writing(path):
            checksums = {**saved["checksums"], name: _checksum(path / name)}
            files.sync(path)
        files.write_json(
            path / MANIFEST, {**saved, **manifest, "checksums": checksums, "amendment": name}
        )
