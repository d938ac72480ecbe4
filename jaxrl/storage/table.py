"""`metrics.csv`."""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import orjson

from jaxrl.errors import ConfigError
from jaxrl.storage import files

if TYPE_CHECKING:
    import pandas as pd

Rows = dict[str, np.ndarray]  # column to one value per row; NaN is an empty cell
_KEYS = ("member", "iteration")  # they name a row
_LARGEST = np.finfo(np.float32).max
_LARGEST_TEXT = orjson.dumps(_LARGEST, option=orjson.OPT_SERIALIZE_NUMPY)


class MetricsTable:
    """Appends rows to a file, or keeps them in memory if there is none."""

    def __init__(
        self, path: Path | None, columns: Sequence[str], logged: Mapping[int, int]
    ) -> None:
        """`logged` is each member's last row that its checkpoint knows; later rows are dropped."""
        self.path, self.columns, self.memory = path, list(columns), io.BytesIO()
        if path is None:
            self.memory.write(self._header())
        else:
            files.replace(path, self._kept(path, logged))

    def _header(self) -> bytes:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(self.columns)
        return text.getvalue().encode(errors="surrogateescape")

    def _kept(self, path: Path, logged: Mapping[int, int]) -> Iterator[bytes]:
        old = _old_rows(path)
        earlier = next(old, [])
        self.columns = list(dict.fromkeys([*earlier, *self.columns]))
        yield self._header()
        member, iteration = map(self.columns.index, _KEYS)
        more, text = [""] * (len(self.columns) - len(earlier)), io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for row in old:
            if int(row[iteration]) <= logged.get(int(row[member]), 0):
                text.seek(0)
                text.truncate()
                writer.writerow(row + more)
                yield text.getvalue().encode(errors="surrogateescape")

    def append(self, rows: Rows) -> None:
        blank = np.full(len(next(iter(rows.values()))), np.nan)
        text = csv_lines([rows.get(name, blank) for name in self.columns])
        if self.path is None:
            self.memory.write(text)
            return
        with files.writing(self.path), self.path.open("ab") as file:
            file.write(text)

    def sync(self) -> None:
        """A log that has gone or is locked must not keep a checkpoint from being saved."""
        if self.path is not None:
            with contextlib.suppress(OSError):
                files.sync(self.path)


def csv_lines(columns: Sequence[np.ndarray]) -> bytes:
    """Whole numbers in full, and others in the fewest digits that give their float32 back."""
    parts = []
    for whole, run in itertools.groupby(columns, lambda column: column.dtype.kind == "i"):
        block = np.stack(list(run), 1, dtype=np.int64 if whole else np.float32)
        # JSON has no infinity, which a limit that is off is, so the largest float stands in.
        finite = block if whole else block.clip(-_LARGEST, _LARGEST)
        text = orjson.dumps(finite, option=orjson.OPT_SERIALIZE_NUMPY)
        if not whole:
            text = text.replace(b"null", b"").replace(b".0,", b",").replace(b".0]", b"]")
            text = text.replace(_LARGEST_TEXT, b"inf")
        parts.append(text[2:-2].split(b"],["))
    return b"\n".join(map(b",".join, zip(*parts, strict=True))) + b"\n"


def check_log(path: Path) -> None:
    """Refuse a log that a resumed run could not continue without losing some of it."""
    collections.deque(_old_rows(path), maxlen=0)


def _old_rows(path: Path) -> Iterator[list[str]]:
    """The header and the rows, if there is a file. Only a last row that was cut is left out."""
    if not path.exists():
        return
    with _reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as f:
        last_line = ""
        reader = csv.reader(last_line := line for line in f)
        rows = (row for row in reader if any(map(str.strip, row)))
        if (header := next(rows, None)) is None:
            return
        _check_header(header)
        yield header
        keys = [header.index(key) for key in _KEYS]
        for row in rows:
            if len(row) == len(header) and all(row[key].strip().isdecimal() for key in keys):
                yield row
            elif last_line.endswith(("\n", "\r")):
                raise ValueError(
                    f"line {reader.line_num} is not a row of {len(header)} cells, with whole "
                    "numbers for member and iteration"
                )


def _check_header(header: Sequence[str], needed: Sequence[str] = _KEYS) -> None:
    if missing := [name for name in needed if name not in header]:
        raise ValueError(f"its first line names no column {missing[0]}")
    if twice := [name for name, count in collections.Counter(header).items() if count > 1]:
        raise ValueError(f"two of its columns are named {twice[0]!r}")


@contextlib.contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(
            f"Could not read {source}: {files.cause_of(error)}. It is left as it is. Save it as "
            "UTF-8 with commas between cells and points in numbers, or restore it from a copy. "
            "If you move it away, a resumed run starts a new log."
        ) from None


def read_metrics(source: Path | io.BytesIO, numbers: Sequence[str] = ()) -> pd.DataFrame:
    """`numbers` are columns that must be there and hold no text.

    A last line that is still being written is left out.
    """
    import pandas as pd

    with _reading(source):
        content = source.read_bytes() if isinstance(source, Path) else source.getvalue()
        whole = io.BytesIO(content[: max(map(content.rfind, b"\r\n")) + 1])
        first = content[: 2**16].decode("utf-8-sig", "replace").splitlines()[:1]
        _check_header(next(csv.reader(first), []), (*_KEYS, *numbers))
        table = pd.read_csv(whole, encoding_errors="replace")
        for name in (*_KEYS, *numbers):
            if len(table) and table[name].dtype.kind not in "iuf":
                raise ValueError(f"its column {name} holds text")
        return table
