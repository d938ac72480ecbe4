import sys

import jax
import numpy as np
import onnxruntime
import pytest

import jaxrl
from tests.run.helpers import ROOT

RUN = ROOT / "tests/samples/format-1-own-envs/dqn"


@pytest.mark.parametrize("suffix", ["ort", "PT", "pt", "tflite", "npz", "json", "bin.gz", "99"])
def test_no_file_belies_its_suffix(cli, tmp_path, suffix):
    result = cli("export", RUN, "--out", tmp_path / f"m.{suffix}")
    assert result.status == 2 and "End --out in .onnx for ONNX, or in .bin" in result.err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.jax", "gamma-0.99.BIN"])
def test_a_file_for_jax_has_either_ending(cli, tmp_path, name):
    assert cli("export", RUN, "--out", tmp_path / name).status == 0
    assert "cpu" in jax.export.deserialize(bytearray((tmp_path / name).read_bytes())).platforms


def test_a_released_run_is_exported_as_onnx(cli, tmp_path):
    assert cli("export", RUN, "--out", tmp_path / "m.ONNX").status == 0
    session, policy = onnxruntime.InferenceSession(tmp_path / "m.ONNX"), jaxrl.load(RUN).policy()
    shape = session.get_inputs()[0].shape[1:]
    obs = np.random.default_rng(0).integers(256, size=(9, *shape), dtype=np.uint8)
    carry = np.zeros_like(policy(obs)[1])
    action, _ = session.run(["action", "next_carry"], {"obs": obs, "carry": carry})
    np.testing.assert_array_equal(action, policy(obs)[0])


def test_the_batch_size_can_be_fixed(cli, tmp_path):
    assert cli("export", RUN, "--out", tmp_path / "m.bin", "--batch", 5).status == 0
    program = jax.export.deserialize(bytearray((tmp_path / "m.bin").read_bytes()))
    assert {x.shape[0] for x in program.in_avals} == {5}
    result = cli("export", RUN, "--out", tmp_path / "m.onnx", "--batch", 0)
    assert result.status == 2 and "batch: expected a whole number from 1" in result.err


def test_onnx_without_its_extra_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("export", RUN, "--out", tmp_path / "m.onnx")
    assert result.status == 2 and 'pip install ".[onnx]"' in result.err
