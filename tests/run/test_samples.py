"""Run folders and exported policies that earlier releases wrote open, act and resume as they did.

Each `expected.json` holds what that release itself gave. Never write a sample again.
"""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.storage.checkpoints import Checkpoints
from tests.run.helpers import ROOT

SAMPLES = ROOT / "tests/samples"
FIRST = [f"format-1-own-envs/{name}" for name in ("ppo", "ppo-python", "dqn", "pqn")]
SECOND = [f"format-1-second-release/{x}" for x in ("ppo-dict", "sac-constant", "dqn-categorical")]


def expected_of(folder):
    expected = json.loads((folder / "expected.json").read_text())
    obs = np.array(expected["obs"])
    return expected, obs.astype(np.uint8 if obs.dtype.kind == "i" else np.float32)


def assert_close(found, expected, name, atol=2e-3):
    """An action may be a dict of arrays."""
    parts = expected if isinstance(expected, dict) else {"": expected}
    for key, part in parts.items():
        np.testing.assert_allclose(found[key] if key else found, part, atol=atol, err_msg=name)


def assert_acts_as(run, obs, expected):
    policy = run.policy()
    found = {
        "actions": policy(obs)[0],
        "values": policy.value(obs) if "values" in expected else None,
        "train_return": run.metrics.train_return,
        "eval_return": run.summary[0]["eval_return"],
    }
    for name, value in expected.items():
        assert_close(found[name], value, name)


@pytest.mark.parametrize("name", FIRST + SECOND)
def test_a_sample_and_its_export_give_the_same_actions(name):
    folder = SAMPLES / name
    expected, obs = expected_of(folder)
    assert_acts_as(jaxrl.load(folder), obs, expected["saved"])
    exported = jax.export.deserialize(bytearray((folder / "policy.bin").read_bytes()))
    actions, _ = exported.call(obs, np.zeros((len(obs), 0), np.float32))
    assert_close(actions, expected["saved"]["actions"], "policy.bin")


@pytest.mark.parametrize("name", SECOND)
def test_a_sample_gives_the_same_onnx_policy_as_it_did(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    expected, obs = expected_of(SAMPLES / name)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(SAMPLES / name), "--out", str(tmp_path / "policy.onnx")])
    actions = expected["saved"]["actions"]
    for folder in (SAMPLES / name, tmp_path):
        session = runtime.InferenceSession(folder / "policy.onnx")
        *found, _ = session.run(None, {"obs": obs, "carry": np.zeros((len(obs), 0), np.float32)})
        named = dict(zip(actions, found, strict=True)) if isinstance(actions, dict) else found[0]
        assert_close(named, actions, str(folder))


@pytest.mark.parametrize("name", FIRST + SECOND)
def test_a_sample_resumes_elsewhere_to_the_same_result(name, tmp_path):
    """The first release's samples had finished at 40 env steps, and the second's were stopped."""
    shutil.copy((SAMPLES / name).parent / "envs.py", tmp_path)
    folder = shutil.copytree(SAMPLES / name, tmp_path / "run")
    expected, obs = expected_of(folder)
    longer = {"stop.env_steps": 80, "schedule_budget.env_steps": 40} if name in FIRST else {}
    jaxrl.train(folder, longer, out=folder, resume=True, progress=False)
    if "constant" in name:  # more training mends the magnifying of an input that never varied
        first, *others, _ = expected["at_80_env_steps"]["actions"]
        assert_close(jaxrl.load(folder).policy()(obs)[0], [first, *others, first], name, 0.02)
    else:
        assert_acts_as(jaxrl.load(folder), obs, expected["at_80_env_steps"])


def test_an_extension_that_the_second_release_left_at_a_rate_of_0_learns(tmp_path):
    shutil.copy(SAMPLES / "format-1-second-release/envs.py", tmp_path)
    folder = shutil.copytree(SAMPLES / SECOND[0], tmp_path / "run")
    for file in folder.glob("config*.yaml"):
        text = file.read_text().replace(": 0.05", ": {unit: fraction, linear: {0: 0.04, 1: 0}}")
        file.write_text(text.replace("env_steps: null", "env_steps: 40"))
    assert jaxrl.load(folder).config.schedule_budget.env_steps == 40
    run = jaxrl.train(folder, out=folder, resume=True, progress=False)
    assert run.metrics.learning_rate.tolist()[2:] == pytest.approx([0.02, 0.01])


def test_no_sample_holds_a_machines_path():
    contents = [
        path.read_bytes() for path in SAMPLES.rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    for group in SAMPLES.rglob("group-*"):  # arrays are compressed on disk
        contents += [x.tobytes() for x in Checkpoints(group).newest(print).arrays("").values()]
    assert not any(re.search(rb"/(tmp|home|work|usr|opt|Users)/", each) for each in contents)
