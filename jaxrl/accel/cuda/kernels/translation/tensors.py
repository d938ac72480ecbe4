"""The arrays of a translated function: small ones as scalars, others as formulas or in memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.accel.cuda.kernels.translation.listing import Atom, Listing

KEY = "Hash"
C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "key<fry>": KEY,
}
COSTLY = 25  # a formula of this many operations is worked out once, into memory
_FEW = 16  # elements
_CHEAP = 3  # and so is one of more than this many, if it is read several times


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array whose `read(index)` writes the statements for one element, in row-major order."""

    listing: Listing
    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Atom], Atom]
    cost: int = 0  # the operations in one read
    memory: str | None = None  # the C++ array that holds it, if its one reader may overwrite that
    table: bool = False  # it is only gathered from, so it stays where it is, whatever its size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """The C++ type of an element."""
        return C_TYPES.get(str(self.dtype), "void")

    @property
    def small(self) -> bool:
        return self.size <= self.listing.small and not self.table

    @property
    def many_scalars(self) -> bool:
        """Whether it is small, yet too large for a loop to choose among its scalars."""
        return self.small and self.size > _FEW

    def at(self, coordinates: Sequence[Atom]) -> Atom:
        """The element at these coordinates, which must be inside."""
        return self.read(self.listing.ravel(list(coordinates), self.shape))

    def elements(self) -> list[Atom]:
        """Read every element, in row-major order."""
        return [self.read(i) for i in range(self.size)]

    def like(self, elements: Sequence[Atom]) -> "Tensor":
        """A tensor of this shape and type, held as scalars."""
        return scalars(self.listing, self, elements)

    def settled(self, shared: bool = False) -> "Tensor":
        """The same values, in the form that suits one reader or, if `shared`, several."""
        if self.small:
            return self.like(self.elements())
        kept = self.copied() if self.cost >= (_CHEAP + 1 if shared else COSTLY) else self
        return dataclasses.replace(kept, memory=None) if shared else kept

    def copied(self) -> "Tensor":
        """The same values in new memory."""
        copy = allocated(self.listing, self)
        self.write_to(copy.memory)
        return copy

    def write_to(self, memory: Any) -> None:
        """Write the loop that puts every element into the C++ array `memory`."""
        with self.listing.each(self.size) as i:
            self.listing.do(f"{memory}[{i}] = {self.read(i)};", memory)


class Equation(NamedTuple):
    """What a rule is told about its primitive, besides the operands."""

    listing: Listing
    params: dict[str, Any]
    results: list[Any]  # their shapes and types

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def kind(self) -> str:
        return C_TYPES[str(self.results[0].dtype)]

    def formula(self, read: Callable[[Atom], Atom], cost: int, number: int = 0) -> Tensor:
        """The result of that `number`, given as a function of an element's row-major index."""
        result = self.results[number]
        return Tensor(self.listing, result.shape, result.dtype, read, cost)

    def by_coordinates(
        self, at: Callable[[list[Atom]], Atom], cost: int, number: int = 0
    ) -> Tensor:
        """The same, given as a function of an element's coordinates."""
        shape = self.results[number].shape
        return self.formula(lambda i: at(self.listing.unravel(i, shape)), cost, number)


Translator = Callable[..., Tensor | Sequence[Tensor]]
"""Translates one primitive. It takes an `Equation` and the operands."""


def literal(value: Any, dtype: Any) -> Atom:
    """Write one number as C++, without rounding."""
    number = np.asarray(value, dtype)
    if number.dtype == np.int32 and number > -(2**31):
        return int(number)
    word = number.view(np.uint32) if number.dtype.kind == "f" else number.astype(np.uint32)
    return f"from_word<{C_TYPES[number.dtype.name]}>({word}u)"


def scalars(listing: Listing, aval: Any, elements: Sequence[Atom]) -> Tensor:
    """A tensor of these elements. A traced index chooses among them, so they stay in registers."""

    def read(index: Atom) -> Atom:
        if isinstance(index, int):
            return elements[index]
        found = elements[0]
        for number, element in enumerate(elements[1:], 1):
            found = listing.select(tensor.kind, f"{index} == {number}", element, found)
        return found

    tensor = Tensor(listing, aval.shape, aval.dtype, read, len(set(elements)) // 4)
    return tensor


def allocated(listing: Listing, aval: Any) -> Tensor:
    """A tensor in new memory, which has not been written."""
    kind = C_TYPES.get(str(aval.dtype), "void")
    memory = listing.array(kind, math.prod(aval.shape), aval.dtype.itemsize)
    return Tensor(
        listing,
        aval.shape,
        aval.dtype,
        lambda i: listing.snapshot(kind, f"{memory}[{i}]"),
        memory=memory,
    )


class Variables:
    """Tensors that a loop or a branch assigns to."""

    def __init__(self, listing: Listing, avals: Sequence[Any]) -> None:
        self._listing = listing
        self._places: list[Tensor | tuple[Tensor, list[str]]] = []
        for aval in avals:
            form = scalars(listing, aval, [])
            if not form.small:
                self._places.append(allocated(listing, aval))
                continue
            self._places.append((form, names := [listing.name("m") for _ in range(form.size)]))
            for name in names:
                listing.do(f"{form.kind} {name} = {{}};", name)

    def read(self) -> list[Tensor]:
        """What they hold now. A large one is valid until the next `assign`."""
        return [
            place
            if isinstance(place, Tensor)
            else place[0].like([self._listing.snapshot(place[0].kind, name) for name in place[1]])
            for place in self._places
        ]

    def assign(self, tensors: Sequence[Tensor], *, from_themselves: bool = False) -> None:
        """Set them all. New values that may be read `from_themselves` are worked out first."""
        changes = [
            (place, x.settled() if x.small else x.copied() if from_themselves else x)
            for place, x in zip(self._places, tensors, strict=True)
            if not (isinstance(place, Tensor) and x.memory == place.memory)
        ]
        for place, x in changes:
            if isinstance(place, Tensor):
                x.write_to(place.memory)
                continue
            for name, element in zip(place[1], x.elements(), strict=True):
                self._listing.do(f"{name} = {element};", name)


def repeat(
    listing: Listing,
    turns: tuple[int, Atom],
    body: Callable[[Atom, list[Tensor]], Sequence[Tensor]],
    carry: Sequence[Tensor],
    unroll: int,
) -> list[Tensor]:
    """`carry = body(turn, carry)` over `range(*turns)`. Up to `unroll` turns are written out."""
    start, stop = turns
    if isinstance(stop, int) and stop - start <= unroll:
        for turn in range(start, stop):
            carry = [x.settled() for x in body(turn, list(carry))]
        return list(carry)
    variables, i = Variables(listing, carry), listing.name("i")
    variables.assign(carry)
    with listing.block(f"for (int {i} = {start}; {i} < {stop}; {i}++)"):
        variables.assign(body(i, variables.read()), from_themselves=True)
    return variables.read()
