"""Run folders and exported policies that the first release wrote open, act and resume as they did.

Each `expected.json` holds what that release itself gave. Never write a sample again.
"""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.storage.checkpoints import Checkpoints
from tests.running.helpers import ROOT

SAMPLES = ROOT / "tests/samples"
RUNS = ["ppo", "ppo-python", "dqn", "pqn"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return shutil.copytree(SAMPLES / "format-1-own-envs", tmp_path_factory.mktemp("a") / "moved")


def expected_of(folder):
    expected = json.loads((folder / "expected.json").read_text())
    obs = np.array(expected["obs"])
    return expected, obs.astype(np.uint8 if obs.dtype.kind == "i" else np.float32)


def assert_acts_as(run, obs, expected):
    found = {
        "actions": run.policy()(obs)[0],
        "values": run.policy().value(obs),
        "train_return": run.metrics.train_return,
        "eval_return": run.summary[0]["eval_return"],
    }
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], atol=2e-3, err_msg=name)


@pytest.mark.parametrize("name", RUNS)
def test_a_sample_and_its_export_give_the_same_actions(name):
    folder = SAMPLES / "format-1-own-envs" / name
    expected, obs = expected_of(folder)
    assert_acts_as(jaxrl.load(folder), obs, expected["saved"])
    exported = jax.export.deserialize(bytearray((folder / "policy.bin").read_bytes()))
    actions, _ = exported.call(obs, np.zeros((len(obs), 0), np.float32))
    np.testing.assert_allclose(actions, expected["saved"]["actions"], atol=2e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_sample_resumes_elsewhere_to_the_same_result(project, name):
    folder = project / name
    expected, obs = expected_of(folder)
    jaxrl.train(folder, {"stop.env_steps": 80}, out=folder, resume=True, progress=False)
    assert_acts_as(jaxrl.load(folder), obs, expected["at_80_env_steps"])


def test_no_sample_holds_a_machines_path():
    contents = [
        path.read_bytes() for path in SAMPLES.rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    for group in SAMPLES.rglob("group-*"):  # arrays are compressed on disk
        contents += [x.tobytes() for x in Checkpoints(group).newest(print).arrays("").values()]
    assert not any(re.search(rb"/(tmp|home|work|usr|opt|Users)/", each) for each in contents)
