"""Which stages take kernels, on a GPU that is only described: they run wherever JAX does."""

import os
import signal
import subprocess
import sys
import types

import jax
import pytest

import jaxrl
from jaxrl.build import checks, paths
from jaxrl.build.groups import EnvCache, make_groups
from jaxrl.config.sweeps import members
from jaxrl.kernels import emulator, files
from jaxrl.kernels.verdicts import launches
from jaxrl.training.population import Population
from jaxrl.training.program import Program
from tests.probes import config_for
from tests.running.helpers import ROOT, stop_at

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about the CPU")
ALL_CUDA = dict.fromkeys(("rollout", "values", "update", "gradient"), "CUDA")
ON_XLA = {stage: {"path": "xla"} for stage in paths.STAGES}


@pytest.fixture(autouse=True)
def _own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def choose(changes=None, name="ppo", before=None, kind="NVIDIA L4", capability="8.9", **options):
    (group,) = make_groups(members(config_for(name, changes, tags=1)), EnvCache())
    gpu = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    return paths.choose(group, gpu, 2, before, **options)


def only(stage):
    """Paths from before that leave one stage to be chosen, which keeps a test short."""
    return {**ON_XLA, stage: {"path": "kernel", "language": "CUDA"}}


def languages(choice):
    return {stage: path.language for stage, path in choice.paths.items() if path.language}


def alter(monkeypatch, file, old, new):
    read = files.read
    assert old in read(file)
    monkeypatch.setattr(files, "read", lambda name: read(name).replace(old, new))


def test_auto_takes_each_kernel_after_one_check_for_each_source_and_device(monkeypatch):
    choice = choose()
    assert (languages(choice), choice.warnings) == (ALL_CUDA, [])
    assert choice.to_json()["gradient"]["reason"] == "the update kernel covers it"
    assert "agreed with XLA" in choice.to_json()["update"]["reason"]
    checked = []
    monkeypatch.setattr(checks, "_compile", lambda traced: None)
    monkeypatch.setattr(checks, "_run", lambda trial, *_: checked.append(trial.stage) or "passed")
    assert languages(choose({"agent.learning_rate": 0.5, "seed": 7})) == ALL_CUDA
    assert checked == []
    choose({"agent.clip_value": False})
    assert checked == ["update"]
    choose(kind="NVIDIA A10")
    assert checked == ["update", "rollout", "values", "update"]


@pytest.mark.parametrize(("name", "count"), [("ppo", 4), ("pqn", 4), ("dqn", 1)])
def test_the_sources_that_are_checked_are_those_that_train(monkeypatch, name, count):
    def sources(traced):
        return {launch.source for launch in launches(traced.jaxpr)}

    checked = []
    monkeypatch.setattr(checks, "failures", lambda trials: [checked.append(t) for t in trials])
    normalized = {"agent.normalize_observations": name != "dqn"}
    choice = choose({"env.id": "CartPole-v1", "env.params": None, **normalized}, name)
    group = checked[0].group
    program = Program(choice.setup, Population.plan(1, jax.devices(), 1, True), group.env)
    training = sources(program.trace_chunk(program.population.place(group.hparams())))
    assert len(training) == count and training <= set.union(*(sources(t.traced) for t in checked))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("dqn", {}, ["rollout", "update", "gradient"]),
        ("ppo", {"network.core": "gru"}, ["rollout", "values", "core"]),
    ],
)
def test_auto_checks_and_takes_the_kernels_of_replay_and_of_cores_too(name, changes, expected):
    choice = choose(changes, name)
    assert (languages(choice), choice.warnings) == (dict.fromkeys(expected, "CUDA"), [])


@pytest.mark.parametrize(
    ("stage", "fault", "cause"),
    [
        ("values", ("recurrence.cu", "float total", "flaot total"), "failed to compile"),
        ("rollout", ("narrow.cuh", "fast_tanh(y[e])", "-fast_tanh(y[e])"), "differ from XLA's"),
        ("update", ("gradient.cuh", "times_tanh_slope(own, h)", "own"), "differ from XLA's"),
        pytest.param(
            "values",
            ("values.cu", "  __syncthreads();", "  if (warp) __syncthreads();"),
            "failed to run",
            marks=on_a_cpu,
        ),
    ],
)
def test_a_kernel_that_fails_its_check_gives_one_warning_and_xla(monkeypatch, stage, fault, cause):
    alter(monkeypatch, *fault)
    monkeypatch.setattr(paths, "_absent", lambda _, other: None if other == stage else "not here")
    first = choose()
    monkeypatch.setattr(checks, "_run", None)  # the second start remembers
    for choice in (first, choose()):
        (warning,) = choice.warnings
        assert warning.startswith(f"XLA takes the place of the {stage} kernel") and cause in warning
        assert languages(choice) == {} and cause in choice.to_json()[stage]["reason"]


