import jax
import pytest

from tests.running.helpers import ROOT

RUN = ROOT / "tests/samples/format-1-own-envs/dqn"


@pytest.mark.parametrize("suffix", ["onnx", "ONNX", "pt", "tflite", "npz", "json", "bin.gz"])
def test_no_file_belies_its_suffix(cli, tmp_path, suffix):
    result = cli("export", RUN, "--out", tmp_path / f"m.{suffix}")
    assert result.status == 2 and "End --out in .bin" in result.err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.jax", "onnx", "gamma-0.99"])
def test_any_other_name_will_do(cli, tmp_path, name):
    assert cli("export", RUN, "--out", tmp_path / name).status == 0
    assert "cpu" in jax.export.deserialize(bytearray((tmp_path / name).read_bytes())).platforms
