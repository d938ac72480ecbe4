"""Each class name has one meaning. The exception is the CUDA kernels, which reuse some."""

import ast
import collections

from tests.pages import ROOT


def test_no_class_name_is_defined_twice():
    package, homes = ROOT / "jaxrl", collections.defaultdict(list)
    for path in {*package.rglob("*.py")} - {*package.glob("accel/cuda/kernels/**/*.py")}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path.relative_to(package).as_posix())
    assert homes["Policy"] == ["results/policy.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
