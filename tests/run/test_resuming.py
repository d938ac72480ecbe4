import json
import shutil
import signal

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError
from tests.probes import config_for, flat_weights
from tests.run.helpers import assert_same_run, saved_arrays, start, stop_at, wait_for, write_config

pytestmark = pytest.mark.usefixtures("kept_programs")

DECAY = {"unit": "fraction", "linear": {0: 0.01, 1: 0}}


def config_of(name, changes=None):
    common = {"agent.learning_rate": DECAY, "agent.normalize_observations": True}
    return config_for(name, {**common, **(changes or {})}, bonus=1, tags=1, max_steps_in_episode=5)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    jaxrl.train(config_of("ppo", {"num_seeds": 2, "checkpoint.every_iterations": 1}), out=folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def resume(folder, changes=None):
    return jaxrl.train(folder, changes, out=folder, resume=True)


def checkpoints(folder):
    return sorted((folder / "checkpoints/group-0").glob("[0-9]*"))


@pytest.mark.parametrize("damage", ["flip", "remove", "manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, copy, capsys, damage):
    assert [path.name for path in checkpoints(copy)] == ["000003", "000004"]
    newest = checkpoints(copy)[-1]
    largest = max(
        (path for path in (newest / "arrays").rglob("d/*")), key=lambda path: path.stat().st_size
    )
    content = largest.read_bytes()
    if damage == "flip":
        largest.write_bytes(content[:99] + bytes([content[99] ^ 1]) + content[100:])
    else:
        (largest if damage == "remove" else newest / "manifest.json").unlink()
    with (copy / "metrics.csv").open("a") as log:
        log.write("1,5,4")  # as a kill leaves it
    resume(copy, {"runtime.devices": 2})
    assert "000004 is damaged. Using the earlier 000003" in capsys.readouterr().err
    assert_same_run(copy, finished)


def test_with_no_intact_checkpoint_nothing_is_lost(copy):
    for path in checkpoints(copy):
        (path / "manifest.json").write_text("{")
    log = (copy / "metrics.csv").read_text()
    with pytest.raises(ConfigError, match="Every checkpoint"):
        resume(copy)
    assert (copy / "metrics.csv").read_text() == log and len(checkpoints(copy)) == 2


def test_with_no_checkpoint_the_run_starts_again(finished, copy):
    shutil.rmtree(copy / "checkpoints")
    resume(copy)
    assert_same_run(copy, finished)


def test_a_run_saved_on_two_devices_goes_on_on_one(finished, copy):
    shutil.rmtree(checkpoints(copy)[-1])
    resume(copy, {"runtime.devices": 1})
    assert [json.loads((f / "summary.json").read_text())["devices"] for f in (finished, copy)] == [
        min(2, jax.device_count()),
        1,
    ]
    found = saved_arrays(copy)
    for name, expected in saved_arrays(finished).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


def test_fractions_refer_to_an_extended_budget_unless_another_is_given(copy):
    resume(copy, ["stop.iterations=5"])
    resume(copy, ["stop.iterations=6", "schedule_budget.iterations=10"])
    run = resume(copy, ["stop.iterations=7"])
    rates = run.metrics.query("member == 0").learning_rate.tolist()
    assert rates == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0.002, 0.005, 0.004])
    assert (jaxrl.load(copy).config.stop.iterations, run.summary[1]["env_steps"]) == (7, 56)


def test_the_best_policy_is_scored_again_when_the_evaluation_changes(tmp_path):
    config = config_of("ppo", {"evaluate": {"every_iterations": 2, "episodes": 2}})
    before = jaxrl.train(config, out=tmp_path, callbacks=[stop_at(2)]).summary[0]
    shorter = {"evaluate": {"greedy": False, "env": {"max_episode_steps": 1}}}
    after = resume(tmp_path, shorter).summary[0]
    assert before["best_eval_return"] >= 5 and after["best_eval_return"] <= 2
    assert resume(tmp_path, {"evaluate.env": {}}).summary[0]["eval_return"] >= 5  # once finished


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_step_budget_that_cut_an_iteration_extends_as_announced(tmp_path, capsys, name):
    jaxrl.train(config_of(name, {"stop": {"iterations": None, "env_steps": 13}}), out=tmp_path)
    capsys.readouterr()
    member = resume(tmp_path, {"stop.env_steps": 40}).summary[0]
    assert (member["iterations"], member["env_steps"], member["train_return"] >= 5) == (6, 40, True)
    names = ["iterations", "env_steps", "gradient_steps", "samples_trained"]
    announced = "".join(capsys.readouterr())
    assert "exactly " + ", ".join(f"{member[key]} {key}" for key in names) in announced
    assert name == "ppo" or (member["gradient_steps"], member["target_updates"]) == (10, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"agent.gamma": 0.5, "network.hidden": [4]},
            r"agent.gamma: 0.99 -> 0.5\n  network.hidden: \[8\] -> \[4\]",
        ),
        ({"stop.iterations": 3}, "already done 4"),
    ],
)
def test_a_change_that_the_state_cannot_take_is_refused(finished, copy, changes, message):
    with pytest.raises(ConfigError, match=message):
        resume(copy, changes)
    assert (copy / "config.yaml").read_text() == (finished / "config.yaml").read_text()


