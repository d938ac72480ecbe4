"""What each JSON file of a run must hold, so that a damaged one gets a message when it is read."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from jaxrl import migrate
from jaxrl.core.spaces import EnvSpec
from jaxrl.errors import ConfigError
from jaxrl.storage.files import FORMAT


class NewerFormat(ConfigError):
    pass


class _Group(BaseModel):
    members: list[int] = Field(min_length=1)
    spec: dict[str, Any]
    settings: list[str]
    parameters: dict[str, list[int]]
    digests: dict[str, str] = {}

    @field_validator("spec")
    @classmethod
    def _names_spaces(cls, spec: dict[str, Any]) -> dict[str, Any]:
        try:
            EnvSpec.from_json(spec)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(error) from None
        return spec


class _Member(BaseModel):
    member: int
    seed: int
    settings: dict[str, Any]
    iterations: int
    env_steps: int
    stopped_by: str | None
    train_return: float | None
    eval_return: float | None


class RunLayout(BaseModel):
    """`run.json`."""

    groups: list[_Group] = Field(min_length=1)


class Summary(BaseModel):
    """`summary.json`."""

    members: list[_Member] = Field(min_length=1)


class _Path(BaseModel):
    path: str
    language: str | None = None


class _GroupPaths(BaseModel):
    members: list[int] = Field(min_length=1)
    kernels: dict[str, _Path]


class KernelPaths(BaseModel):
    """What resuming reads in `summary.json`."""

    groups: list[_GroupPaths]


class Manifest(Summary):
    """A checkpoint's `manifest.json`."""

    logged: list[tuple[int, int]]
    finished: list[Any] | None
    compile_seconds: float
    train_seconds: float
    closing_seconds: float
    arrays: list[str]
    checksums: dict[str, int] = Field(min_length=1)
    amendment: str | None = None
    outdated: list[str] = []


class StudyMarker(BaseModel):
    """`tune.json`."""

    worker: str


def read(path: Path, kind: type[BaseModel]) -> dict[str, Any]:
    """The file's plain data, once it is known to hold all that `kind` declares."""
    try:
        data = json.loads(path.read_bytes())
        if data["format"] <= FORMAT:
            kind.model_validate(data := migrate.document(data))
            return data
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"Could not read {path}: {_cause(error)}. Restore it from a copy."
        ) from None
    raise NewerFormat(
        f"{path} has format {data['format']}, and this jaxrl reads up to {FORMAT}. Upgrade jaxrl."
    )


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        return f"the key {key} is {'missing' if first['type'] == 'missing' else 'damaged'}"
    if isinstance(error, KeyError):
        return f"the key {error.args[0]} is missing"
    return getattr(error, "strerror", None) or "it is damaged"
