"""`code.json`, a run's record of the user's files: reading it, and comparing those of runs."""

from __future__ import annotations

import collections
import hashlib
import posixpath
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from jaxrl.errors import ConfigError

RECORD = "code.json"
_SHOWN = 8  # digits of a hash


class KeptCode(BaseModel):
    """The user's files that a run imported. A file's name is its path below `root`.

    Attributes:
        run: Where the run folder was when this was written.
        root: The innermost folder that held all the files then.
        kept: The folder, within the run folder, that holds a copy of each file under its name.
        files: The SHA-256 of each file, by name.
        search: The folders on Python's search path in which the files were found, below `root`.
        uses: For each thing that the config names, its own file and then those that it imports.
        named: For each name in `config.yaml`, such as `package.module:Name`, its entry in `uses`.
        earlier: What `files` was before each edit that the user accepted, oldest first.
    """

    run: str
    root: str
    kept: str
    files: dict[str, str]
    search: list[str]
    uses: dict[str, list[str]]
    named: dict[str, str] = {}
    earlier: list[dict[str, str]] = []


def digest_of(text: bytes) -> str:
    """The hash of a file's text, whichever line endings a checkout has given it."""
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()


def kept_code(folder: Path) -> KeptCode | None:
    """Read a folder's record, or return None if it has none."""
    try:
        record = KeptCode.model_validate_json((folder / RECORD).read_bytes())
        whole = all(names and {*names} <= {*record.files} for names in record.uses.values())
        if whole and {*record.named.values()} <= {*record.uses}:
            return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        pass
    raise ConfigError(
        f"Could not read {folder / RECORD}: it is damaged. Restore it from a copy, or delete it to "
        "use the run without a check of its code."
    )


def differing_files(folders: Sequence[Path]) -> dict[str, list[str]]:
    """Find the user's files whose content differs between runs, or changed within one.

    Returns:
        For each such file, by name, one text for each run: the start of the file's hash, "OLD then
        NEW" if an edit was accepted, "-" if the run did not import it, or "unknown" if the run has
        no record.
    """
    records = [kept_code(folder) for folder in folders]
    versions = [[*each.earlier, each.files] if each else [] for each in records]
    # Runs can have different roots, so folders tell files apart only where that is needed.
    repeated = {
        name
        for run in versions
        for files in run
        for name, count in collections.Counter(map(posixpath.basename, files)).items()
        if count > 1
    }
    hashes: dict[str, list[list[str]]] = collections.defaultdict(lambda: [[] for _ in records])
    for index, run in enumerate(versions):
        for path, digest in (item for files in run for item in files.items()):
            name = posixpath.basename(path)
            own = hashes[path if name in repeated else name][index]
            own += [] if own[-1:] == [digest[:_SHOWN]] else [digest[:_SHOWN]]
    return {
        name: [
            " then ".join(own) or ("-" if record else "unknown")
            for own, record in zip(by_run, records, strict=True)
        ]
        for name, by_run in sorted(hashes.items())
        if len({digest for own in by_run for digest in own}) > 1
    }
