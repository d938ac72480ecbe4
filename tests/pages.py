"""Reads a page of the manual, and follows its examples from top to bottom as a reader would.

- A block whose first line is `# mine.py` or `# mine.yaml` is saved as that file.
- A Python block whose first line is `# From examples/mine.py` must quote that file.
- Any other Python block runs, in a namespace that the page's blocks share.
- A YAML block is built as `jaxrl explain` builds it, after filling in the keys that it leaves out.
- A `jaxrl` command in an `sh` block is parsed, and its config is loaded.

Budgets of env steps in Python blocks are made small. A page that is followed `in_full` keeps them,
its commands really run, and a `text` block must quote what the commands before it printed.
With `briefly` it is the same, but that each `jaxrl train` is cut short.
"""

import contextlib
import functools
import io
import re
import runpy
import shlex
from pathlib import Path

import typer
from markdown_it import MarkdownIt

from jaxrl import cli
from jaxrl.config.layers import has
from jaxrl.config.loading import load_config, load_layer
from jaxrl.config.sweeps import members
from jaxrl.plan.batches import Builder
from jaxrl.plan.description import make_plan

ROOT = Path(__file__).parents[1]
GENERATED = "<!-- `make docs` writes the rest"
BRIEF = ["stop.env_steps=1600", "evaluate.episodes=4"]
LEFT_OUT = {"env.id": "CartPole-v1", "agent.name": "ppo", "stop": {"env_steps": 100_000}}


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def inline(page, kind):
    return [part for token in tokens(page) for part in token.children or () if part.type == kind]


def links(page):
    return [each.attrs["href"] for each in inline(page, "link_open")] + [
        each.attrs["src"] for each in inline(page, "image")
    ]


def anchors(page):
    """The names by which GitHub links to the page's headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def examples(page):
    for token in tokens(page):
        if token.content.startswith(GENERATED):
            return
        if token.type == "fence":
            yield token


def plan_of(config):
    return make_plan(Builder().batches(members(config)))


def follow(page, *, in_full=False, briefly=False):
    """Runs in the working directory, which should be empty."""
    Path("examples").symlink_to(ROOT / "examples")
    namespace, printed = {"__name__": "__main__"}, ""
    for block in examples(page):
        text, where = block.content, f"{page.name}:{block.map[0] + 1}"
        named = re.match(r"# (\S+\.(?:py|yaml))\n", text)
        quoted = re.match(r"# From (\S+\.py)\n", text)
        try:
            if block.info == "yaml":
                build(text, Path(named[1] if named else "unnamed.yaml"))
            elif named:
                Path(named[1]).write_text(text, "utf-8")
                runpy.run_path(named[1])
            elif quoted:
                assert_quotes(text, (ROOT / quoted[1]).read_text("utf-8"))
            elif block.info == "python":
                exec(
                    compile(text if in_full else with_small_budgets(text), where, "exec"), namespace
                )
            elif block.info == "sh":
                lines = [brief(words) if briefly else words for words in commands(text)]
                printed = "".join(map(run if in_full or briefly else parse, lines))
            elif block.info == "text" and (in_full or briefly):
                assert_quotes(text, printed)
        except BaseException as error:
            error.add_note(f"in the block at {where}")
            raise


def brief(words):
    if words[0] != "train":
        return words
    return [word for word in words if not word.startswith("stop.env_steps=")] + BRIEF


def build(text, path):
    path.write_text(text, "utf-8")
    given = load_layer(path).data
    plan_of(load_config(path, {k: v for k, v in LEFT_OUT.items() if not has(given, k)}))


def assert_quotes(text, source):
    lines = (line.strip() for line in text.splitlines())
    known = {"", "...", *map(str.strip, source.splitlines())}
    assert [line for line in lines if line not in known and not line.startswith("#")] == []


def with_small_budgets(text):
    return re.sub(r'\b(env_steps": )[\d_e]+', r"\g<1>600", text)


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["jaxrl"]]


def run(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            cli.main(words)
        except SystemExit as end:
            assert end.code == 0, words
    return printed.getvalue()


def parse(words):
    name, *rest = words
    given = typer.main.get_command(cli.app).commands[name].make_context(name, rest).params
    config = given.get("config", "runs/")
    # No run folder exists here, so a preset stands in for the config that one would hold.
    load_config("ppo_cartpole" if config.startswith("runs/") else config, given.get("overrides"))
    return ""
