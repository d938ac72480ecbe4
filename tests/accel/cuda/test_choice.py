"""Which stages take kernels, on a GPU that is only described: they run wherever JAX does."""

import dataclasses
import types

import jax
import pytest

import jaxrl
from jaxrl import migrate
from jaxrl.accel.cuda import choice as choosing
from jaxrl.accel.cuda import driver
from jaxrl.accel.cuda.check import child, gate, verdicts
from jaxrl.accel.cuda.kernels import TargetGPU, emulator, launches
from jaxrl.accel.cuda.stages import record
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.engine.population import Population
from jaxrl.plan import acceleration
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.plan.setups import make_setup
from tests.probes import config_for
from tests.run.helpers import stop_at

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about the CPU")
ALL_CUDA = dict.fromkeys(("rollout", "values", "update", "gradient"), "CUDA")


@pytest.fixture(autouse=True)
def _own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def choose(changes=None, name="ppo", before=None, kind="NVIDIA L4", capability="8.9", **options):
    (group,) = make_groups(members(config_for(name, changes, tags=1)), EnvCache())
    gpu = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    return acceleration.choose(group, gpu, 2, before, **options)


def languages(choice):
    return {stage: path.language for stage, path in choice.paths.items() if path.language}


@pytest.fixture
def checked(monkeypatch):
    """The stages that have been checked. In place of the child process, each kernel passes."""
    stages = []

    def run(plan, meanwhile):
        found = [dataclasses.replace(check, outcome=verdicts.PASSED) for check, _ in plan()]
        for check in found:
            stages.append(check.stage)
            check.verdict.write(check.outcome)
        return found

    monkeypatch.setattr(child, "run", run)
    return stages


def test_auto_takes_each_kernel_after_one_check_for_each_source(checked):
    choice = choose()
    assert (languages(choice), choice.warnings) == (ALL_CUDA, [])
    assert choice.to_json()["gradient"]["reason"] == "the update kernel covers it"
    assert "agreed with XLA" in choice.to_json()["update"]["reason"]
    assert languages(choose({"agent.learning_rate": 0.5, "seed": 7})) == ALL_CUDA
    assert checked == ["rollout", "values", "update"]
    choose({"agent.clip_value": False})
    assert checked[3:] == ["update"]


def test_a_verdict_holds_for_one_device_driver_and_version_of_jaxrl(monkeypatch, tmp_path):
    found = [verdicts.Verdict.on([], "NVIDIA L4"), verdicts.Verdict.on([], "NVIDIA A10")]
    monkeypatch.setattr(driver, "version", lambda: "999.1")
    monkeypatch.setattr(verdicts, "_own_code", verdicts._own_code.__wrapped__)
    found.append(verdicts.Verdict.on([], "NVIDIA L4"))
    monkeypatch.setattr(verdicts, "_PACKAGE", tmp_path)
    for text in ("x = 1", "x = 2"):
        (tmp_path / "layout.py").write_text(text)
        found.append(verdicts.Verdict.on([], "NVIDIA L4"))
    assert len(set(found)) == 5 and found[-1] == verdicts.Verdict.on([], "NVIDIA L4")


@pytest.mark.parametrize(("name", "count"), [("ppo", 4), ("pqn", 4), ("dqn", 1)])
def test_the_sources_that_are_checked_are_those_that_train(monkeypatch, name, count):
    def sources(traced):
        return {launch.source for launch in launches(traced.jaxpr)}

    checked = []
    monkeypatch.setattr(gate, "failures", lambda trials, _: [checked.append(t) for t in trials])
    normalized = {"agent.normalize_observations": name != "dqn"}
    choice = choose({"env.id": "CartPole-v1", "env.params": None, **normalized}, name)
    group = checked[0].group
    setup = make_setup(group, "gpu", record.stages(group, choice.fused, checked[0].gpu))
    program = JaxProgram(lambda: setup, Population.plan(1, jax.devices(), 1, True))
    training = sources(program.trace_chunk(program.population.place(group.hparams())))
    assert len(training) == count and training <= set.union(*(sources(t.traced) for t in checked))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("dqn", {}, ["rollout", "update", "gradient"]),
        ("ppo", {"network.core": "gru"}, ["rollout", "values", "core"]),
    ],
)
@pytest.mark.usefixtures("checked")
def test_auto_takes_the_kernels_of_replay_and_of_cores_too(name, changes, expected):
    choice = choose(changes, name)
    assert (languages(choice), choice.warnings) == (dict.fromkeys(expected, "CUDA"), [])


def test_a_replay_kernel_that_fails_its_check_leaves_all_its_stages_to_xla(monkeypatch):
    monkeypatch.setattr(gate, "failures", lambda trials, _: ["it is wrong"] * len(trials))
    choice = choose(name="dqn")
    (warning,) = choice.warnings
    assert languages(choice) == {} and "place of the update kernel: it is wrong." in warning


def test_a_gpu_that_is_taken_gives_one_warning_and_no_lasting_verdict(monkeypatch, checked):
    with monkeypatch.context() as patch:
        patch.setattr(driver, "admits_one_process", lambda: True)
        (warning,) = choose(name="dqn").warnings
    assert "admits no second process" in warning and "`jaxrl check`" in warning
    assert (choose(name="dqn").warnings, checked) == ([], ["update"])


WIDE = {"network.hidden": [256, 256]}
TEN_ENVS = {"collect": {"num_envs": 10, "steps_per_env": 1}, "agent.env_steps_per_update": 10}
DQN = {"env.id": "CartPole-v1", "agent.name": "dqn", "stop.env_steps": 100_000} | TEN_ENVS


@pytest.mark.parametrize(
    ("source", "changes", "count", "taken"),
    [
        ("ppo_cartpole", WIDE, 1, {"rollout", "values", "update"}),
        ("ppo_cartpole", WIDE | {"collect.num_envs": 1024}, 1, {"rollout", "values"}),
        (DQN, WIDE, 132, {"update"}),
        (DQN, WIDE, 2, {"rollout", "gradient"}),
        (DQN, {"network.hidden": [64], "agent.batch_size": 513}, 2, {"rollout", "gradient"}),
    ],
)
def test_auto_leaves_to_xla_what_would_lose(source, changes, count, taken):
    (group,) = make_groups(members(load_config(source, changes)), EnvCache())
    declined, trials = choosing.candidates(group, "gpu", TargetGPU(members=count))
    assert set(trials) == taken
    assert "update" in taken or declined["update"].startswith("XLA should be faster here")


def test_on_and_a_resumed_run_take_a_kernel_that_auto_leaves():
    large = {"agent.batch_size": 513}
    forced = choose(large | {"runtime.kernels": "on"}, "dqn")
    assert "auto would leave it to XLA" in forced.paths["update"].reason
    assert "update" in languages(choose(large, "dqn", forced.to_json(), check=False))


def test_a_resumed_run_keeps_its_paths_or_says_why_it_cannot():
    first_release = {"rollout": {"path": "xla"}, "gradient": {"path": "xla"}}
    choice = choose(before=first_release)
    assert (languages(choice), choice.warnings) == ({}, [])
    first_release = {"rollout": {"path": "kernel"}, "gradient": {"path": "kernel"}}
    migrate.document({"format": 1, "groups": [{"kernels": first_release}]})
    choice = choose(before=first_release, check=False)
    assert languages(choice) == dict.fromkeys(first_release, "CUDA")
    (warning,) = choice.warnings
    assert "its rollout and gradient: it began on other kernels" in warning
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