def test_a_replay_kernel_that_fails_its_check_leaves_all_its_stages_to_xla(monkeypatch):
    alter(monkeypatch, "narrow_replay.cu", "? &s.target :", "? s.pass.towers :")
    choice = choose(name="dqn")
    (warning,) = choice.warnings
    assert languages(choice) == {} and "update kernel: its results differ from XLA's" in warning


def test_the_start_after_a_check_that_killed_the_process_warns_and_takes_xla(tmp_path):
    script = (
        "import os, signal; from jaxrl.build import checks; "
        "from tests.build.test_paths import choose, only; "
        "checks._compile = lambda traced: None; "
        "checks._run = lambda *_: os.kill(os.getpid(), signal.SIGKILL); "
        "choose(before=only('values'))"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    (warning,) = choose(before=only("values")).warnings
    assert "an earlier check of it ended the process" in warning
    os.remove(warning.split("delete ")[1].split(" to check again")[0])
    assert languages(choose(before=only("values"))) == {"values": "CUDA"}


def test_ctrl_c_during_a_check_is_not_held_against_the_kernel(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(checks, "_compile", lambda traced: None)
    monkeypatch.setattr(checks, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        choose(before=only("values"))
    monkeypatch.setattr(checks, "_run", lambda *_: "passed")
    assert languages(choose(before=only("values"))) == {"values": "CUDA"}


def test_a_resumed_run_keeps_its_paths_or_says_why_it_cannot():
    first_release = {"rollout": {"path": "xla"}, "gradient": {"path": "xla"}}
    choice = choose(before=first_release)
    assert (languages(choice), choice.warnings) == ({}, [])
    first_release = {"rollout": {"path": "kernel"}, "gradient": {"path": "kernel"}}
    choice = choose(before=first_release, check=False)
    assert languages(choice) == dict.fromkeys(first_release, "CUDA")
    (warning,) = choice.warnings
    assert "its rollout and gradient: it began on Triton kernels" in warning
    before = choose(check=False).to_json()
    (warning,) = choose(before=before, kind="Tesla T4", capability="7.5").warnings
    assert "cannot keep the path of its rollout, values and update" in warning
    assert "this device is Tesla T4" in warning


@on_a_cpu
def test_resuming_reads_the_paths_in_the_run_folder(tmp_path, capsys):
    config, folder = (
        config_for("ppo", {"runtime.kernels": "on", "num_seeds": 2}, bonus=1, tags=1),
        tmp_path / "run",
    )
    jaxrl.train(config, out=folder, callbacks=[stop_at(2)])
    run = jaxrl.train(config, {"runtime.kernels": "auto"}, out=folder, resume=True)
    assert capsys.readouterr().err.count("cannot keep the path") == 1
    assert run._summary["groups"][0]["kernels"]["update"]["reason"] == "kernels are for GPUs"


@on_a_cpu
def test_with_no_compiler_on_trains_on_xla_with_one_warning(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(emulator, "target", emulator.target.__wrapped__)
    run = jaxrl.train(config_for("ppo", {"runtime.kernels": "on"}))
    assert run.summary[0]["iterations"] == 4
    assert {path["path"] for path in run._summary["groups"][0]["kernels"].values()} == {"xla"}
    assert capsys.readouterr().err.count("no-such-compiler was not found") == 1


def test_on_says_why_nothing_applies():
    with pytest.raises(jaxrl.ConfigError, match=r"no kernel applies.*gradient: .*not gelu"):
        choose({"runtime.kernels": "on", "network.activation": "gelu"})


def test_on_still_trains_with_an_observation_that_is_too_large_for_the_kernels():
    changes = {"env": {"id": "tests.kernels.envs:Cells", "kwargs": {"cells": 2049}, "params": None}}
    (warning,) = choose({**changes, "runtime.kernels": "on"}).warnings
    assert "rollout, values, update and gradient kernels" in warning and "not 2049" in warning
