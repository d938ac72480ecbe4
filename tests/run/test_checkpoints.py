"""Checkpoints and the log as files, with no training."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxrl import ConfigError, JaxrlError
from jaxrl.storage import arrays, documents
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.table import MetricsTable, check_log, read_metrics
from tests.run.helpers import ROOT

SAMPLE = ROOT / "tests/samples/format-1"
RECORD = json.loads((SAMPLE / "checkpoints/group-0/000001/manifest.json").read_text())


def save(folder, value, keep=1):
    Checkpoints(folder).save({"a": jax.numpy.full((2, 3), value), "b": np.ones(1)}, RECORD, keep)()


def newest(folder):
    return Checkpoints(folder).newest(pytest.fail).arrays("")["a"][0, 0]


@pytest.mark.parametrize(
    "name", ["lr[0.1]/a**b", "t?a/{y}%25#", "é 'x\"\\&;=$", os.fsdecode(b"caf\xe9"), "a.__lock"]
)
def test_any_legal_path_holds_checkpoints(tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrays, "_LARGE", 20)
    for value in (1, 2):
        save(tmp_path / name, value)
    assert newest(tmp_path / name) == 2
    assert [path.name for path in (tmp_path / name).iterdir()] == ["000002"]
    assert newest((tmp_path / name).rename(tmp_path / "plain")) == 2


def test_a_checkpoint_that_the_first_release_wrote_under_brackets_opens(tmp_path):
    group = shutil.copytree(SAMPLE / "checkpoints/group-0", tmp_path / "lr[0.1]")
    expected = Checkpoints(group).newest(pytest.fail).arrays("")
    # It never made the index of all processes' parts.
    (group / "000001/arrays/manifest.ocdbt").unlink()
    shutil.rmtree(group / "000001/arrays/d")
    sums = {k: v for k, v in RECORD["checksums"].items() if (group / "000001" / k).exists()}
    (group / "000001/manifest.json").write_text(json.dumps(RECORD | {"checksums": sums}))
    np.testing.assert_equal(dict(Checkpoints(group).newest(pytest.fail).arrays("")), dict(expected))


def test_a_checkpoint_that_does_not_restore_replaces_no_other(tmp_path, monkeypatch):
    save(tmp_path, 1)
    start = arrays.start_writing
    monkeypatch.setattr(arrays, "start_writing", lambda folder, x: start(folder, {"b": x["b"]}))
    with pytest.raises(JaxrlError, match="Could not write"):
        save(tmp_path, 2)
    assert newest(tmp_path) == 1 and [path.name for path in tmp_path.iterdir()] == ["000001"]


def test_extra_files_are_ignored(tmp_path):
    save(tmp_path, 1)
    for folder in [path for path in (tmp_path, *tmp_path.rglob("*")) if path.is_dir()]:
        for name in (".DS_Store", "._0", "7"):
            (folder / name).write_bytes(b"\0")
    assert newest(tmp_path) == 1


def test_a_damaged_checkpoint_is_named_and_never_removed(tmp_path):
    save(tmp_path, 1)
    for _ in range(2):
        save(tmp_path, 2, keep=2)
        (tmp_path / "000002/manifest.json").write_text('{"format": 1}')
        store, warnings = Checkpoints(tmp_path), []
        assert store.newest(warnings.append).path.name == "000001"
        assert "manifest.json: the key members is missing" in warnings[0]
        store.set_aside_damaged()
    assert len(list(tmp_path.glob("000002.damaged*"))) == 2


def test_a_failed_write_gives_one_message(tmp_path):
    # What Orbax leaves unfinished depends on timing and on which file fails, so many writes fail.
    script = """
import pathlib, resource, jax, jaxrl
from jaxrl.storage.checkpoints import Checkpoints
arrays = {str(i): jax.random.uniform(jax.random.key(i), (9, 9999)) for i in range(20)}
for attempt in range(150):
    resource.setrlimit(resource.RLIMIT_FSIZE, ((20_000, 2_000, 100)[attempt % 3], 20_000))
    try:
        Checkpoints(pathlib.Path(str(attempt))).save(arrays, {}, 1)()
    except jaxrl.JaxrlError as error:
        print(error)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    causes = [line.partition(". Free some space")[0] for line in done.stdout.splitlines()]
    assert causes == [f"Could not write {attempt}: File too large" for attempt in range(150)]
    # Writes that were still under way may make `partial` again. The next save clears it.
    assert {path.name for path in tmp_path.glob("*/*")} <= {"partial"}
    Checkpoints(tmp_path / "0").save({"x": np.zeros(3)}, {}, 1)()
    assert [path.name for path in (tmp_path / "0").iterdir()] == ["000001"]


