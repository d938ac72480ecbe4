"""Writes api.md from the docstrings of the public interface. A test fails when they differ."""

import functools
from pathlib import Path

import griffe

PAGE = Path(__file__).with_name("api.md")
MARK = "<!-- `make docs` writes the rest of this page from the docstrings. -->\n"
MODULES = ("jaxrl", "jaxrl.extend")
LISTED_ELSEWHERE = "jaxrl.config.schema.Config"  # its fields are the tables of config.md
Kind = griffe.DocstringSectionKind


@functools.cache
def package():
    return griffe.load("jaxrl", search_paths=[PAGE.parents[1]], docstring_parser="google")


def find(path):
    found = package().modules_collection[path]
    return found.final_target if found.is_alias else found


def sections(thing):
    return thing.docstring.parse(warnings=False) if thing.docstring else []


def described(thing, kind):
    """The entries of a docstring's `Args:` or `Attributes:`, by name."""
    entries = (entry for part in sections(thing) if part.kind is kind for entry in part.value)
    return {entry.name.lstrip("*"): entry.description for entry in entries}


def members(thing):
    if not thing.is_class or thing.path == LISTED_ELSEWHERE:
        return []
    given = described(thing, Kind.parameters)  # a dataclass's fields stand once, as its arguments
    named = ((name, m) for name, m in thing.members.items() if name not in given)
    public = (m for name, m in named if name[0] != "_" or name == "__call__")
    return sorted(public, key=lambda member: not member.is_attribute)


def arguments(thing):
    return [each for each in thing.parameters if each.name not in ("self", "cls")]


def attribute_text(attribute):
    if attribute.docstring:
        return attribute.docstring.value
    return described(attribute.parent, Kind.attributes).get(attribute.name, "")


def returned_classes(thing):
    """jaxrl's classes in the annotations of what a function returns, or of what a class offers."""
    for member in members(thing):
        yield from returned_classes(member)
    annotation = getattr(thing, "annotation", None)
    for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
        path = getattr(part, "canonical_path", "")
        if path.startswith("jaxrl.") and find(path).is_class:
            yield find(path)


def interface():
    """For each heading of the page, its functions and classes by the names that users know."""
    groups = {}
    for module in MODULES:
        exported = {f"{module}.{name}": find(f"{module}.{name}") for name in find(module).exports}
        groups[module] = dict(sorted(exported.items(), key=lambda item: not item[1].is_function))
    named = [thing for group in groups.values() for thing in group.values()]
    reached = [*groups["jaxrl"].values()]
    for thing in reached:
        reached.extend(found for found in returned_classes(thing) if found not in reached)
    groups["Objects that jaxrl gives you"] = {t.name: t for t in reached if t not in named}
    return groups


def gaps():
    """What the docstrings of the public interface leave unsaid."""
    for name, owner in (item for group in interface().values() for item in group.items()):
        for thing in (owner, *members(owner)):
            where = name if thing is owner else f"{name}.{thing.name}"
            if not (attribute_text(thing) if thing.is_attribute else thing.docstring):
                yield f"{where} has no docstring"
            elif is_called(thing):
                wanted = {each.name for each in arguments(thing)}
                for each in sorted(wanted ^ set(described(thing, Kind.parameters))):
                    yield f"{where}: its Args and its signature disagree about {each}"


def is_called(thing):
    """Users construct a class only if its docstring describes the arguments."""
    return thing.is_function or (thing.is_class and bool(described(thing, Kind.parameters)))


def signature(name, thing):
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    if thing.parent.is_class:  # a method is shown on an instance
        name = name.lower().removesuffix(".__call__")
    words = []
    for each in arguments(thing):
        if each.kind is griffe.ParameterKind.keyword_only and all(w[0] != "*" for w in words):
            words.append("*")
        plain = each.kind in stars or each.default is None
        words.append(stars.get(each.kind, "") + each.name + ("" if plain else f"={each.default}"))
    return f"{name}({', '.join(words)})"


def one_line(text):
    return " ".join(text.split())


def body(thing):
    for part in sections(thing):
        if part.kind is Kind.text:
            yield part.value
        elif part.kind is Kind.parameters:
            yield "\n".join(f"- `{each.name}`: {one_line(each.description)}" for each in part.value)
        elif part.kind in (Kind.returns, Kind.yields):
            text = " ".join(one_line(each.description) for each in part.value)
            yield f"**{part.kind.value.title()}:** {text}"
        elif part.kind is Kind.raises:
            for each in part.value:
                yield f"**Raises** `{each.annotation}`: {one_line(each.description)}"
        elif part.kind is Kind.admonition:
            yield f"**{part.title}:**\n\n{part.value.contents}"
        elif part.kind is not Kind.attributes:
            raise ValueError(
                f"{thing.path}: docs/api.py cannot show a section of {part.kind.value}"
            )


def entry(name, thing, level):
    yield f"{'#' * level} `{name}`"
    if is_called(thing):
        yield f"```python\n{signature(name, thing)}\n```"
    yield from body(thing)
    if attributes := [member for member in members(thing) if member.is_attribute]:
        rows = (f"| `{each.name}` | {one_line(attribute_text(each))} |" for each in attributes)
        yield "\n".join(["| Attribute | Meaning |", "| --- | --- |", *rows])
    for member in members(thing):
        if not member.is_attribute:
            yield from entry(f"{thing.name}.{member.name}", member, level + 1)


def page():
    parts = []
    for heading, group in interface().items():
        parts.append(f"## {heading}")
        for name, thing in group.items():
            parts.extend(entry(name, thing, 3))
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
