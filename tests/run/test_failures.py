import resource
import socket
import time

import jax
import psutil
import pytest

import jaxrl
from jaxrl import ConfigError, JaxrlError
from jaxrl.storage import sinks
from tests.probes import Numbered, config_for
from tests.run.helpers import assert_same_run, saved_arrays, start, wait_for, write_config


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_a_folder_that_holds_something_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for resume in (False, True):
        with pytest.raises(ConfigError, match=f"has a {name}"):
            jaxrl.train(config_for(), out=tmp_path, resume=resume)
    with pytest.raises(JaxrlError, match=r"Could not write .*choose a writable folder"):
        jaxrl.train(config_for(), out=tmp_path / name / "run")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_full_disk_harms_no_earlier_checkpoint(tmp_path):
    config = config_for(
        "ppo", {"network.hidden": [64, 64], "checkpoint": {"every_iterations": 1, "keep": 1}}
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(progress):
        if progress.iteration == 3:
            second = tmp_path / "run/checkpoints/group-0/000002"
            while not second.exists():
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    try:
        with pytest.raises(JaxrlError, match=r"Could not write .*Free some space"):
            jaxrl.train(config, out=tmp_path / "run", callbacks=[fill_the_disk], progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_arrays(tmp_path / "run")["state.iteration"] == 2
    jaxrl.train(config, out=tmp_path / "run", resume=True)
    jaxrl.train(config, out=tmp_path / "whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_an_env_that_raises_leaves_its_traceback_a_checkpoint_and_no_process(tmp_path):
    env = {"id": "tests.probes:Numbered", "kwargs": {"crash_at": 10}, "workers": 2}
    before = psutil.Process().children()
    with pytest.raises(
        JaxrlError, match=r'(?s)probes\.py", line \d+, in step.*the simulator broke'
    ):
        jaxrl.train(config_for("ppo", {"env": env, "checkpoint.every_iterations": 1}), out=tmp_path)
    assert psutil.Process().children() == before
    assert saved_arrays(tmp_path)["state.iteration"] == 2


def test_scales_far_from_1_are_warned_of(capsys):
    jaxrl.train(config_for(offset=1000, reward=5000))
    errors = capsys.readouterr().err
    assert (
        errors.count("Observations reach about 1e+03")
        == errors.count("Set agent.reward_scale to 2e-04")
        == 1
    )


def test_rewards_that_become_small_are_not_warned_of(capsys):
    class Settling(Numbered):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -1.0 if self.steps <= 2 else -1e-5, *rest

    run = jaxrl.train(config_for("ppo", {"env": {"id": Settling}, "log.every_iterations": 1}))
    assert run.metrics["reward_size"].iloc[-1] == pytest.approx(1e-5)
    assert "reward_scale" not in capsys.readouterr().err


def test_both_sinks_get_the_rows(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    jaxrl.train(
        config_for("ppo", {"log": {"tensorboard": True, "wandb": {"mode": "offline"}}}),
        out=tmp_path / "run",
    )
    pytest.importorskip("wandb").teardown()
    (events,), (history,) = (
        list(tmp_path.glob(pattern))
        for pattern in ("run/tensorboard/*", "run/wandb/offline-*/*.wandb")
    )
    assert events.read_bytes().count(b"train_return/member_0") == 4
    assert history.read_bytes().count(b"member_0/train_return") >= 4


def test_a_failing_sink_does_not_end_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sinks.TensorBoard, "write", lambda *_: 1 / 0)
    run = jaxrl.train(config_for("ppo", {"log.tensorboard": True}), out=tmp_path)
    assert len(run.metrics) == 4
    assert capsys.readouterr().err.count("log.tensorboard failed") == 1


@pytest.mark.timeout(600)
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the processes would share one GPU")
@pytest.mark.slow
def test_two_processes_survive_the_kill_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    changes = {
        "num_seeds": 3,
        "stop.iterations": 12,
        "checkpoint.every_iterations": 2,
        "evaluate.episodes": 2,
    }
    config = config_for("ppo", changes, bonus=1, tags=1)
    path, out = write_config(tmp_path / "a.yaml", config), tmp_path / "run"

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        keys = f"coordinator: '127.0.0.1:{port}', num_processes: 2, timeout_seconds: 15"
        return [
            start(
                "train",
                path,
                f"runtime.distributed={{{keys}, process_id: {i}}}",
                "--out",
                out,
                "--resume",
            )
            for i in range(2)
        ]

    processes = launch()
    try:
        wait_for((out / "checkpoints/group-0/000001").exists, processes[0])
        processes[1].kill()
        assert processes[0].wait(150) != 0
        assert saved_arrays(out)["state.iteration"].max() < 12
        processes += launch()
        assert [process.wait(200) for process in processes[2:]] == [0, 0], processes[
            2
        ].stdout.read()
        assert ["Run folder" in process.stdout.read() for process in processes[2:]] == [True, False]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    jaxrl.train(config, {"runtime.devices": 2}, out=tmp_path / "whole")
    assert_same_run(out, tmp_path / "whole")
