"""Whether a kernel's results agree with XLA's.

Rounding can flip an action or a ReLU, and a chaotic env magnifies it without limit. No fixed
tolerance tells that from a fault. So where a result differs, XLA is run again on inputs that are
shaken by more than the kernel's rounding, and only what also moves in those runs is excused.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

# The relative error that most cases must stay within, for each field of `Findings`.
_TOLERANCES = {"learned": 2e-2, "computed": 2e-3, "played": 2e-3, "final": 2e-3}
_CASE_AXES = {"learned": 2, "computed": 3, "played": 5, "final": 4}  # with members and shards
_MOST = 0.75
_LOOSER = 5  # every case must stay within so many tolerances
_TIGHTER = 8  # most cases must stay within this fraction of what shaking does
_FLOOR = 0.1  # a small array of a learned tree is judged on this share of the tree's norm
_LOST = 0.05  # of an array's largest number; an env that shaking moves further has turned chaotic


class Findings(NamedTuple):
    """A trial's results, as named trees. Each array starts with the axes of members and shards."""

    learned: dict[str, Any]  # a case is a member
    computed: dict[str, Any]  # [rows, ...] by the network; a case is a row
    played: dict[str, Any]  # [rounds, T, N, ...] by the env; a case is a step
    final: dict[str, Any]  # [rounds, N, ...] each env after its round


class Call(NamedTuple):
    """The results of one call of a trial."""

    found: Findings  # by the kernel
    expected: Findings  # by XLA
    shaken: Iterable[Findings]  # by XLA on shaken inputs, and made only when they are asked for


class Agreement(NamedTuple):
    """The outcome of a comparison."""

    failure: str | None
    error: float = float("nan")  # the relative error that three cases in four stay within


class _Array:
    """One array of the findings, as `[*cases, elements]`."""

    def __init__(self, field: str, name: str, found: Any, expected: Any, tree: list[Any]) -> None:
        self.field, self.name = field, name
        self.found, self.expected = self.rows(found), self.rows(expected)
        self.tolerance = _TOLERANCES[field] * (expected.dtype.kind == "f")
        self.spread = np.zeros_like(self.expected)  # the furthest that shaking has moved it
        self.distance, size = _norm(self.found - self.expected), _norm(self.expected)
        if field == "learned":
            least = _FLOOR * _norm(np.concatenate(list(map(self.rows, tree)), -1))
        else:
            least = np.sqrt(np.mean(size**2))
        self.scale = np.maximum(size, least)

    def rows(self, x: Any) -> np.ndarray:
        return np.asarray(x, float).reshape(*x.shape[: _CASE_AXES[self.field]], -1)

    def is_lost(self) -> np.ndarray:
        limit = _LOST * abs(self.expected).max() if self.tolerance else 0
        return np.asarray((self.spread > limit).any(-1))

    def is_within(self, tolerances: float, spreads: float) -> np.ndarray:
        room = np.maximum(tolerances * self.tolerance * self.scale, spreads * _norm(self.spread))
        return self.distance <= room

    def example(self, wrong: np.ndarray) -> str:
        case = tuple(np.argwhere(wrong)[0].tolist())
        found, expected = self.found[case], self.expected[case]
        at = np.argmax(abs(found - expected))
        return f"{self.name} at {[*case, int(at)]} is {found[at]:.4g}, not {expected[at]:.4g}"


def _norm(x: np.ndarray) -> np.ndarray:
    return np.linalg.norm(x, axis=-1)


def _leaves(findings: Findings) -> Iterator[tuple[str, str, Any, list[Any]]]:
    """Each array with its field, its name, and the arrays of its tree."""
    for field, trees in findings._asdict().items():
        for name, tree in sorted(trees.items()):
            leaves = [(path, x) for path, x in jax.tree.leaves_with_path(tree) if x.size]
            for path, x in leaves:
                suffix = "".join(f".{jax.tree_util.keystr((key,), simple=True)}" for key in path)
                yield field, name + suffix, x, [x for _, x in leaves]


def _judged(arrays: list[_Array], tolerances: float, spreads: float) -> dict[_Array, np.ndarray]:
    """For each array, which of its cases pass. An env is excused once it has turned chaotic."""
    lost: dict[str, Any] = dict.fromkeys(_TOLERANCES, False)
    for x in arrays:
        if x.field in ("played", "final"):
            lost[x.field] = lost[x.field] | x.is_lost()
    if np.ndim(lost["played"]):
        lost["played"] = np.logical_or.accumulate(lost["played"], -2)
        lost["final"] = lost["final"] | lost["played"][..., -1, :]
    return {x: x.is_within(tolerances, spreads) | lost[x.field] for x in arrays}


def _by_field(passed: dict[_Array, np.ndarray]) -> dict[str, np.ndarray]:
    """For each field, which cases pass in all its arrays."""
    fields: dict[str, Any] = {}
    for x, cases in passed.items():
        fields[x.field] = fields.get(x.field, True) & cases
    return fields


def compare(calls: Iterable[Call]) -> Agreement:
    """Every case must be finite and roughly right, and most must be right within rounding."""
    close: dict[str, list[bool]] = {field: [] for field in _TOLERANCES}
    errors: dict[str, list[float]] = {field: [] for field in _TOLERANCES}
    examples: dict[str, str] = {}
    for found, expected, shaken in calls:
        arrays = []
        for (field, name, x, _), (*_, y, tree) in zip(
            _leaves(found), _leaves(expected), strict=True
        ):
            if not np.isfinite(y).all():
                return Agreement(f"XLA itself gives NaN or infinity in {name}")
            if not np.isfinite(x).all():
                return Agreement(f"it gives NaN or infinity in {name}, and XLA does not")
            arrays.append(_Array(field, name, x, y, tree))
        others = iter(shaken)
        while True:
            rough, exact = _judged(arrays, _LOOSER, 1), _judged(arrays, 1, 1 / _TIGHTER)
            wrong = next((x for x, cases in rough.items() if not cases.all()), None)
            settled = not wrong and all(x.mean() >= _MOST for x in _by_field(exact).values())
            if settled or (other := next(others, None)) is None:
                break
            for array, (*_, y, _) in zip(arrays, _leaves(other), strict=True):
                array.spread = np.fmax(array.spread, abs(array.rows(y) - array.expected))
        if wrong:
            return Agreement(f"its results differ from XLA's: {wrong.example(~rough[wrong])}")
        examples |= {x.field: x.example(~cases) for x, cases in exact.items() if not cases.all()}
        for field, cases in _by_field(exact).items():
            close[field] += cases.ravel().tolist()
            own = [x.distance / np.maximum(x.scale, 1e-300) for x in arrays if x.field == field]
            errors[field] += np.max(own, 0).ravel().tolist()
    error = max(np.quantile(each, _MOST, method="lower") for each in errors.values() if each)
    for field, passes in close.items():
        if sum(passes) < _MOST * len(passes):
            share = f"{passes.count(False):,} of {len(passes):,} cases"
            return Agreement(f"its results differ from XLA's in {share}: {examples[field]}", error)
    return Agreement(None, error)
