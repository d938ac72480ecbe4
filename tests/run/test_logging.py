"""Log points inside a chunk, and their text."""

import io

import hypothesis
import hypothesis.extra.numpy as arrays
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.run import chunks
from jaxrl.storage.table import csv_lines
from tests.probes import config_for
from tests.run.helpers import assert_same_run

pytestmark = pytest.mark.usefixtures("kept_programs")


def test_a_chunk_holds_the_log_points_of_every_interval():
    found = chunks.marks(3, 11, np.array([4, 6, 4]), [None], 8)
    assert [(until, due.tolist()) for until, due in found] == [
        (4, [True, False, True]),
        (6, [False, True, False]),
        (8, [True, False, True]),
        (11, [False, False, False]),
    ]
    assert [until for until, _ in chunks.marks(0, 100, np.array([4]), [None], 2)] == [4, 8]


def test_many_log_points_share_a_call_and_give_the_rows_of_one_call_each(tmp_path, monkeypatch):
    sizes, run_chunk = [], JaxProgram.run_chunk

    def counted(program, state, hparams, points):
        sizes.append(len(points))
        return run_chunk(program, state, hparams, points)

    monkeypatch.setattr(JaxProgram, "run_chunk", counted)
    monkeypatch.setattr(chunks.ChunkSizer, "iterations", lambda *_: 1000)
    # Two members stop between log points, in the middle of the chunk.
    changes = {"log.every_iterations": 3, "stop.iterations": 20}
    config = config_for("ppo", {**changes, "sweep": {"stop.episodes": [11, 30, 1000]}})
    run = jaxrl.train(config, out=tmp_path / "together")
    assert sizes[0] == 1 and sizes[1] >= 7 and len(sizes) == 2  # the first only compiles
    assert [member["stopped_by"] for member in run.summary] == ["episodes"] * 2 + ["iterations"]
    assert (run.metrics.groupby("member").seconds.diff().dropna() > 0).all()
    sizes.clear()
    jaxrl.train(config, out=tmp_path / "apart", callbacks=[lambda progress: None])
    assert sizes == [1] * 8
    assert_same_run(tmp_path / "together", tmp_path / "apart")


def test_cells_are_written_as_people_read_them():
    columns = [
        np.int32([0, 1]),
        np.int64([2**53, -3]),
        np.float32([2.5e-4, np.nan]),
        np.float64([4.0, 10.05]),
        np.float32([np.inf, -np.inf]),
        np.int64([7, 8]),
        np.float32([np.nan, 100]),
    ]
    assert csv_lines(columns) == b"0,9007199254740992,0.00025,4,inf,7,\n1,-3,,10.05,-inf,8,100\n"


@hypothesis.given(arrays.arrays(np.float32, (3, 4)))
def test_every_float_comes_back(block):
    text = csv_lines([np.arange(3), *block.T])
    read = pd.read_csv(io.BytesIO(text), header=None, dtype=float)
    expected = np.where(abs(block) == np.finfo(np.float32).max, np.copysign(np.inf, block), block)
    np.testing.assert_array_equal(np.float32(read)[:, 1:], expected)
