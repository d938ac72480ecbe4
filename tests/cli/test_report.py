import base64
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from jaxrl.config.kept import KeptCode
from jaxrl.results.report import layout, plots
from jaxrl.results.report.series import Series
from jaxrl.results.report.statistics import interquartile_mean


@pytest.mark.parametrize("seeds", [2, 7, 40])
def test_the_interquartile_mean_and_its_interval_agree_with_scipy(seeds):
    values = np.random.default_rng(seeds).exponential(size=seeds)
    mean, low, high = interquartile_mean(np.append(values, np.nan)[:, None])
    assert mean == pytest.approx(stats.trim_mean(values, 0.25))
    theirs = stats.bootstrap(
        [values], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    np.testing.assert_allclose(
        [low[0], high[0]], theirs.confidence_interval, atol=0.1 * (high - low)[0]
    )


def test_a_member_that_stopped_leaves_its_curve():
    rows = pd.DataFrame(
        {
            "member": [0, 1, 0, 1, 0],
            "env_steps": [1, 1, 2, 2, 3],
            "episodes": [1, 1, 1, 2, 2],
            "train_return": [1, 3, np.nan, 7, 5],
        }
    )
    x, (mean, low, _) = Series("a", [], rows).curve("train_return", "env_steps")
    assert (x.tolist(), mean.tolist()) == ([1, 2, 3], [2, 5, 5])
    assert np.isnan(low).tolist() == [False, False, True]


def test_a_last_row_of_a_few_episodes_is_pooled_with_the_one_before():
    rows = pd.DataFrame(
        {"member": 0, "env_steps": [1, 2, 3], "episodes": [9, 18, 19], "train_return": [5, 10, 0.0]}
    )
    assert Series("a", [], rows).curve("train_return", "env_steps")[1].mean.tolist() == [5, 10, 9]


def test_a_seed_with_no_episode_in_its_last_row_stays_in_the_mean():
    rows = pd.DataFrame({"member": [0, 1, 0, 1], "env_steps": [1, 1, 2, 2], "x": [1, 3, np.nan, 7]})
    assert Series("a", [], rows).curve("x", "env_steps")[1].mean.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("values", "smooth", "smoothed"),
    [
        ([0, 6, 0, 6, 30], 3, [3, 2, 4, 12, 18]),
        ([0, np.nan, np.nan, 6, np.inf], 3, [0, 6]),  # rare evaluations are not run together
        ([0, 6, 0, 6, 3], 10**30, [3] * 5),
    ],
)
def test_smoothing_is_a_centred_mean_over_each_seeds_log_rows(values, smooth, smoothed):
    one = pd.DataFrame({"member": 0, "env_steps": range(5), "x": values})
    rows = pd.concat([one, one.assign(member=1, x=one.x + 100)], ignore_index=True)
    _, (_, low, high) = Series("a", [], rows.sort_values("env_steps")).curve(
        "x", "env_steps", smooth
    )
    assert (low.tolist(), (high - 100).tolist()) == (smoothed, smoothed)


