"""Reinforcement learning in JAX. These names and the command line are the whole public surface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.version import VERSION

if TYPE_CHECKING:
    from jaxrl.api.member import MemberProgram, make
    from jaxrl.api.train import train
    from jaxrl.api.trainer import Trainer
    from jaxrl.config.schema import Config
    from jaxrl.results.export.files import export
    from jaxrl.results.policy import Policy
    from jaxrl.results.run import Run, load
    from jaxrl.run.callbacks import Progress

__version__ = VERSION
__all__ = [
    "Config",
    "ConfigError",
    "JaxrlError",
    "MemberProgram",
    "Policy",
    "Progress",
    "Run",
    "Trainer",
    "export",
    "load",
    "make",
    "train",
]

# Imported on first use, so that `jaxrl --help` and config errors do not wait for JAX.
_HOMES = {
    "Config": "config.schema",
    "MemberProgram": "api.member",
    "Policy": "results.policy",
    "Progress": "run.callbacks",
    "Run": "results.run",
    "Trainer": "api.trainer",
    "export": "results.export.files",
    "load": "results.run",
    "make": "api.member",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
