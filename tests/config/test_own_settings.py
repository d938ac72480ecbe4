"""What the user has set for JAX, XLA or Weights & Biases holds."""

import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.sections import RuntimeConfig
from jaxrl.plan import runtime
from jaxrl.storage.sinks import WeightsAndBiases


def test_a_file_of_xla_flags_and_jaxs_variables_hold(tmp_path):
    (tmp_path / "flags").write_text("--xla_force_host_platform_device_count=3\n")
    script = (
        "import jax; from jaxrl.plan import runtime; from jaxrl.accel.cpu import inlining\n"
        "from jaxrl.config.sections import RuntimeConfig\n"
        "runtime.start(RuntimeConfig())\n"
        "print(jax.device_count(), jax.config.jax_enable_compilation_cache, inlining.available())"
    )
    variables = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": str(tmp_path / "flags"),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert printed.split() == ["3", "False", "True"]
    assert not (tmp_path / "jaxrl").exists()


def test_a_missing_file_of_flags_is_left_for_xla_to_report(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "missing.txt")
    runtime.set_cpu_flags()
    assert os.environ["XLA_FLAGS"] == "missing.txt"


def test_options_set_in_jax_config_hold():
    switch, least = "jax_enable_compilation_cache", "jax_persistent_cache_min_compile_time_secs"

    def after(wanted):
        runtime.start(RuntimeConfig(compile_cache=wanted))
        return jax.config.values[switch]

    before = {name: jax.config.values[name] for name in (switch, least)}
    try:
        jax.config.update(switch, True)
        assert [after(False), after(False), after(True)] == [False, False, True]
        jax.config.update(switch, False)
        jax.config.update(least, 7.0)
        assert [after(True), after(False), after(True)] == [False, False, False]
        assert jax.config.values[least] == 7
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def test_a_peer_that_never_joins_gets_a_message(tmp_path):
    def alone(process_id):
        with socket.create_server(("127.0.0.1", 0)) as free:
            keys = f"coordinator: '127.0.0.1:{free.getsockname()[1]}', num_processes: 2"
        setting = f"runtime.distributed={{{keys}, process_id: {process_id}, timeout_seconds: 2}}"
        command = [sys.executable, "-m", "jaxrl", "train", "ppo_cartpole", setting]
        return subprocess.Popen([*command, "--out", tmp_path], stderr=subprocess.PIPE, text=True)

    processes = [alone(0), alone(1)]
    try:
        for process in processes:
            errors = process.communicate(timeout=120)[1]
            assert "Error: runtime.distributed: not all 2 processes joined at 127.0.0.1" in errors
            assert process.returncode == 1, errors
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    (tmp_path / "run.json").touch()
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock(run=None, Settings=dict))
    return sys.modules["wandb"]


def logged(config, folder):
    sink = WeightsAndBiases(config, folder)
    sink.write("member_0", 8, {"loss": 1.0})
    sink.close()


def with_wandb(value):
    return load_config("ppo_cartpole", {"log.wandb": value})


def test_wandb_without_settings(wandb, tmp_path):
    logged(with_wandb(True), tmp_path)
    given = wandb.init.call_args.kwargs
    assert (given["project"], given["resume"], given["name"]) == ("jaxrl", "allow", tmp_path.name)
    assert "mode" not in given and wandb.init.return_value.finish.called


@pytest.mark.parametrize("name", ["MODE", "PROJECT", "NAME", "DIR", "RUN_ID", "RESUME", "CONSOLE"])
def test_a_variable_of_wandb_is_not_overruled(wandb, monkeypatch, tmp_path, read, name):
    monkeypatch.setenv(f"WANDB_{name}", "offline")
    logged(read(resolved_yaml(with_wandb(True))), tmp_path)
    given = wandb.init.call_args.kwargs
    assert name.lower().removeprefix("run_") not in {**given, **given["settings"]}


def test_a_chosen_mode_beats_the_variable_but_an_old_default_does_not(
    wandb, monkeypatch, tmp_path, read
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    text = resolved_yaml(with_wandb({"mode": "online"}))
    logged(read(text), tmp_path)
    assert wandb.init.call_args.kwargs["mode"] == "online"
    of_first_release = re.sub(r"  (image_layout|scale_images): .*\n", "", text)
    logged(read(of_first_release), tmp_path)
    assert "mode" not in wandb.init.call_args.kwargs


def test_a_callers_own_run_is_left_open(wandb, tmp_path):
    wandb.run = mock.Mock(settings=SimpleNamespace(project="theirs", mode="online"))
    logged(with_wandb(True), tmp_path)
    wandb.run.log.assert_called_once_with({"member_0/loss": 1.0})
    assert not wandb.init.called

    logged(with_wandb({"mode": "offline"}), tmp_path)
    assert wandb.init.call_args.kwargs["reinit"] == "create_new"
    assert wandb.run.log.call_count == 1 and not wandb.run.finish.called
