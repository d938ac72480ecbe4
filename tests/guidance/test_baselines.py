import json

import numpy as np
import pandas as pd
import pytest

from jaxrl import ConfigError
from tests.guidance.helpers import ENVS, command, train


def test_baselines_play_the_policys_own_episodes_and_report_the_envs_figures(tmp_path, capsys):
    first = train(out=tmp_path / "first")
    baselines = {"rule": f"{ENVS}:choose", "python": f"{ENVS}:choose_in_python", "chance": "random"}
    evaluate = {
        "episodes": 300,
        "every_iterations": 1,
        "baselines": baselines | {"same": first.path},
    }
    run = train(
        "ppo",
        {"env.log_info": ["action", "cue", "time"], "evaluate": evaluate},
        out=tmp_path / "run",
    )
    own, found = run.summary[0], json.loads((run.path / "summary.json").read_text())["baselines"]
    assert (own["eval_info_time"], own["eval_info_time_final"]) == (2.5, 4)
    assert run.metrics["eval_info_time_final"].tolist() == [4, 4]
    assert {each["eval_info_cue"] for each in found.values()} == {own["eval_info_cue"]}
    for name in ("rule", "python"):
        assert found[name]["eval_info_action"] == pytest.approx(5.5 + own["eval_info_cue"] / 2)
    assert found["chance"]["eval_info_action"] == pytest.approx(5.5, abs=0.06)
    assert found["same"]["eval_info_action"] == own["eval_info_action"]

    only = ["evaluate.baselines={}", "env.params.pay=-2", "--episodes=200"]
    command(capsys, "eval", run.path, *only, "--episodes-out", tmp_path / "rows.csv")
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert rows["episode"].tolist() == list(range(200))
    assert {*zip(rows["return"], rows["length"], rows["info_time"], strict=True)} == {(-8, 4, 2.5)}


def test_the_difference_is_paired_on_a_python_env_whose_draws_depend_on_the_actions(
    tmp_path, capsys
):
    baselines = {"never": lambda obs: 0, "always": lambda obs: 1 if obs[0] < 9 else 0}
    own = {
        "env": {"id": f"{ENVS}:Luck", "kwargs": {}},
        "evaluate": {"episodes": 50, "baselines": baselines},
    }
    run = train("ppo", own, out=tmp_path)
    found, action = run.summary[0]["baselines"], run.policy()(np.float32([0]))[0]
    for name, other in ("never", 0), ("always", 1):
        assert [found[name]["difference"], *found[name]["interval"]] == pytest.approx(
            [action - other] * 3, abs=1e-6
        )
    assert found["never"]["eval_return"] == pytest.approx(0.5, abs=0.15)
    assert "difference" in command(capsys, "report", tmp_path, "--out", tmp_path / "plot.svg")
    assert "always (evaluated)" in (tmp_path / "plot.svg").read_text()

    added = ["evaluate.baselines.chance=random"]  # the two lambdas cannot be imported again
    (member,) = json.loads(command(capsys, "eval", tmp_path, *added, "--json"))["members"]
    assert abs(member["baselines"]["chance"]["difference"]) == pytest.approx(0.5, abs=0.15)


def test_a_wrong_baseline_is_refused_before_training(tmp_path):
    own = {"evaluate": {"episodes": 2, "baselines.mine": f"{ENVS}:push"}}
    with pytest.raises(ConfigError, match=r"evaluate\.baselines\.mine: push returned an action"):
        train("ppo", own, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
