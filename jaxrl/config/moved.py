"""Which file a name in a stored config means, after its project has moved, been copied or gone."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.config import imports, sources
from jaxrl.config.kept import RECORD, KeptCode, digest_of, kept_code
from jaxrl.config.layers import map_paths
from jaxrl.config.names import is_name, names_file
from jaxrl.config.objects import Imported


@dataclasses.dataclass(frozen=True)
class RecordedName:
    """One name in a run's config, such as `envs.py:Maze`, with the run's record of its files.

    Attributes:
        text: The name as it was stored.
        folder: Where the run folder is now.
    """

    text: str
    record: KeptCode
    folder: Path

    @property
    def files(self) -> list[str]:
        """Its own file and then those that it imports, by their names in the record."""
        return self.record.uses[self.record.named[self.text]]

    @property
    def kept(self) -> Path:
        """The run's copy of its file."""
        return self.folder / self.record.kept / self.files[0]

    @property
    def original(self) -> Path:
        return Path(self.record.root, self.files[0])

    @property
    def alongside(self) -> Path | None:
        """The file that lies as near the run folder now as the original did then, if any does."""
        path = os.path.join(self.folder, os.path.relpath(self.original, self.record.run))
        file = Path(os.path.normpath(path))
        return file if os.path.isfile(file) and _same_owner(file, self.folder / RECORD) else None

    def at(self, file: Path) -> str:
        """The name of the same object in `file`."""
        return f"{file}:{self.text.rpartition(':')[2]}"

    def edits_at(self, file: Path) -> list[Path]:
        """Which of its files differ from the run's, if its own file is taken to be `file`."""
        own = os.path.dirname(self.files[0]) or "."
        places = [file, *(file.parent / os.path.relpath(name, own) for name in self.files[1:])]
        return [
            Path(os.path.normpath(path))
            for path, name in zip(places, self.files, strict=True)
            if os.path.isfile(path) and digest_of(path.read_bytes()) != self.record.files[name]
        ]

    def present_file(self) -> Path:
        """The project's file, even if it has been edited, or else the run's copy."""
        if not names_file(self.text):
            module = self.text.rpartition(":")[0]
            found = sources.files_of(module, imports.working_homes(module))
            own = [x for x in found if x.name == self.original.name and not sources.kept_search(x)]
            return own[-1] if own else self.kept
        near, stayed = self.alongside, os.path.isfile(self.original)
        copied = stayed and os.path.isfile(Path(self.record.run, RECORD))
        if near and (copied or not self.edits_at(near)):
            return near
        if stayed:
            return self.original
        others = filter(os.path.isfile, _lookalikes(str(self.original), self.folder / RECORD))
        return next((file for file in others if not self.edits_at(file)), self.kept)

    def present(self) -> str:
        """The name as it must be read today."""
        file = self.present_file()
        if names_file(self.text):
            return self.at(file)
        installed = sources.usual_place(self.text.partition(":")[0].partition(".")[0])
        is_gone = file == self.kept and (installed is None or sources.is_own(installed))
        return self.at(file) if is_gone else self.text


def recorded_names(folder: Path) -> list[RecordedName]:
    record = kept_code(folder)
    return [RecordedName(text, record, folder.resolve()) for text in record.named] if record else []


def followed(data: dict[str, Any], file: Path) -> dict[str, Any]:
    """The data of the stored config `file`, with each file and run where it is now."""
    present = {name.text: name.present() for name in recorded_names(file.parent)}
    data = map_names(data, lambda text: present.get(text, text))
    return map_paths(data, lambda path: _guessed(path, file))


def map_names(data: Any, change: Callable[[str], str]) -> Any:
    """A config's data, with `change` applied to each text that has the form of a name."""
    if isinstance(data, dict):
        return {key: map_names(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [map_names(value, change) for value in data]
    if isinstance(data, str) and is_name(data):
        return Imported(change(data)) if isinstance(data, Imported) else change(data)
    return data


def without_place(text: str) -> str:
    """A name in the user's own code, without its file or module. Any other stays as it is."""
    where, _, name = text.rpartition(":")
    own = names_file(text) or sources.files_of(where, imports.working_homes(where))
    return f"the user's {name}" if own else text


def _guessed(old: str, file: Path) -> str:
    """Where a run is now, or a file of which there is no record, if it has moved with `file`."""
    if os.path.exists(old) or not (old.startswith("/") or old[1:3] == ":\\"):
        return old
    # A file that lay above the project all along is not the one that has moved.
    above = Path(old).parent.parents if old.endswith(".py") else ()
    return next((str(new) for new in _lookalikes(old, file) if new.parent not in above), old)


def _lookalikes(old: str, file: Path) -> Iterator[Path]:
    """The paths that end like `old`, in the folders above `file` and in the working directory."""
    parts = re.split(r"[/\\]", old)[1:][-32:]
    places = [*file.resolve().parents, Path.cwd()]
    for start, place in itertools.product(range(len(parts)), places):
        new = place.joinpath(*parts[start:])
        if os.path.exists(new) and _same_owner(new, file):
            yield new


def _same_owner(path: Path, other: Path) -> bool:
    """A shared folder such as /tmp can hold anybody's code."""
    return path.stat().st_uid == other.stat().st_uid
