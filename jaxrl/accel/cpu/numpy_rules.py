"""JAX's primitives in NumPy. A rule takes an equation's parameters, then its operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_Params = dict[str, Any]
Thunk = Callable[[], Any]
_Rule = Callable[..., list[Thunk]]


class NotTranscribable(Exception):
    """The function has no NumPy form, or a slow one, and is left to XLA."""


def _slice(params: _Params, x: np.ndarray) -> list[np.ndarray]:
    strides = params["strides"] or [1] * x.ndim
    index: Any = (*map(slice, params["start_indices"], params["limit_indices"], strides), ...)
    return [x[index]]


def _broadcast(params: _Params, x: np.ndarray) -> list[np.ndarray]:
    shape = params["shape"]
    added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return [np.broadcast_to(np.expand_dims(x, tuple(added)), shape)]


def _unstack(params: _Params, x: np.ndarray) -> list[np.ndarray]:
    rows = np.moveaxis(x, params["axis"], 0)
    return [rows[i, ...] for i in range(len(rows))]


# These share their operand's memory, and so cost nothing when the function is called.
VIEWS: dict[str, Callable[..., list[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "copy": lambda _, x: [x],
    "slice": _slice,
    "split": lambda params, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "squeeze": lambda params, x: [x.squeeze(params["dimensions"])],
    "stop_gradient": lambda _, x: [x],
    "transpose": lambda params, x: [x.transpose(params["permutation"])],
    "unstack": _unstack,
}

_UFUNCS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def _convert(_: _Params, out: np.ndarray, x: np.ndarray) -> list[Thunk]:
    return [partial(out.__setitem__, ..., x)]


def _argmax(params: _Params, out: np.ndarray, x: np.ndarray) -> list[Thunk]:
    wide = np.zeros(out.shape, np.intp)
    return [partial(x.argmax, *params["axes"], wide), *_convert({}, out, wide)]


def _select(_: _Params, out: np.ndarray, which: np.ndarray, *cases: np.ndarray) -> list[Thunk]:
    if which.dtype != bool:
        return [partial(which.choose, cases, out=out, mode="clip")]
    return [*_convert({}, out, cases[0]), partial(np.copyto, out, cases[-1], "no", which)]


def _divide(_: _Params, out: np.ndarray, a: np.ndarray, b: np.ndarray) -> list[Thunk]:
    if out.dtype.kind == "f":
        return [partial(np.divide, a, b, out)]
    toward_zero = [partial(np.fmod, a, b, out), partial(np.subtract, a, out, out)]
    return [*toward_zero, partial(np.floor_divide, out, b, out)]


def _dynamic_slice(_: _Params, out: np.ndarray, x: np.ndarray, *starts: np.ndarray) -> list[Thunk]:
    cut = [axis for axis, size in enumerate(out.shape) if size < x.shape[axis]]
    if not cut:
        return _convert({}, out, x)
    if len(cut) > 1 or out.shape[cut[0]] > 1:
        raise NotTranscribable
    return [partial(x.take, starts[cut[0]][None], cut[0], out, "clip")]


def _concatenate(params: _Params, out: np.ndarray, *xs: np.ndarray) -> list[Thunk]:
    return [partial(np.concatenate, xs, params["dimension"], out)]


def _stack(params: _Params, out: np.ndarray, *xs: np.ndarray) -> list[Thunk]:
    parts = [np.expand_dims(x, params["axis"]) for x in xs]
    return _concatenate({"dimension": params["axis"]}, out, *parts)


def _cumsum(params: _Params, x: np.ndarray) -> np.ndarray:
    turned = partial(np.flip, axis=params["axis"] if params["reverse"] else ())
    return turned(turned(x).cumsum(params["axis"]))


def _iota(params: _Params) -> np.ndarray:
    return np.indices(params["shape"], sparse=True)[params["dimension"]]


def _elementwise(ufunc: np.ufunc) -> _Rule:
    if ufunc in (np.maximum, np.minimum):  # these want the keyword, which is slower
        return lambda _, out, *xs: [partial(ufunc, *xs, out=out)]
    return lambda _, out, *xs: [partial(ufunc, *xs, out)]


def _reduction(ufunc: np.ufunc) -> _Rule:
    return lambda params, out, x: [partial(ufunc.reduce, x, tuple(params["axes"]), out.dtype, out)]


def _formula(formula: Callable[..., np.ndarray]) -> _Rule:
    """Make a rule from a NumPy expression. It is slower than the others, which run no Python."""
    return lambda params, out, *xs: [lambda: out.__setitem__(..., formula(params, *xs))]


# These take the array for the result before the operands, and return the calls that fill it.
COMPUTED: dict[str, _Rule] = {
    **{name: _elementwise(ufunc) for name, ufunc in _UFUNCS.items()},
    "argmax": _argmax,
    "concatenate": _concatenate,
    "convert_element_type": _convert,
    "cumsum": _formula(_cumsum),
    "div": _divide,
    "dynamic_slice": _dynamic_slice,
    "integer_pow": _formula(lambda params, x: x ** params["y"]),
    "iota": _formula(_iota),
    "logistic": _formula(lambda _, x: 1 / (1 + np.exp(-x))),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_sum": _reduction(np.add),
    "rsqrt": _formula(lambda _, x: 1 / np.sqrt(x)),
    "select_n": _select,
    "stack": _stack,
}
