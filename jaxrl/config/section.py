"""The base of every config section, and the field types that sections share."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from jaxrl.config.values import Traced, is_null, reads, shown, to_flag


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


def to_text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"expected text, got {shown(value)}")
    return value.strip()


def to_name(value: Any) -> Any:
    """A name of something to import or, in a dict config, the object itself."""
    plain = value is None or isinstance(value, str | int | float | list | tuple | dict)
    return to_text(value) if plain else value


Flag = Annotated[bool, reads(to_flag)]
OptionalFlag = Annotated[bool | None, reads(to_flag, optional=True)]
OptionalText = Annotated[str | None, reads(to_text, optional=True)]
Name = Annotated[Any, reads(to_name)]
# A list of which a lone item is the short form. Commas do not split it, since paths can hold them.
ONE_OR_MORE = BeforeValidator(
    lambda v: v if isinstance(v, list | tuple) else [] if is_null(v) else [v]
)
