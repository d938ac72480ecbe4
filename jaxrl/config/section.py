"""The base of every config section."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from jaxrl.config.values import Traced


class Conflict(ValueError):
    """A value that is impossible only together with another. `key` is dotted, from its section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """Field docstrings are the config reference in `docs/config.md`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
    either_or: ClassVar[tuple[str, str] | None] = None  # the first has the default

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        data = {} if data is None else data
        if cls.either_or and isinstance(data, dict) and data.get(cls.either_or[1]) is not None:
            return {cls.either_or[0]: None, **data}
        return data

    @model_validator(mode="after")
    def _one_of_two(self) -> Any:
        if self.either_or:
            first, second = self.either_or
            if (getattr(self, first) is None) == (getattr(self, second) is None):
                raise Conflict(first, f"set exactly one of {first} and {second}")
        return self

    @classmethod
    def traced(cls) -> dict[str, Traced]:
        """The fields that are arguments of the compiled program."""
        fields = cls.model_fields.items()
        return {name: m for name, field in fields for m in field.metadata if isinstance(m, Traced)}

    @property
    def settings(self) -> dict[str, Any]:
        """What reaches the compiled program as arguments: each traced key that holds no word."""
        values = {name: (getattr(self, name), mark) for name, mark in self.traced().items()}
        return {name: value for name, (value, mark) in values.items() if value not in mark.words}
