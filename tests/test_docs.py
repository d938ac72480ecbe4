"""The manual agrees with the product, and its examples run. `tests/pages.py` says how."""

import re
import runpy

import pytest

import jaxrl
from jaxrl import extend
from jaxrl.config.loading import load_config, presets
from tests import pages
from tests.pages import ROOT

pytestmark = pytest.mark.usefixtures("kept_programs")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def api():
    return runpy.run_path(str(ROOT / "docs/api.py"))


def test_the_config_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert written == (ROOT / "docs/config.md").read_text("utf-8"), "run make docs"


def test_the_api_reference_is_current(api):
    assert api["page"]() == (ROOT / "docs/api.md").read_text("utf-8"), "run make docs"


def test_the_api_reference_has_every_public_name(api):
    listed = {name for group in api["interface"]().values() for name in group}
    public = {f"{each.__name__}.{name}" for each in (jaxrl, extend) for name in each.__all__}
    assert listed >= public | {"Trace", "Minibatch"}


def test_the_public_interface_describes_itself_and_its_arguments(api):
    assert list(api["gaps"]()) == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(pages.links(PAGES[0]))


@each_page
def test_links_lead_somewhere(page):
    def exists(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in pages.anchors(target))

    assert [link for link in pages.links(page) if "://" not in link and not exists(link)] == []


def test_every_logged_figure_is_defined():
    page = (ROOT / "docs/counters.md").read_text("utf-8")
    run = jaxrl.load(ROOT / "tests/samples/format-1")
    names = {
        *run.metrics.columns,
        *run._summary,
        *(key for member in run.summary for key in member),
    }
    assert [name for name in names if f"`{re.sub(r'_[0-9]+$', '_A', name)}`" not in page] == []


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem != "robots"],  # which envs/test_playground.py follows
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_the_examples_of_a_page_work(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    pages.follow(
        page, in_full=page.stem in ("tutorial", "players"), briefly=page.stem == "second-stage"
    )


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("yaml", "agent: {epocs: 3}", jaxrl.ConfigError),
        ("yaml", "env: {id: CartPole-v1, params: {gravty: 3}}", jaxrl.ConfigError),
        ("sh", "jaxrl train ppo_cartpole \\\n  agent.epocs=3", jaxrl.ConfigError),
        ("python", "import jaxrl\njaxrl.fit()", AttributeError),
        ("python", "# From examples/trading.py\nclass Absent:", AssertionError),
    ],
    ids=["key", "env", "command", "code", "excerpt"],
)
def test_a_wrong_example_is_noticed(tmp_path, monkeypatch, language, text, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises(error):
        pages.follow(tmp_path / "page.md")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_config_builds(path):
    config = load_config(path)
    assert pages.plan_of(config)["members"] >= config.num_seeds


def test_the_trading_example_trains():
    small = {"stop": {"env_steps": None, "iterations": 2}, "evaluate.episodes": 0, "num_seeds": 1}
    run = jaxrl.train(ROOT / "examples/trading.yaml", small, progress=False)
    assert {(m["iterations"], m["stopped_by"]) for m in run.summary} == {(2, "iterations")}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.suites] * bool(re.search("brax|playground|cheetah", name))
        )
        for name in presets()
    ],
)
@pytest.mark.slow
def test_a_preset_builds_with_no_warning(name):
    assert pages.plan_of(load_config(name))["warnings"] == []


def test_the_example_of_sequences_prints_them_in_order(capsys):
    runpy.run_path(str(ROOT / "examples/sequence_order.py"))
    lines = [line.partition(", ")[2] for line in capsys.readouterr().out.splitlines()]
    assert lines[1:7] == [
        f"env {n}: {w}" for n in (0, 1) for w in ("[0 1 2 3]", "[4 5 6 7]", "[8 9]")
    ]
    assert lines[8:] != lines[1:7] == sorted(lines[8:])
