"""Primitives that move elements: views of an array, and reads and writes at traced indices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from jax.lax import GatherScatterMode

from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.translation.arithmetic import apply
from jaxrl.accel.cuda.kernels.translation.listing import Atom
from jaxrl.accel.cuda.kernels.translation.tensors import (
    KEY,
    Equation,
    Tensor,
    Translator,
    literal,
    repeat,
)

Coordinates = list[Atom]


def _view(
    equation: Equation, x: Tensor, source: Callable[[Coordinates], Sequence[Atom]], number: int = 0
) -> Tensor:
    return equation.by_coordinates(lambda at: x.at(source(at)), x.cost + 1, number)


def _reshape(equation: Equation, x: Tensor) -> Tensor:
    if equation.params.get("dimensions") is not None:
        raise Unsupported("it reshapes and transposes in one operation")
    return dataclasses.replace(x, shape=equation.shape)


def _broadcast(equation: Equation, x: Tensor) -> Tensor:
    if x.size == math.prod(equation.shape):
        return dataclasses.replace(x, shape=equation.shape)
    axes = list(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    x = x.settled(shared=True)
    if x.many_scalars and math.prod(equation.shape) > x.listing.small:
        x = x.copied()  # a loop will read it, and would choose among all its scalars each time
    return _view(equation, x, lambda at: [at[a] if n > 1 else 0 for a, n in axes])


def _tile(equation: Equation, x: Tensor) -> Tensor:
    def source(at: Coordinates) -> Coordinates:
        return [x.listing.divide(i, size)[1] for i, size in zip(at, x.shape, strict=True)]

    return _view(equation, x.settled(shared=True), source)


def _transpose(equation: Equation, x: Tensor) -> Tensor:
    order = list(equation.params["permutation"])
    return _view(equation, x, lambda at: [at[order.index(axis)] for axis in range(len(at))])


def _window(
    equation: Equation,
    x: Tensor,
    starts: Sequence[Atom],
    strides: Sequence[int] = (),
    number: int = 0,
) -> Tensor:
    strides = strides or [1] * len(starts)
    return _view(equation, x, lambda at: list(map(x.listing.add, starts, at, strides)), number)


def _reverse(equation: Equation, x: Tensor) -> Tensor:
    turned = [axis in equation.params["dimensions"] for axis in range(len(x.shape))]
    starts = [(size - 1) * turn for size, turn in zip(x.shape, turned, strict=True)]
    return _window(equation, x, starts, [-1 if turn else 1 for turn in turned])


def _split(equation: Equation, x: Tensor) -> list[Tensor]:
    own, ends = equation.params["axis"], itertools.accumulate(map(int, equation.params["sizes"]))
    return [
        _window(equation, x, [start * (axis == own) for axis in range(len(x.shape))], (), number)
        for number, start in enumerate([0, *ends][:-1])
    ]


def _unstack(equation: Equation, x: Tensor) -> list[Tensor]:
    def source(number: int, at: Coordinates) -> Coordinates:
        return [*at[: equation.params["axis"]], number, *at[equation.params["axis"] :]]

    numbers = range(len(equation.results))
    return [_view(equation, x, functools.partial(source, i), i) for i in numbers]


def _overlaid(
    x: Tensor, at: Coordinates, starts: Sequence[Atom], condition: Atom = 1
) -> tuple[Atom, Atom]:
    """Whether `x`, placed at `starts`, covers `at`; and its element there if it may."""
    listing = x.listing
    own = [listing.add(i, start, -1) for i, start in zip(at, starts, strict=True)]
    for i, size in zip(own, x.shape, strict=True):
        condition = listing.within(i, size - 1, condition) if size else 0
    if condition == 0:
        return 0, 0
    return condition, x.at([listing.clamp(i, n - 1) for i, n in zip(own, x.shape, strict=True)])


def _concatenate(equation: Equation, *xs: Tensor) -> Tensor:
    own = equation.params["dimension"]

    def element(at: Coordinates) -> Atom:
        found, start = None, 0
        for x in xs:
            inside, part = _overlaid(x, at, [start * (axis == own) for axis in range(len(at))])
            if inside != 0:
                found = part if found is None else x.listing.select(x.kind, inside, part, found)
            start += x.shape[own]
        assert found is not None
        return found

    return equation.by_coordinates(element, sum(x.cost + 2 for x in xs))


def _stack(equation: Equation, *xs: Tensor) -> Tensor:
    axis = equation.params["axis"]
    shape = (*equation.shape[:axis], 1, *equation.shape[axis + 1 :])
    parts = (dataclasses.replace(x, shape=shape) for x in xs)
    return _concatenate(equation._replace(params={"dimension": axis}), *parts)


def _pad(equation: Equation, x: Tensor, fill: Tensor) -> Tensor:
    listing = equation.listing

    def element(at: Coordinates) -> Atom:
        own: Coordinates = []
        inside: Atom = int(x.size > 0)
        for i, size, (low, _, gap) in zip(
            at, x.shape, equation.params["padding_config"], strict=True
        ):
            i, last = listing.add(i, int(low), -1), max(size - 1, 0) * int(gap + 1)
            quotient, remainder = listing.divide(listing.clamp(i, last), int(gap + 1))
            inside = listing.within(remainder, 0, listing.within(i, last, inside))
            own.append(quotient)
        return listing.select(x.kind, inside, inside and x.at(own), fill.read(0))

    return equation.by_coordinates(element, x.cost + 3)


def _iota(equation: Equation) -> Tensor:
    def element(at: Coordinates) -> Atom:
        i = at[equation.params["dimension"]]
        return i if equation.kind == "int" else equation.listing.value(equation.kind, str(i))

    return equation.by_coordinates(element, 1)


def _index(x: Tensor, element: Atom) -> Atom:
    """An element of `x` as an int."""
    if x.kind == "int":
        return element
    return x.listing.value(
        "int", f"smaller({element}, ~0u >> 1)" if x.kind == "unsigned" else f"{element}"
    )


def _moved_inside(
    x: Tensor, starts: Sequence[Atom], sizes: Sequence[int]
) -> tuple[Coordinates, Atom]:
    """The nearest start of a window that lies inside `x`, and whether it already did."""
    lasts = [length - size for length, size in zip(x.shape, sizes, strict=True)]
    inside: Atom = 1
    for start, last in zip(starts, lasts, strict=True):
        inside = x.listing.within(start, last, inside)
    return list(map(x.listing.clamp, starts, lasts)), inside


def _dynamic_slice(equation: Equation, x: Tensor, *starts: Tensor) -> Tensor:
    wanted = [_index(start, start.read(0)) for start in starts]
    return _window(equation, x, _moved_inside(x, wanted, equation.shape)[0])


def written(
    x: Tensor, starts: Sequence[Atom], update: Tensor, operation: str = "", clips: bool = True
) -> Tensor:
    """`x` with `update`, of as many axes, in the window at `starts`, or combined with that by an
    `operation`. A window that is out of bounds is moved inside if it `clips`, or else dropped."""
    listing, (starts, inside) = x.listing, _moved_inside(x, starts, update.shape)
    inside = 1 if clips else inside

    def combined(old: Atom, new: Atom) -> Atom:
        return apply(listing, operation, x.kind, old, new) if operation else new

    def element(index: int, old: Atom) -> Atom:
        hit, new = _overlaid(update, listing.unravel(index, x.shape), starts, inside)
        return old if hit == 0 else listing.select(x.kind, hit, combined(old, new), old)

    if x.small:
        return x.like(list(itertools.starmap(element, enumerate(x.elements()))))
    x = x if x.memory else x.copied()
    with listing.each(update.size) as i:
        index = listing.ravel(
            list(map(listing.add, starts, listing.unravel(i, update.shape))), x.shape
        )
        new = combined(x.read(index), update.read(i))
        listing.do(f"if ({inside}) {x.memory}[{index}] = {new};", str(x.memory))
    return x


def _dynamic_update_slice(equation: Equation, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return written(x, [_index(start, start.read(0)) for start in starts], update)


def _starts(x: Tensor, indices: Tensor, at: Coordinates, *axes: Sequence[int]) -> Coordinates:
    """Where in `x` the window of the index vector `at` starts. `axes` are those of `x` that a
    vector names, those that are batched, and their partners among the axes of `indices`."""
    named, batched, partners = axes
    starts = {axis: _index(indices, indices.at([*at, i])) for i, axis in enumerate(named)}
    starts |= {axis: at[partner] for axis, partner in zip(batched, partners, strict=True)}
    return [starts.get(axis, 0) for axis in range(len(x.shape))]


def _gather(equation: Equation, x: Tensor, indices: Tensor) -> Tensor:
    listing, params, axes = equation.listing, equation.params, equation.params["dimension_numbers"]
    roles = axes.start_index_map, axes.operand_batching_dims, axes.start_indices_batching_dims
    single = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    fills = params["mode"] == GatherScatterMode.FILL_OR_DROP and x.kind != KEY

    def element(at: Coordinates) -> Atom:
        vector = [i for axis, i in enumerate(at) if axis not in axes.offset_dims]
        starts, inside = _moved_inside(
            x, _starts(x, indices, vector, *roles), params["slice_sizes"]
        )
        offsets = (at[axis] for axis in axes.offset_dims)
        found = x.at(
            [i if a in single else listing.add(i, next(offsets)) for a, i in enumerate(starts)]
        )
        if not fills:
            return found
        return listing.select(x.kind, inside, found, literal(params["fill_value"], x.dtype))

    return equation.by_coordinates(element, x.cost + indices.cost + 4)


def _scatter(
    operation: str, equation: Equation, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    """One window after another, so that those which overlap are combined in a fixed order."""
    listing, axes = equation.listing, equation.params["dimension_numbers"]
    roles = axes.operand_batching_dims, axes.scatter_indices_batching_dims
    single, inner = (
        (*axes.inserted_window_dims, *axes.operand_batching_dims),
        axes.update_window_dims,
    )
    window = tuple(updates.shape[axis] for axis in inner)
    sizes = iter(window)
    shape = tuple(1 if axis in single else next(sizes) for axis in range(len(x.shape)))
    clips = equation.params["mode"] == GatherScatterMode.CLIP

    def one(number: Atom, carry: list[Tensor]) -> list[Tensor]:
        vector = listing.unravel(number, indices.shape[:-1])

        def read(index: Atom) -> Atom:
            parts = iter(vector), iter(listing.unravel(index, window))
            return updates.at([next(parts[axis in inner]) for axis in range(len(updates.shape))])

        starts = _starts(x, indices, vector, axes.scatter_dims_to_operand_dims, *roles)
        return [written(carry[0], starts, Tensor(listing, shape, x.dtype, read), operation, clips)]

    count = math.prod(indices.shape[:-1])
    return repeat(listing, (0, count), one, [x], listing.small if x.small else 2)[0]


def _wrap(equation: Equation, words: Tensor) -> Tensor:
    def key(i: Atom) -> Atom:
        first, second = (words.read(words.listing.add(part, i, 2)) for part in (0, 1))
        return words.listing.value(KEY, f"Hash{{{{{first}, {second}}}}}")

    return equation.formula(key, 2 * words.cost + 1)


def _unwrap(equation: Equation, keys: Tensor) -> Tensor:
    def word(index: Atom) -> Atom:
        number, part = keys.listing.divide(index, 2)
        key = keys.read(number)
        parts = [keys.listing.value("unsigned", f"{key}.words[{i}]") for i in (1, 0)]
        return keys.listing.select("unsigned", part, *parts)

    return equation.formula(word, keys.cost + 1)


_IDENTITIES = "copy device_put name optimization_barrier random_clone reshard sharding_constraint"

TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys((*_IDENTITIES.split(), "stop_gradient"), lambda equation, *xs: xs),
    **{
        f"scatter{joint}{operation}": functools.partial(_scatter, operation)
        for operation in ("add", "sub", "mul", "min", "max")
        for joint in "-_"
    },
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "random_unwrap": _unwrap,
    "random_wrap": _wrap,
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": functools.partial(_scatter, ""),
    "slice": lambda equation, x: _window(
        equation, x, list(map(int, equation.params["start_indices"])), equation.params["strides"]
    ),
    "split": _split,
    "squeeze": lambda equation, x: dataclasses.replace(x, shape=equation.shape),
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