def test_a_sweep_of_several_groups_resumes_where_it_was(tmp_path):
    config, seen = config_of("ppo", {"sweep": {"agent.name": ["ppo", "dqn", "pqn"]}}), []
    jaxrl.train(config, out=tmp_path / "whole")
    part = jaxrl.train(
        config,
        out=tmp_path / "run",
        callbacks=[lambda p: p.metrics["member"][0] == 1 and p.iteration == 3],
    )
    assert [(m["iterations"], m["stopped_by"]) for m in part.summary] == [
        (4, "iterations"),
        (3, "interrupted"),
        (0, "interrupted"),
    ]
    jaxrl.train(
        config,
        out=tmp_path / "run",
        resume=True,
        callbacks=[lambda p: seen.append((p.metrics["member"][0], p.iteration))],
    )
    assert seen == [(1, 4), (2, 1), (2, 2), (2, 3), (2, 4)]
    assert_same_run(tmp_path / "run", tmp_path / "whole", groups=3)


def test_init_from_takes_one_members_weights_and_normaliser(finished):
    start_from = {"init_from": {"run": finished, "member": 1}, "seed": 5}
    trainer, source = jaxrl.Trainer(config_of("ppo", start_from)), jaxrl.load(finished)
    state = trainer.init()
    np.testing.assert_array_equal(state.learner.weights.flat[0], flat_weights(source, 1))
    assert trainer.policy(state).value([2, 1]) == source.policy(1).value([2, 1])
    with pytest.raises(ConfigError, match=r"init_from: .*\[8\] for actor/hidden_0/bias.*\[4\]"):
        jaxrl.train(config_of("ppo", {**start_from, "network.hidden": [4]}))


def test_python_envs_that_cannot_be_saved_restart_and_say_so(tmp_path, capsys):
    config = config_for("ppo", {"env": {"id": "tests.probes:Unsaveable", "kwargs": {"length": 6}}})
    jaxrl.train(config, out=tmp_path, callbacks=[stop_at(1)])
    run = jaxrl.train(config, out=tmp_path, resume=True)
    assert "episodes start again" in capsys.readouterr().err
    assert (run.metrics.episodes.tolist(), run.summary[0]["train_return"]) == ([0, 0, 2, 4], 6)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_a_second_writer_is_refused(tmp_path, number):
    config, out = (
        config_of("ppo", {"stop.iterations": 10**8, "log.every_iterations": 50}),
        tmp_path / "run",
    )
    with start(
        "train", write_config(tmp_path / "a.yaml", config), "--out", out, "--resume"
    ) as process:
        try:
            wait_for(
                lambda: (
                    (out / "metrics.csv").exists()
                    and (out / "metrics.csv").read_text().count("\n") > 1
                ),
                process,
            )
            with pytest.raises(ConfigError, match="Another process"):
                resume(out)
            process.send_signal(number)
            assert process.wait(100) == 128 + number, process.stdout.read()
        finally:
            process.kill()
    (member,) = jaxrl.load(out).summary
    assert (
        member["stopped_by"] == "interrupted"
        and member["iterations"] == saved_arrays(out)["state.iteration"] >= 50
    )
