"""`metrics.csv`."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.errors import ConfigError
from jaxrl.storage import files

if TYPE_CHECKING:
    import pandas as pd

Rows = dict[str, np.ndarray]  # column to one value per row; NaN is an empty cell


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
        formats = {name: "%d" if x.dtype.kind == "i" else "%.7g" for name, x in rows.items()}
        template = ",".join(formats.get(name, "") for name in self.columns) + "\n"
        cells = zip(*(rows[name].tolist() for name in self.columns if name in rows), strict=True)
        text = "".join(template % row for row in cells).replace("nan", "").encode()
        if self.path is None:
            self.memory.write(text)
            return
        with files.writing(self.path), self.path.open("ab") as file:
            file.write(text)

    def sync(self) -> None:
        if self.path is not None:
            with files.writing(self.path):
                files.sync(self.path)


def read_metrics(source: Path | io.BytesIO) -> pd.DataFrame:
    """A last line that is still being written is left out."""
    import pandas as pd

    try:
        content = source.read_bytes() if isinstance(source, Path) else source.getvalue()
        return pd.read_csv(io.BytesIO(content[: content.rfind(b"\n") + 1]))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise ConfigError(f"Could not read {source}: {cause}. Restore it from a copy.") from None
