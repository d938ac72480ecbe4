import pytest

from jaxrl.accel.cuda.kernels import files


@pytest.fixture
def fused_multiply_adds(monkeypatch):
    """As a GPU's compiler makes them. The emulator's tanh is always as inexact as a GPU's."""
    read, pragma = files.read, '#pragma GCC optimize("fp-contract=fast")\n'
    marked = {"emulator.h": pragma, "scalars.cuh": "// with fused multiply-adds\n"}
    monkeypatch.setattr(files, "read", lambda name: marked.get(name, "") + read(name))
