"""Writes the tables of config.md from the schema. A test fails when they differ."""

from pathlib import Path

from jaxrl.config.definitions import built_in_sections
from jaxrl.config.hints import subsection
from jaxrl.config.schema import Config
from jaxrl.config.stored import to_yaml
from jaxrl.config.sweeps import to_data

AGENTS = built_in_sections()
PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- `make docs` writes the rest of this page from the schema. -->\n"


def default(field):
    if field.is_required():
        return "required"
    value = to_data(field.get_default(call_default_factory=True))
    return "`" + to_yaml({"unit": value}).strip()[len("{unit: ") : -1] + "`"


def meaning(section, name):
    fields = (getattr(base, "model_fields", {}).get(name) for base in section.__mro__)
    return " ".join(next((f.description for f in fields if f and f.description), "").split())


def rows(section, prefix):
    for name, field in section.model_fields.items():
        if text := meaning(section, name):
            shown = "" if subsection(field.annotation) and field.default else default(field)
            yield f"| `{prefix}{name}` | {shown} | {text} |"
        if prefix and (inner := subsection(field.annotation)):
            yield from rows(inner, f"{prefix}{name}.")


def by_agent(texts):
    """One cell for a text of each agent, which names the agents only where they differ."""
    agents = {}
    for agent, text in texts.items():
        agents.setdefault(text, []).append(agent)
    if len(agents) == 1:
        return next(iter(agents))
    return "<br>".join(f"{', '.join(names)}: {text}" for text, names in agents.items())


def agent_rows():
    for name in dict.fromkeys(name for agent in AGENTS.values() for name in agent.model_fields):
        owners = {key: agent for key, agent in AGENTS.items() if name in agent.model_fields}
        defaults = {
            key: "none" if name in agent.required_with else default(agent.model_fields[name])
            for key, agent in owners.items()
        }
        shown = by_agent(defaults)
        text = by_agent({key: meaning(agent, name) for key, agent in owners.items()})
        first = next(iter(owners.values()))
        agents = "all" if len(owners) == len(AGENTS) else ", ".join(owners)
        yield (f"| `agent.{name}`{' †' * (name in first.traced())} | {agents} | {shown} | {text} |")


def tables():
    header = ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    lines = ["", "## Top level", "", *header, *rows(Config, "")]
    for name, field in Config.model_fields.items():
        if name == "agent":
            lines += [
                "",
                "## agent",
                "",
                "† marks a traced setting. It takes a schedule, and a sweep of it compiles once.",
                "",
            ]
            lines += [
                "| Key | Agents | Default | Meaning |",
                "| --- | --- | --- | --- |",
                *agent_rows(),
            ]
        elif section := subsection(field.annotation):
            lines += ["", f"## {name}", "", *header, *rows(section, f"{name}.")]
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