@pytest.mark.parametrize("shape", [(3, 600, 1000), (600, 4, 1000)])
def test_a_large_array_comes_back_in_blocks_on_other_devices_with_padding(
    tmp_path, monkeypatch, shape
):
    monkeypatch.setattr(arrays, "_BLOCK", 2**20)
    monkeypatch.setattr(arrays, "_LARGE", 2**20)
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    devices = np.array(jax.devices()[:4]).reshape(min(2, jax.device_count()), -1)
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("x", "y")), jax.P("x", "y"))
    split = jax.device_put(values, jax.NamedSharding(sharding.mesh, jax.P(None, "y")))
    Checkpoints(tmp_path).save({"a": split, "b": values, "c": values[0, 0]}, RECORD, 1)()
    np.testing.assert_array_equal(
        Checkpoints(tmp_path).newest(pytest.fail).arrays("b")["b"], values
    )
    rows = np.minimum(np.arange(len(values) // 2 * 2 + 2), len(values) - 1)
    stored = Checkpoints(tmp_path).newest(pytest.fail).stored("a")["a"]
    np.testing.assert_array_equal(arrays.to_devices(stored, rows, sharding), values[rows])


@pytest.mark.parametrize(
    ("name", "kind", "path"),
    [
        ("run.json", documents.RunLayout, "groups"),
        ("run.json", documents.RunLayout, "groups.1.parameters"),
        ("summary.json", documents.Summary, "members.0.stopped_by"),
        ("summary.json", documents.Summary, "format"),
        ("checkpoints/group-0/000001/manifest.json", documents.Manifest, "logged"),
    ],
)
def test_a_missing_key_is_named(tmp_path, name, kind, path):
    data = holder = json.loads((SAMPLE / name).read_text())
    *parents, last = path.split(".")
    for key in parents:
        holder = holder[int(key) if key.isdigit() else key]
    del holder[last]
    (tmp_path / "a.json").write_text(json.dumps(data))
    with pytest.raises(ConfigError, match=rf"a\.json: the key {path} is missing\. Restore"):
        documents.read(tmp_path / "a.json", kind)


LOG = "member,iteration,x\n0,1,0.5\n0,2,\n0,3,7\n"


@pytest.mark.parametrize(
    "text",
    [
        LOG + "0,4",
        LOG.rstrip(),
        "\ufeff" + LOG.replace("\n", "\r\n") + ",,\r\n\r\n",
        LOG.replace("\n", "\r"),
        LOG.replace("0,", '"0",').replace("member", '"member"'),
        "x,iteration,member\n0.5,1,0\n,2,0\n7,3,0\n8,4,0\n",
    ],
)
def test_a_log_as_an_editor_saves_it_keeps_every_row(tmp_path, text):
    (path := tmp_path / "metrics.csv").write_bytes(text.encode())
    table = MetricsTable(path, ["member", "iteration", "x"], {0: 3})
    table.append({"member": np.array([0]), "iteration": np.array([4]), "x": np.array([9.0])})
    log = read_metrics(path).fillna(-1)
    assert (log.iteration.tolist(), log.x.tolist()) == ([1, 2, 3, 4], [0.5, -1, 7, 9])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LOG.replace(",", ";").encode(), "names no column member"),
        (LOG.replace(",", "\t").encode(), "names no column member"),
        (LOG.encode("utf-16"), "names no column member"),
        (LOG.partition("\n")[2].encode(), "names no column member"),
        (LOG.replace("0.5", "0,5").encode(), "line 2 is not a row of 3 cells"),
        (LOG.replace("0,2,", "mean,2,").encode(), "line 3 is not a row"),
    ],
)
@pytest.mark.parametrize("logged", [{}, {0: 3}])
def test_a_log_that_cannot_be_understood_is_never_overwritten(tmp_path, content, cause, logged):
    (path := tmp_path / "metrics.csv").write_bytes(content)
    for attempt in (check_log, lambda path: MetricsTable(path, ["member", "iteration"], logged)):
        with pytest.raises(ConfigError, match=cause):
            attempt(path)
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]
