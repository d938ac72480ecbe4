"""The check in its child process, where emulated kernels crash and hang for real."""

import json
import os
import shlex
import subprocess
import sys

import jax
import pytest

from jaxrl.accel.cuda.check import child
from jaxrl.config.loading import resolved_yaml
from tests.accel.cuda import miscompile
from tests.accel.cuda.test_choice import choose, languages
from tests.probes import config_for
from tests.run.helpers import ROOT

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they need the emulator")
ROLLOUT = "  load_towers(&s.policy,"
UPDATE = "  Owned owned;\n  owned.load(s, b.places, b.arrays);"


@pytest.fixture(autouse=True)
def _own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def plant(monkeypatch, faults):
    """Have the compiler put some code in front of these places in the source."""
    pairs = [text for place, code in faults.items() for text in (place, code + place)]
    monkeypatch.setenv("CXX", shlex.join([sys.executable, miscompile.__file__, *pairs, "--"]))


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_a_crash_and_a_hang_mean_xla_and_one_warning_on_that_same_start(monkeypatch):
    plant(monkeypatch, {ROLLOUT: "*(volatile int*)8 = 0;", UPDATE: "for (volatile int i = 1; i;);"})
    monkeypatch.setitem(child.CALL_SECONDS, "cpu", 10)
    first = choose()
    monkeypatch.setattr(child, "run", None)  # the second start remembers
    for choice in (first, choose()):
        (warning,) = choice.warnings
        assert "rollout kernel: its check crashed with SIGSEGV" in warning
        assert "update kernel: its check did not end within 10 s" in warning
        assert languages(choice) == {"values": "CUDA"}


@pytest.mark.slow
def test_the_command_checks_anew_and_a_run_then_trains_on_the_checked_kernel(monkeypatch, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(resolved_yaml(config_for("dqn", {"num_seeds": 3})))
    with monkeypatch.context() as patch:
        plant(patch, {"struct Learner {": "nonsense "})
        failed = run("-m", "jaxrl", "check", config)
    assert failed.returncode == 1 and "update: FAILED: it failed to compile" in failed.stdout
    passed = run("-m", "jaxrl", "check", config)
    assert passed.returncode == 0 and "update: passed" in passed.stdout
    assert "core: no kernel (the network has no core)" in passed.stdout
    run("-m", "jaxrl", "train", config, "runtime.kernels=on", "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert "it agreed with XLA" in summary["groups"][0]["kernels"]["update"]["reason"]


def test_where_a_gpu_admits_one_process_the_check_ends_before_the_run_opens_it():
    script = """if True:
        from jax._src import xla_bridge
        import jaxrl
        from jaxrl.accel.cuda.check import child
        from jaxrl.accel.cuda import driver

        def run(plan, run=child.run):
            outcomes = [check.outcome for check in run(plan) if check.verdict]
            print(outcomes, xla_bridge.backends_are_initialized())

        child.run, driver.admits_one_process = run, lambda: True
        config = {"env.id": "CartPole-v1", "agent.name": "dqn", "agent.batch_size": 8}
        for _ in range(2):
            jaxrl.train(config | {"stop.iterations": 1, "evaluate.episodes": 0}, progress=False)
    """
    done = run("-c", script)
    assert (done.returncode, done.stdout) == (0, f"['passed'] False{os.linesep}"), done.stderr
