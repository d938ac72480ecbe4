import importlib
import sys
import types
import warnings

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import kernels
from jaxrl.kernels import backend
from tests.kernels.reference import assert_lowers

X = np.arange(15, dtype=np.float32).reshape(3, 5)


def row_sums(x, shared_bytes=0):
    def kernel(block, source, target):
        rows = backend.Span(block[0] * 2, 2)
        backend.store(target, backend.load(source, rows, backend.Span(0, 16)).sum(1), rows)

    needs = backend.Resources(1, shared_bytes)
    return backend.launch(kernel, x, jax.ShapeDtypeStruct((3,), x.dtype), (2,), needs)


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
    ("platform", "kind", "capability", "reason"),
    [
        ("gpu", "Tesla T4", "7.5", "this device is Tesla T4"),
        ("gpu", "MI300X", "gfx942", "this device is MI300X"),
        ("tpu", "TPU v5", "", "this device is TPU v5"),
        ("gpu", "NVIDIA L4", "8.9", "about 144 KiB of shared memory, and NVIDIA L4 has 99 KiB"),
    ],
)
def test_declines_devices_that_cannot_run_it(monkeypatch, platform, kind, capability, reason):
    device = types.SimpleNamespace(
        platform=platform, device_kind=kind, compute_capability=capability
    )
    monkeypatch.setattr(backend, "_device", lambda: device)
    with pytest.raises(kernels.Unsupported, match=reason):
        row_sums(X, 144 * 1024)


def test_imports_and_declines_without_the_back_end(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("jaxrl.kernels")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(jaxrl, "kernels")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    reloaded = importlib.import_module("jaxrl.kernels")
    x = np.ones((1, 1, 1), np.float32)
    with pytest.raises(reloaded.Unsupported, match="no Triton back end"):
        reloaded.recurrent_forward(lambda state, *_: state, x, (x,), x[0], (x[0],))
