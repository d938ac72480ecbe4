"""`metrics.csv`."""

from __future__ import annotations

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
_LARGEST = np.finfo(np.float32).max
_LARGEST_TEXT = orjson.dumps(_LARGEST, option=orjson.OPT_SERIALIZE_NUMPY)


class Table:
    """Appends rows to a file, or keeps them in memory if there is none."""

    def __init__(
        self, path: Path | None, columns: Sequence[str], logged: Mapping[int, int]
    ) -> None:
        """`logged` is each member's last row that its checkpoint knows; later rows are dropped."""
        self.path, self.columns, self.memory = path, list(columns), io.BytesIO()
        if path is None:
            self.memory.write(self._header())
        elif not logged or not path.exists():
            files.replace(path, self._header())
        else:
            with path.open("rb") as old:
                files.replace(path, self._kept(old, logged))

    def _header(self) -> bytes:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(self.columns)
        return text.getvalue().encode()

    def _kept(self, old: Iterator[bytes], logged: Mapping[int, int]) -> Iterator[bytes]:
        earlier = next(csv.reader([next(old, b"").decode("utf-8-sig", "replace")]), [])
        self.columns = list(dict.fromkeys([*earlier, *self.columns]))
        yield self._header()
        more = b"," * (len(self.columns) - len(earlier))
        for line in old:
            member, iteration, *_ = [*line.split(b",", 2), b""]
            whole = line.endswith(b"\n") and member.isdigit() and iteration.isdigit()
            if whole and int(iteration) <= logged.get(int(member), 0):
                yield line.rstrip(b"\r\n") + more + b"\n"

    def append(self, rows: Rows) -> None:
        blank = np.full(len(next(iter(rows.values()))), np.nan)
        text = csv_lines([rows.get(name, blank) for name in self.columns])
        if self.path is None:
            self.memory.write(text)
            return
        with files.writing(self.path), self.path.open("ab") as file:
            file.write(text)

    def sync(self) -> None:
        if self.path is not None:
            with files.writing(self.path):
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


def read_metrics(source: Path | io.BytesIO) -> pd.DataFrame:
    """A last line that is still being written is left out."""
    import pandas as pd

    try:
        content = source.read_bytes() if isinstance(source, Path) else source.getvalue()
        return pd.read_csv(io.BytesIO(content[: content.rfind(b"\n") + 1]))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise ConfigError(f"Could not read {source}: {cause}. Restore it from a copy.") from None
