import subprocess
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl import kernels
from jaxrl.kernels import backend
from tests.kernels.reference import assert_lowers

X = np.arange(15, dtype=np.float32).reshape(3, 5)


def row_sums(x):
    def kernel(block, source, target):
        rows = backend.Span(block[0] * 2, 2)
        backend.store(target, backend.load(source, rows, backend.Span(0, 16)).sum(1), rows)

    return backend.launch(kernel, x, jax.ShapeDtypeStruct((3,), x.dtype), (2,), 1)


def test_spans_are_masked_at_the_end_of_each_axis():
    np.testing.assert_array_equal(row_sums(X), X.sum(1))


def test_forced_lowering_does_not_share_traces_with_the_interpreter():
    jitted = jax.jit(row_sums)
    jitted(X)
    assert_lowers(jitted, X)
    np.testing.assert_array_equal(jitted(X), X.sum(1))


def test_nothing_warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_lowers(lambda x: row_sums(x + 1), X)
    assert [str(warning.message) for warning in caught] == []


@pytest.mark.parametrize(
    ("platform", "kind", "capability"),
    [("gpu", "Tesla T4", "7.5"), ("gpu", "MI300X", "gfx942"), ("tpu", "TPU v5", "")],
)
def test_declines_other_accelerators(monkeypatch, platform, kind, capability):
    device = types.SimpleNamespace(
        platform=platform, device_kind=kind, compute_capability=capability
    )
    monkeypatch.setattr(backend, "_device", lambda: device)
    with pytest.raises(kernels.Unsupported, match=f"this device is {kind}"):
        row_sums(X)


def test_imports_and_declines_without_the_back_end():
    script = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import numpy as np
from jaxrl import kernels
x = np.ones((1, 1, 1), np.float32)
try:
    kernels.recurrent_forward(lambda state, *_: state, x, (x,), x[0], (x[0],))
except kernels.Unsupported as reason:
    print(reason)
"""
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert "no Triton back end" in printed
