"""The manual's configs and snippets, and the examples, run as written but with small budgets."""

import re
import runpy
from pathlib import Path

import pytest

import jaxrl
from jaxrl.build.plan import make_plan
from jaxrl.build.programs import Builder
from jaxrl.config.loading import load_config, load_layer, presets
from jaxrl.config.sweeps import members

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    found = [(page, text) for page in pages for text in pattern.findall(page.read_text("utf-8"))]
    return [pytest.param(text, id=f"{page.stem}-{i}") for i, (page, text) in enumerate(found)]


def test_the_config_reference_is_current():
    assert runpy.run_path(ROOT / "docs/reference.py")["page"]() == (
        ROOT / "docs/config.md"
    ).read_text("utf-8"), "run make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_logged_figure_is_defined():
    page = (ROOT / "docs/counters.md").read_text("utf-8")
    run = jaxrl.load(ROOT / "tests/samples/format-1")
    names = {
        *run.metrics.columns,
        *run._summary,
        *(key for member in run.summary for key in member),
    }
    assert [name for name in names if f"`{re.sub(r'_[0-9]+$', '_A', name)}`" not in page] == []


def train_briefly(source, missing=()):
    """Two iterations of every member, with one seed where the seeds do not matter."""
    config = load_config(source, dict(missing))
    stop = {"env_steps": None, "iterations": 2}
    small = {"stop": stop, "evaluate.episodes": 0, "num_seeds": 4 if config.pbt else 1}
    run = jaxrl.train(config, small, progress=False)
    assert {(m["iterations"], m["stopped_by"]) for m in run.summary} == {(2, "iterations")}


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_config_in_the_manual_trains(tmp_path, monkeypatch, text):
    monkeypatch.chdir(ROOT)
    (tmp_path / "a.yaml").write_text(text)
    (tmp_path / "my_wrappers.py").write_text("def ClipReward(env):\n    return env\n")
    given = load_layer(tmp_path / "a.yaml").data
    missing = {"agent": {"name": "ppo"}, "stop": {"env_steps": 1000}}
    train_briefly(tmp_path / "a.yaml", {k: v for k, v in missing.items() if k not in given})


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_trains(path):
    train_briefly(path)


@pytest.mark.parametrize("name", presets())
def test_a_preset_builds_with_no_warning(name):
    assert make_plan(Builder().batches(members(load_config(name))))["warnings"] == []


@pytest.mark.parametrize("text", blocks("python", [ROOT / "docs/environments.md"]))
def test_an_excerpt_is_the_examples_own_code(text):
    source = (ROOT / "examples/trading.py").read_text("utf-8").splitlines()
    assert [line for line in text.splitlines() if line not in source and "# " not in line] == []


@pytest.mark.parametrize("text", blocks("python", [ROOT / "docs/python.md"]))
def test_a_snippet_runs(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "snippet.py").write_text(text.replace("20_000", "600"))
    runpy.run_path("snippet.py")


def test_the_example_of_sequences_prints_them_in_order(capsys):
    runpy.run_path(str(ROOT / "examples/sequence_order.py"))
    lines = [line.partition(", ")[2] for line in capsys.readouterr().out.splitlines()]
    assert lines[1:7] == [
        f"env {n}: {w}" for n in (0, 1) for w in ("[0 1 2 3]", "[4 5 6 7]", "[8 9]")
    ]
    assert lines[8:] != lines[1:7] == sorted(lines[8:])
