"""Users' projects on disk, for the tests of their code."""

import sys

import pytest


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """Leave none of a test's folders on the search path, and none of its modules imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before, base = set(sys.modules), str(tmp_path_factory.getbasetemp())
    yield
    new = [(name, vars(sys.modules[name])) for name in set(sys.modules) - before]
    for name in [n for n, own in new if base in f"{own.get('__file__')}{own.get('__path__')!r}"]:
        del sys.modules[name]