def make_run(folder, settings, seeds, rows, stopped_by="env_steps", config=None):
    folder.mkdir(parents=True)
    count, steps = len(settings) * seeds, 10 * np.arange(1, rows + 1)
    ended = {
        "seed": 0,
        "iterations": rows,
        "stopped_by": stopped_by,
        "env_steps": 10 * rows if stopped_by else 0,
        "eval_return": stopped_by and 7,
        "train_return": stopped_by and 6,
    }
    members = [{"member": i, "settings": settings[i // seeds], **ended} for i in range(count)]
    (folder / "summary.json").write_text(json.dumps({"format": 1, "members": members}))
    (folder / "run.json").write_text('{"format": 1}')
    (folder / "config.yaml").write_text("note: </pre><script>alert(1)</script>")
    if config:
        text = json.dumps({"agent.name": "ppo", "stop.env_steps": 9, "num_seeds": seeds} | config)
        (folder / "config.yaml").write_text(text)
    log = pd.DataFrame(
        {"member": np.tile(np.arange(count), rows), "env_steps": steps.repeat(count)}
    )
    log = log.assign(
        episodes=log.env_steps,
        iteration=log.env_steps // 10,
        seconds=log.env_steps + log.member / count,
        train_return=log.env_steps * 1.0,
        entropy=0.5,
    )
    (folder / "metrics.csv").write_text(log.to_csv(index=False) + ("" if stopped_by else "0,9"))
    return folder


def test_a_page_is_self_contained_and_keeps_users_text_as_text(cli, tmp_path):
    one = make_run(
        tmp_path / "a/run", [{"env.kwargs.x": "<script>$_{$"}, {"env.kwargs.x": 2}], 3, 5
    )
    going, empty = (
        make_run(tmp_path / "b/run", [{}], 1, 4, None),
        make_run(tmp_path / "c", [{}], 2, 0, None),
    )
    status, out, _ = cli("report", one, going, empty, "--x", "iterations")
    assert status == 0
    assert [line.split() for line in out.splitlines()[3:5]] == [
        ["b/run", "1", "-", "40", "40", "running"],
        ["c", "2", "-", "-", "0", "running"],
    ]
    page = (one / "report.html").read_text()
    assert (
        "<script" not in page and "a/run env.kwargs.x=&lt;script&gt;" in page and "7 [7, 7]" in page
    )
    assert "http" not in page.partition("base64,")[0] and page.count("src=") == 1
    assert cli("report", empty, "--out", tmp_path / "empty.svg").status == 0
    assert cli("report", one, "--out", tmp_path / "a.docx").status == 2


def test_labels_join_runs_into_methods_which_are_compared_across_envs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {
        "old": ("A-v0", 1),
        "more": ("A-v0", 3),
        "b": ("B-v0", 1),
        "new": ("A-v0", 5),
        "d": ("B-v0", 9),
    }
    for name, (env, value) in runs.items():
        summary = make_run(tmp_path / name, [{}], 2, 3, config={"env.id": env}) / "summary.json"
        summary.write_text(
            summary.read_text().replace('"eval_return": 7', f'"eval_return": {value}')
        )
    words = ["report", *runs, "--label", "old", "old", "old", "<b>", "<b>", "--title", "50% <i>"]
    for ending in ("csv", "html", "pdf"):
        assert cli(*words, "--aggregate", "--out", f"out.{ending}").status == 0
    rows = pd.read_csv("out.csv").groupby("table")
    assert rows.get_group("Results")[["seeds", "eval_return"]].values.tolist() == [
        [4, 2],
        [2, 1],
        [2, 5],
        [2, 9],
    ]
    # The scores of "old" are 0, 0, 0.5, 0.5 on one env, and 0 on the other.
    assert rows.get_group("Across envs")["normalised_iqm"].tolist() == [0, 1]
    assert rows.get_group("Probability of improvement")["probability"].tolist() == [0]
    page = (tmp_path / "out.html").read_text()
    assert "<h1>50% &lt;i&gt;</h1>" in page and "<b>" not in page and page.count("src=") == 2
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")
    assert "old has no run on B-v0" in cli("report", *runs, "--aggregate").err
    assert "--label gives 1 names for 5 runs" in cli("report", *runs, "--label", "a").err


@pytest.mark.parametrize(("settings", "seeds"), [(1, 2048), (25, 1)])
def test_large_runs(cli, tmp_path, settings, seeds):
    run = make_run(tmp_path / "run", [{"seed": i} for i in range(settings)], seeds, 30)
    _, out, err = cli("report", run, "--x", "seconds", "--out", tmp_path / "a.png")
    assert len(out.splitlines()) == settings + 3 and ("20 best of 25" in err) == (settings > 20)
    assert (31, 119, 180) in {
        color for _, color in Image.open(tmp_path / "a.png").convert("RGB").getcolors(10**6)
    }


@pytest.fixture
def panels(monkeypatch):
    """The title, the y label and the colours of the curves in each panel of the last figure."""
    drawn = []

    def record(canvas, *_, **__):
        drawn[:] = [
            (axes.get_title("left"), axes.get_ylabel(), [line.get_color() for line in axes.lines])
            for axes in canvas.axes
        ]

    monkeypatch.setattr(plots.Figure, "savefig", record)
    return drawn


def test_each_env_has_its_panels_in_which_a_setting_keeps_its_colour(cli, tmp_path, panels):
    sweep = {"env.id": ["A", "B"], "agent.gamma": [0.5, 0.9]}
    settings = [{"env.id": env, "agent.gamma": x} for env in "AB" for x in (0.5, 0.9)]
    one = make_run(tmp_path / "one", settings, 2, 3, config={"sweep": sweep})
    two = make_run(tmp_path / "two", [{}], 2, 3, config={"env.id": "gymnax:B"})
    assert cli("report", one, two, "--metric", "entropy", "train_*").status == 0
    a, b = ["C0", "C1"], ["C0", "C1", "C2"]
    assert panels == [("A", "entropy", a), ("B", "", b), ("A", "train_return", a), ("B", "", b)]
    assert "logged no info_a/b" in cli("report", one, "--metric", "entropy", "info_a/b").err
    status, _, err = cli("report", one, "--metric", "entrpy")
    assert status == 2 and "logged no entrpy. Did you mean entropy?" in err


def test_an_envs_many_terms_are_chosen_by_what_they_show_and_titled_in_full(
    cli, tmp_path, monkeypatch
):
    run = make_run(tmp_path / "run", [{}], 1, 3)
    terms = [f"info_reward/penalty_on_action_number_{i}" for i in range(7)]
    columns = {f"{name}{end}": [1, 2, 3] for name in terms for end in ("", "_final")}
    pd.read_csv(run / "metrics.csv").assign(info_a=0, **columns).to_csv(run / "metrics.csv")
    drawn = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda canvas, *_, **__: drawn.append(canvas))
    assert cli("report", run, "--metric", *terms[:4]).status == cli("report", run).status == 0
    titles = [axes.get_title("left") for axes in drawn[1].axes][2:]
    assert [x.replace("\n", "") for x in titles] == [terms[0], f"{terms[0]}_final", *terms[1:]]
    assert drawn[0].axes[0].get_title("left") == "info_reward/\npenalty_on_action_\nnumber_0"


def test_the_keys_in_which_runs_differ_are_listed(cli, tmp_path, panels):
    configs = {
        "a": {"env.id": "A", "agent.epochs": 2, "env.kwargs.x": "<b>"},
        "b": {"env.id": "A", "sweep": {"agent.epochs": [2, 3]}},
        "c": {"env.id": "A", "agent.epochs": 2, "env.kwargs.x": "<b>", "agent.gamma": 0.99},
    }
    a, b, c = (make_run(tmp_path / name, [{}], 1, 3, config=x) for name, x in configs.items())
    lines = cli("report", a, b).out.partition("differ in these keys:")[2].split("\n")[1:-2]
    assert [" ".join(line.split()) for line in lines] == [
        *("key a b", "env.kwargs.x <b> -", "agent.epochs 2 2, 3", "")
    ]
    assert "<td>env.kwargs.x</td><td>&lt;b&gt;</td>" in (a / "report.html").read_text()
    assert "The runs have the same config." in cli("report", a, c).out


def test_curves_end_at_the_final_evaluation_and_show_a_policy_of_one_action(
    cli, tmp_path, monkeypatch
):
    run, drawn = make_run(tmp_path / "run", [{}], 1, 3), []
    shares = {"action_share_0": [0.5, 0.2, 0], "action_share_1": [0.5, 0.8, 1]}
    log = pd.read_csv(run / "metrics.csv").assign(
        eval_return=[None, 2, None], epochs_run=4, **shares
    )
    log.to_csv(run / "metrics.csv")
    monkeypatch.setattr(plots.Figure, "savefig", lambda canvas, *_, **__: drawn.append(canvas))
    assert cli("report", run).status == 0
    curves = {x.get_title("left"): x.lines[0].get_xydata().tolist() for x in drawn[0].axes}
    assert list(curves) == ["train_return", "eval_return", "entropy", "action_share_1"]
    assert curves["eval_return"] == [[20, 2], [30, 7]]


def test_a_file_that_differs_is_named(cli, tmp_path, panels):
    runs = [make_run(tmp_path / name, [{}], 1, 3, config={"env.id": "A"}) for name in "ab"]
    for run in runs:
        files = {"rewards.py": run.name * 64}
        code = KeptCode(run=str(run), root="/", kept="code", files=files, search=[], uses={})
        (run / "code.json").write_text(code.model_dump_json())
    out = cli("report", *runs).out
    assert "rewards.py  aaaaaaaa  bbbbbbbb" in out and "same config" not in out


def test_credentials_are_masked_and_their_settings_stay_apart(cli, tmp_path):
    keys = ["first-key", "second-key"]
    config = {"env.id": "A", "sweep": {"env.kwargs.api_key": keys}}
    one = make_run(tmp_path / "a", [{"env.kwargs.api_key": x} for x in keys], 1, 3, config=config)
    search = {"storage": "mysql://me:third-key@db/x", "space": {"agent.gamma": [0.5]}}
    two = make_run(tmp_path / "b", [{}], 1, 3, config={"env.id": "A", "tune": search})
    out, page = cli("report", one, two).out, (one / "report.html").read_text()
    picture = base64.b64decode(page.partition("base64,")[2].partition('"')[0]).decode()
    assert "-key" not in out + page + picture and "me:***" in out
    assert "env.kwargs.api_key=***2" in picture and "a env.kwargs.api_key=*** " in out


def test_the_best_settings_are_chosen_by_rank_and_not_by_one_envs_scale():
    def series(env, name, final):
        return Series(str(name), [], pd.DataFrame({"member": [0], "train_return": [final]}), env)

    large = [series("large", n, 1000 * n) for n in range(21)]
    small = [series(env, n, -n) for env in "ab" for n in range(21)]
    left_out = {str(n) for n in range(21)} - {each.name for each in layout.best(large + small)}
    assert left_out == {"20"}
