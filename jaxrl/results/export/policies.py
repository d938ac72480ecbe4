"""A policy as an ONNX file, which is compared with the policy before it is handed over."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from jaxrl.accel.cpu import plain_products
from jaxrl.core.normalization import UNVARIED
from jaxrl.core.spaces import UNBOUNDED, Discrete, Space, named_leaves, parts_of
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.results.export.graph import BATCH
from jaxrl.results.export.translation import Translation
from jaxrl.results.policy import Policy, action_space, input_spaces, nudged

_ROWS = 128
_RELATIVE_ERROR, _LEAST_NUDGE = 1e-4, 1e-6
_TIES = 0.02  # the share of rows in which rounding may tip a choice between equal actions


def to_onnx(policy: Policy, batch: int | None = None, metadata: Mapping[str, str] = {}) -> bytes:
    """Write the greedy policy as an ONNX model, for batches of the size `batch`, or of any size.

    Its inputs are `obs` and `carry`, and its outputs `action` and `next_carry`. An entry of a Dict
    or Tuple is an input or output of its own, with a name such as `obs.state`. The model's
    metadata holds the spaces as JSON, beside `metadata`.

    Raises:
        ConfigError: The user's own code needs an operation that has no translation.
        JaxrlError: In onnxruntime, the model does not act as the policy does.
    """
    translation, spaces = Translation(), input_spaces(policy)
    named, tree = _named(spaces, "obs", "carry"), jax.tree.structure(spaces)
    inputs = [
        translation.graph.input(k, (batch or BATCH, *x.shape), x.dtype) for k, x in named.items()
    ]

    def act(*arrays: Any) -> dict[str, Any]:
        return _named(policy(*jax.tree.unflatten(tree, arrays)), "action", "next_carry")

    described = {**_spaces(policy), **metadata}
    with plain_products():
        model = translation.graph.model(translation.add(jax.vmap(act), *inputs), described)
    content = model.SerializeToString()
    _compare(content, policy, translation.rounding, batch)
    return content


def _spaces(policy: Policy) -> dict[str, str]:
    """Describe each input of the observation and each output of the action, by name, as JSON."""
    action, bounds = action_space(policy)
    taken = 0  # the Box entries of an action share one vector of bounds

    def describe(space: Space, is_action: bool) -> dict[str, Any]:
        nonlocal taken
        entry: dict[str, Any] = {"type": type(space).__name__, "shape": space.shape}
        if isinstance(space, Discrete):
            ends = [np.broadcast_to(x, space.shape).tolist() for x in space.ends]
        elif is_action and bounds is not None:
            start, taken = taken, taken + math.prod(space.shape)
            own = [np.ravel(x)[start:taken].reshape(space.shape) for x in bounds]
            ends = [np.where(abs(x) < UNBOUNDED, x, np.array(None)).tolist() for x in own]
        else:
            return entry
        return entry | dict(zip(("low", "high"), ends, strict=True))

    trees = {"observation": input_spaces(policy)[0], "action": parts_of(action)}
    return {
        f"{kind}_space": json.dumps(
            {
                prefix + f".{name}" * bool(name): describe(space, kind == "action")
                for name, space in named_leaves(tree)
            }
        )
        for prefix, (kind, tree) in zip(("obs", "action"), trees.items(), strict=True)
    }


def _named(pair: tuple[Any, Any], *prefixes: str) -> dict[str, Any]:
    """The leaves of two trees, by the names that they have in the file."""
    leaves = [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
        for path, leaf in jax.tree.leaves_with_path(
            collections.OrderedDict(zip(prefixes, pair, strict=True))
        )
    ]
    (name, count), *_ = collections.Counter(name for name, _ in leaves).most_common()
    if count > 1:
        raise ConfigError(
            f"Two entries of the env's spaces would both be named {name} in the ONNX file. Take "
            "the dots out of their keys, or export for JAX by ending --out in .bin."
        )
    return collections.OrderedDict(leaves)


def _compare(content: bytes, policy: Policy, rounding: float, batch: int | None) -> None:
    """Raise unless the model acts as the policy does, over two steps of made-up observations.

    It may differ by a few times as much as the policy does from itself when its weights are
    changed by their `rounding` error.
    """
    try:
        onnx.checker.check_model(content, full_check=True)
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # their errors have no other base class in common
        raise _failure(f"onnxruntime cannot load it ({str(error).strip()})") from None
    random, (spaces, carry_space) = np.random.default_rng(0), input_spaces(policy)
    carry: Any = np.zeros((_ROWS, *carry_space.shape), np.float32)
    twin = nudged(policy, max(rounding, _LEAST_NUDGE), random)
    for _ in range(2):
        obs = _observations(policy, spaces, random)
        with jax.default_matmul_precision("highest"):  # a GPU would round its products
            results, others = (jax.device_get(each(obs, carry)) for each in (policy, twin))
        expected, nearby = (_named(pair, "action", "next_carry") for pair in (results, others))
        inputs = _named((obs, carry), "obs", "carry")
        for rows in (_ROWS, 1):
            outputs = _in_batches(session, list(expected), inputs, rows, batch or rows)
            for name, found in zip(expected, outputs, strict=True):
                if problem := _difference(found, expected[name], nearby[name], rows):
                    raise _failure(f"in onnxruntime its {name} {problem}")
        carry = results[1]


def _in_batches(
    session: Any, names: list[str], inputs: Mapping[str, np.ndarray], rows: int, batch: int
) -> list[np.ndarray]:
    """Run a model that takes `batch` rows on the first `rows` of its inputs."""
    places = np.arange(-(-rows // batch) * batch).reshape(-1, batch) % rows
    runs = [session.run(names, {name: x[at] for name, x in inputs.items()}) for at in places]
    return [
        np.concatenate(parts)[: rows if batch != rows else None]
        for parts in zip(*runs, strict=True)
    ]


def _observations(policy: Policy, spaces: Any, random: np.random.Generator) -> Any:
    """A batch of observations of many magnitudes, around those of training where that is known."""
    is_moments = lambda x: hasattr(x, "variance")  # noqa: E731
    moments = dict(jax.tree.leaves_with_path(policy.normalizer, is_leaf=is_moments))

    def draw(path: Any, space: Space) -> np.ndarray:
        shape = (_ROWS, *space.shape)
        if isinstance(space, Discrete):
            return random.integers(*space.ends, shape, endpoint=True).astype(space.dtype)
        if space.dtype in ("bool", "uint8"):
            return random.integers(256 if space.pixels else 2, size=shape).astype(space.dtype)
        x = (random.normal(size=shape).T * np.geomspace(0.03, 10, _ROWS)).T
        if seen := moments.get(path):
            x = np.asarray(seen.mean) + x * np.sqrt(
                np.where(seen.variance == UNVARIED, 1, seen.variance)
            )
        return x.astype(space.dtype)

    return jax.tree.map_with_path(draw, spaces)


def _difference(found: np.ndarray, expected: np.ndarray, nearby: np.ndarray, rows: int) -> str:
    """How `found` differs from the first `rows` of `expected`, if by much more than `nearby`."""
    if found.shape != expected[:rows].shape:
        return f"has the shape {found.shape}, and the policy's has {expected[:rows].shape}"
    if found.dtype.kind != "f":
        wrong, tipped = (
            (x != expected[: len(x)]).reshape(len(x), -1).any(1) for x in (found, nearby)
        )
        tolerable = wrong.sum() <= tipped.sum() + _TIES * len(expected)
        return "" if tolerable else f"differs from the policy's for {wrong.sum()} of {rows} inputs"
    scale, slack = (
        np.nan_to_num(x, posinf=0).max(0) for x in map(abs, (expected, nearby - expected))
    )
    allowed = 4 * slack + _RELATIVE_ERROR * scale
    if np.isclose(found, expected[:rows], 0, allowed, equal_nan=True).all():
        return ""
    return f"differs from the policy's by up to {abs(found - expected[:rows]).max():.3g}"


def _failure(problem: str) -> JaxrlError:
    return JaxrlError(
        f"The ONNX file was not written, because {problem}. To export for JAX instead, end --out "
        "in .bin."
    )
