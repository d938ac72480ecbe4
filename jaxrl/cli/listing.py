"""`jaxrl list`, which prints the names of the presets or the envs."""

import enum
from typing import Annotated

import typer


class Topic(enum.StrEnum):
    presets = "presets"
    envs = "envs"


def listing(what: Annotated[Topic, typer.Argument(case_sensitive=False)]) -> None:
    """List the presets, or the gymnax envs."""
    from jaxrl.config.loading import presets
    from jaxrl.envs import list_envs

    print("\n".join(presets() if what is Topic.presets else list_envs()))
