"""From `agent.name` to the agent's class, and from that class to its config section."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model

from jaxrl.config.agents import AgentConfig
from jaxrl.config.fields import to_name
from jaxrl.config.keys import Key, annotation_of
from jaxrl.config.names import resolve
from jaxrl.config.section import Conflict, Section
from jaxrl.config.sections import CollectConfig, NetworkConfig
from jaxrl.config.values import Schedule, in_words, shown, suggestion, to_choice
from jaxrl.errors import ConfigError

BUILT_IN = ("ppo", "dqn", "pqn", "sac", "td3")  # each has a file of that name in jaxrl/agents
_DEFAULTABLE: dict[str, type[Section]] = {"network": NetworkConfig, "collect": CollectConfig}


class UnimportedAgentConfig(AgentConfig):
    """The section of a user's agent as a run folder holds it, read without running their code."""

    model_config = ConfigDict(extra="allow")


def built_in(name: str) -> Any:
    """The class of a built-in agent, to derive your own from.

    Args:
        name: The agent, as `agent.name` names it, such as "ppo".
    """
    if name not in BUILT_IN:
        raise ConfigError(
            f"There is no built-in agent {shown(name)}. They are {in_words(BUILT_IN)}."
        )
    return getattr(importlib.import_module(f"jaxrl.agents.{name}"), name.upper())


def read_agent(data: Any, imports: bool = True) -> AgentConfig:
    """Validate an `agent` section against the keys of the agent that it names."""
    section = section_for(data, imports)
    return section.model_validate({**data, "name": _name_in(data)})


def section_for(data: Any, imports: bool = True) -> type[AgentConfig]:
    """The class that validates an `agent` section. Without `imports`, no user's file is run."""
    name = _name_in(data)
    if name in BUILT_IN:
        return section_of(built_in(name))
    if not imports:
        return UnimportedAgentConfig
    try:
        definition: Any = resolve(name, "agent.name")
    except ConfigError as error:
        raise Conflict("name", error.problem or str(error)) from None
    is_class = inspect.isclass(definition)
    if not (is_class and hasattr(definition, "_section")):
        found = definition if is_class else type(definition)
        raise Conflict(
            "name",
            "expected a subclass of jaxrl.extend.EpochAgent or jaxrl.extend.ReplayAgent; got "
            f"{'the class' if is_class else 'an object of type'} {found.__name__}",
        )
    return section_of(definition)


def built_in_sections() -> dict[str, type[AgentConfig]]:
    return {name: section_for({"name": name}) for name in BUILT_IN}


def _name_in(data: Any) -> Any:
    if not isinstance(data, Mapping):
        raise ValueError(f"expected keys like {{name: ppo}}, got {shown(data)}")
    if "name" not in data:
        raise Conflict("name", f"set this to one of {', '.join(BUILT_IN)}")
    name = data["name"]
    plain = name is None or isinstance(name, str | int | float | list | tuple | dict)
    if not plain or (isinstance(name, str) and (":" in name or name.startswith("<"))):
        return to_name(name)
    try:
        return to_choice(name, BUILT_IN)
    except ValueError as error:
        own = " Name an agent of your own as path/file.py:Name."
        raise Conflict("name", f"{error}{own}") from None


@functools.cache
def section_of(definition: Any) -> type[AgentConfig]:
    """The keys of an agent's regime, with the agent's own `keys` and `defaults`."""
    base = definition._section
    keys = {
        name: key if isinstance(key, Key) else Key(key)
        for name, key in _inherited(definition, "keys").items()
    }
    types = {
        name: Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
        for name, field in base.model_fields.items()
    }
    for name, key in keys.items():
        types[name] = _own_type(definition, name, key)
    defaults = _defaults(definition, types)
    fields: dict[str, Any] = {}
    unbudgeted = {}
    for name, value in ({n: key.default for n, key in keys.items()} | defaults["agent"]).items():
        value, key = _read(definition, name, types[name], value), keys.get(name, Key(None))
        fields[name] = (types[name], Field(value, description=key.doc or None))
        if isinstance(value, Schedule) and value.unit == "fraction":
            first = value.knots[0][1]
            unbudgeted[name] = first if key.without_budget is None else key.without_budget
    section: Any = create_model(f"{definition.__name__}Config", __base__=base, **fields)
    section.definition, section.own_keys = definition, tuple(keys)
    section.needs = base.needs | {name: key.needs for name, key in keys.items() if key.needs}
    section.required_with = {
        name: key.required_with
        for name, key in keys.items()
        if key.required_with and name not in defaults["agent"]
    }
    section.carried = tuple(name for name, key in keys.items() if key.carried)
    section.unbudgeted_defaults = unbudgeted
    section.section_defaults = {
        name: given | defaults[name] for name, given in base.section_defaults.items()
    }
    # Pickle cannot find a class that was made here by its name.
    section.__reduce__ = lambda self: (read_agent, (dict(self),))
    return section


def _inherited(definition: Any, attribute: str) -> dict[str, Any]:
    """A dict that the agent and the agents it derives from each add to."""
    own, singular = vars(definition), attribute.removesuffix("s")
    if isinstance(own.get(singular), Mapping) and attribute not in own:
        raise Conflict("name", f"{definition.__name__}.{singular} is not read. Call it {attribute}")
    parts = [vars(each).get(attribute, {}) for each in reversed(definition.__mro__)]
    if not all(isinstance(part, Mapping) for part in parts):
        raise Conflict("name", f"{definition.__name__}.{attribute} must be a dict")
    return {name: value for part in parts for name, value in part.items()}


def _own_type(definition: Any, name: str, key: Key) -> Any:
    where, base = f"{definition.__name__}.keys[{name!r}]", definition._section
    if name in base.model_fields:
        raise Conflict(
            "name",
            f"{where}: every such agent has this key already. To change its default, put "
            f'"agent.{name}" in {definition.__name__}.defaults',
        )
    if not str(name).isidentifier() or name.startswith(("_", "model_")) or hasattr(base, name):
        raise Conflict("name", f"{where}: jaxrl cannot use this name for a key. Choose another")
    try:
        return annotation_of(key)
    except ValueError as error:
        raise Conflict("name", f"{where}: {error}") from None


def _defaults(definition: Any, agent_keys: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The agent's `defaults`, by section."""
    known = [f"agent.{name}" for name in agent_keys if name != "name"]
    known += [f"{s}.{name}" for s, section in _DEFAULTABLE.items() for name in section.model_fields]
    defaults: dict[str, dict[str, Any]] = {name: {} for name in ("agent", *_DEFAULTABLE)}
    for dotted, value in _inherited(definition, "defaults").items():
        if dotted not in known:
            hint = suggestion(f"agent.{dotted}" if "." not in dotted else dotted, known)
            raise Conflict(
                "name",
                f"{definition.__name__}.defaults has {shown(dotted)}, which is no dotted key of "
                f"agent, network or collect.{hint}",
            )
        section, _, name = dotted.partition(".")
        defaults[section][name] = value
    return defaults


def _read(definition: Any, name: str, kind: Any, default: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(default)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error", problem["msg"])
        raise Conflict("name", f"{definition.__name__}'s default for {name}: {cause}") from None
