"""Pgx's registered games."""

from __future__ import annotations

from typing import Any

import pgx

from jaxrl.config.sections import EnvConfig
from jaxrl.core.calling import blame
from jaxrl.envs.construct import call
from jaxrl.envs.suites import check_name


def make(name: str, config: EnvConfig) -> Any:
    check_name("pgx", name, pgx.available_envs())
    with blame("env.id", f"building {name}"):
        env = pgx.make(name)
    return call(type(env), config.kwargs, "env.id", "env.kwargs") if config.kwargs else env
