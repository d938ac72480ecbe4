"""Layered data to a Config, or to a message with the file, line, key and fix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import ValidationError

from jaxrl.config.agents import AgentConfig
from jaxrl.config.definitions import section_for
from jaxrl.config.hints import foreign_value, unknown_key
from jaxrl.config.layers import ConfigLayer, culprit_of
from jaxrl.config.schema import Config
from jaxrl.config.section import Conflict
from jaxrl.config.values import shown
from jaxrl.errors import ConfigError

_MAX_PROBLEMS = 10
_EXAMPLES = {"env": "{id: CartPole-v1}", "agent": "{name: ppo}", "stop": "{env_steps: 500_000}"}


def validate(layer: ConfigLayer) -> Config:
    try:
        config = Config.model_validate(layer.data, context={"imports": layer.imports})
    except ValidationError as error:
        # An unknown key is often why another is missing, so it comes first.
        found = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise ConfigError("\n".join(_line(p, layer) for p in found[:_MAX_PROBLEMS])) from None
    config._places = layer.places
    return config


def _agent_section(layer: ConfigLayer) -> type[AgentConfig]:
    """Return the config class of the layer's agent, or PPO's if that is not known."""
    with suppress(ValueError):
        if (section := section_for(layer.data.get("agent"), layer.imports)).definition:
            return section
    return section_for({"name": "ppo"})


def _line(problem: Mapping[str, Any], layer: ConfigLayer) -> str:
    key, text = _describe(problem, layer)
    sentences = filter(None, (text, foreign_value(key, problem["input"])))
    text = " ".join(s if s[-1] in ".?" else f"{s}." for s in sentences)
    return f"{culprit_of(layer.places, key)}: {key}: {text}"


def _describe(problem: Mapping[str, Any], layer: ConfigLayer) -> tuple[str, str]:
    key, kind = ".".join(map(str, problem["loc"])), problem["type"]
    cause = problem.get("ctx", {}).get("error")
    example = f" like {_EXAMPLES[key]}" if key in _EXAMPLES else ""
    if kind == "extra_forbidden":
        return key, unknown_key(key, _agent_section(layer))
    if kind == "missing":
        return key, f"this key is required. Add it{example and ','}{example}"
    if kind in ("model_type", "dict_type"):
        return key, f"expected keys and values{example}, got {shown(problem['input'])}"
    if isinstance(cause, Conflict):
        return f"{key}.{cause.key}".lstrip("."), str(cause)
    return key, str(cause or problem["msg"])


@contextmanager
def located(config: Config) -> Iterator[None]:
    """Add the file and line to errors about a key of `config`."""
    try:
        yield
    except ConfigError as error:
        if error.key and (section := error.key.split(".")[0]) in Config.model_fields:
            place = culprit_of(config._places, error.key, section)
            error.args = (f"{place}: {error.key}: {error.problem}",)
        raise
