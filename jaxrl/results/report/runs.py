"""Reading the run folders of a report."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from jaxrl.config.kept import differing_files
from jaxrl.errors import ConfigError
from jaxrl.results.report.differences import against, differences, env_names, keys_by_member
from jaxrl.results.report.series import NEEDED, Series, pooled, split_run
from jaxrl.storage import documents
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.table import read_metrics


def named(runs: Sequence[RunFolder]) -> dict[str, RunFolder]:
    """Name each run by its folder, or by a longer part of its path if two names are the same."""
    by_path = {run.path.resolve(): run for run in runs}
    parent = os.path.commonpath([path.parent for path in by_path])
    unique = len({path.name for path in by_path}) == len(by_path)
    return {
        path.name if unique else os.path.relpath(path, parent): run for path, run in by_path.items()
    }


def read(
    runs: Mapping[str, RunFolder], labels: Sequence[str]
) -> tuple[list[Series], list[list[str]]]:
    """Return the series of these runs, and the table of how they differ, with its header.

    `labels` has a name for each run, or is empty. Runs with the same label and env are one series.
    """
    keys, series = {}, []
    for name, run in runs.items():
        try:
            keys[name] = keys_by_member(run.config)
        except ConfigError as error:  # its curves are still of use
            print(f"The config of {name} is left out of the comparison. {error}", file=sys.stderr)
    names = env_names(each["env.id"] for run in keys.values() for each in run)
    for index, (name, run) in enumerate(runs.items()):
        members = documents.read(run.summary, documents.Summary)["members"]
        known = dict(enumerate(names[x["env.id"]] + against(x) for x in keys.get(name, ())))
        envs = [known.get(member["member"], "unknown env") for member in members]
        prefix = (
            labels[index] if labels else name if len(runs) > 1 or not members[0]["settings"] else ""
        )
        series += split_run(prefix, members, read_metrics(run.metrics, NEEDED), envs)
    edited = differing_files([runs[name].path for name in keys])
    return pooled(series), [
        ["key", *keys],
        *differences(keys),
        *([x, *y] for x, y in edited.items()),
    ]
