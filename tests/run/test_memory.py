"""The memory that a run states, and the limits that it heeds. `bench/memory.py` measures peaks."""

import json
import resource
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl import ConfigError
from jaxrl.config.sweeps import members
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.plan import capacity
from jaxrl.plan.batches import Builder
from jaxrl.plan.capacity import Capacity
from jaxrl.plan.description import make_plan
from jaxrl.plan.explanation import explain
from jaxrl.storage.checkpoints import Checkpoints
from tests.compiler import users_environment
from tests.probes import Numbered, config_for
from tests.run.helpers import ROOT, write_config

on_linux = pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's accounts")


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(
        Capacity, "now", lambda: Capacity(5 * 10**8, 2 * 10**9, None, "this machine")
    )


def test_too_much_memory_is_refused_or_split(small_machine):
    message = (
        r"agent.replay_capacity: one member needs about 40.6 GB .*\(40 GB each for replay\), and "
        "this machine allows 2 GB"
    )
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(config_for("dqn", {"agent.replay_capacity": 10**9}))
    changes = {"agent.replay_capacity": 10**6, "num_seeds": 50, "runtime.devices": 1}
    batches = Builder().batches(members(config_for("dqn", changes)))
    assert len(batches) == 2 and batches[0].program is batches[1].program
    assert [m.number for batch in batches for m in batch.group.members] == list(range(50))
    assert 5e8 + 25 * 40e6 < batches[0].estimate.stated < 1.7e9


def test_the_compilers_figure_decides_how_many_train_together(small_machine, monkeypatch):
    monkeypatch.setattr(
        JaxProgram, "temporary_bytes", lambda self, _: self.population.each * 4 * 10**8
    )
    changes = {"agent.batch_size": 10**6, "num_seeds": 6, "runtime.devices": 1}
    batches = Builder().batches(members(config_for("dqn", changes)))
    assert [len(batch.group.members) for batch in batches] == [2, 2, 2]
    assert batches[0].estimate.member.working == 460_000_000  # with 15% for libraries


class Wide(Numbered):
    observation_space = gymnasium.spaces.Box(0, np.inf, (64,))

    def look(self):
        return np.sin(self.steps + np.arange(64, dtype=np.float32))


@pytest.mark.parametrize(
    "changes",
    [
        {"num_seeds": 4, "runtime.env_shards": 2, "agent.replay_capacity": 10**5},
        {
            "num_seeds": 2,
            "env": {"id": Wide, "max_episode_steps": 3},
            "agent.replay_capacity": 5000,
        },
    ],
    ids=["steps", "frames"],
)
def test_replay_that_does_not_fit_the_accelerator_trains_the_same_on_the_host(
    tmp_path, monkeypatch, changes
):
    config = config_for("dqn", changes | {"agent.epsilon": 0.5})
    jaxrl.train(config, out=tmp_path / "device")
    monkeypatch.setattr("jaxrl.storage.arrays._LARGE", 10**5)
    monkeypatch.setattr(Capacity, "now", lambda: Capacity(0, 10**10, 10**6, "this machine"))
    assert "so it lives in host memory" in explain(make_plan(Builder().batches(members(config))))
    jaxrl.train(config, {"stop.iterations": 2}, out=tmp_path / "host")
    jaxrl.train(config, out=tmp_path / "host", resume=True)
    ours, theirs = (
        dict(Checkpoints(tmp_path / name / "checkpoints/group-0").newest(print).arrays("state."))
        for name in ("host", "device")
    )
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], 0, 1e-5, err_msg=name)


class Heavy(Numbered):
    def __init__(self):
        super().__init__()
        self.data = bytearray(10**7)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"env.id": Heavy, "collect.num_envs": 500}, "collect.num_envs"),
        ({"env": {"id": Numbered, "workers": 30}, "collect.num_envs": 30}, "env.workers"),
    ],
)
def test_python_envs_and_their_workers_count(small_machine, changes, key):
    with pytest.raises(ConfigError, match=rf"{key}: one member needs about"):
        jaxrl.train(config_for("ppo", changes))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/job/step", {"job/memory.max": 10**9, "job/step/memory.max": "max"}),
        ("3:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_a_containers_limit_is_heeded(tmp_path, monkeypatch, groups, files):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(capacity, "_ROOT", tmp_path)
    found = Capacity.now()
    assert (found.host, found.limited_by) == (10**9, "this container or job")


@on_linux
def test_ulimit_is_heeded():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, before[1])
    )
    try:
        with pytest.raises(ConfigError, match=r"2 GB each for replay\), and ulimit -v allows"):
            jaxrl.train(config_for("dqn", {"agent.replay_capacity": 5 * 10**7}))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@on_linux
def test_saving_and_resuming_hold_replay_once(tmp_path):
    """Of 800 MB, so that a second copy, or half of one, would show."""
    changes = {"agent.replay_capacity": 2 * 10**7, "checkpoint.every_iterations": 3}
    script = """
import json, pathlib, sys, jaxrl
from jaxrl.plan.description import make_plan
from jaxrl.plan.batches import Builder
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
stated = make_plan(Builder().batches(members(load_config(sys.argv[1]))))["memory_bytes"]
for iterations in (4, 5):
    jaxrl.train(sys.argv[1], {"stop.iterations": iterations}, out=sys.argv[2], resume=True)
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps([stated, 1024 * int(peak)]))
"""
    path = write_config(tmp_path / "a.yaml", config_for("dqn", changes))
    command = ["env", "JAX_PLATFORMS=cpu", sys.executable, "-c", script, path, tmp_path / "run"]
    stated, peak = json.loads(subprocess.check_output(command, cwd=ROOT, env=users_environment()))
    assert 8e8 < peak <= stated < 8e8 + 1.3e9
