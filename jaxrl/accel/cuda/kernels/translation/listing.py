"""The C++ statements of one translated function, from which those that no result needs are dropped.

Every name in them is a letter and a number, so a statement's text says what it depends on.
"""

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

from jaxrl.accel.cuda.kernels.errors import Unsupported

Atom = int | str
"""A name or a literal. An `int` is an integer that is known while translating."""

_Terms = dict[Atom, int]  # a sum, as the factor of each name and of the number 1

RESULT = "r0"  # what the statements that store any result are said to set
SMALL_FOR_THREAD, SMALL_FOR_TEAM = 256, 8  # the most elements that are held as separate scalars
_NAME = re.compile(r"\b[a-z]\d+\b")
_MOST_WRITTEN, _MOST_KEPT = 300_000, 12_000  # statements; more take minutes to compile
_HASH_STATEMENTS = 100  # what one call of threefry is worth


@dataclasses.dataclass(eq=False)
class _Statement:
    text: str
    parent: "_Statement | None"
    end: str | None = None  # what follows a block; None for a plain statement
    body: "list[_Statement]" = dataclasses.field(default_factory=list)


class Listing:
    """A struct's constructor and its call operator, as they are written.

    A value that depends only on `fixed` names goes into the constructor. With `team`, all 32 lanes
    of a warp run the function together: each computes every scalar, and they divide the loops over
    arrays, which lie in shared memory. Otherwise one thread runs it, and arrays are its own.

    A `probe` is never compiled. It holds every array as scalars, so that `needed` is exact.
    """

    def __init__(self, team: bool, approximate: bool, probe: bool = False) -> None:
        self.team, self.approximate, self._probe = team, approximate, probe
        self.small = _MOST_WRITTEN if probe else SMALL_FOR_TEAM if team else SMALL_FOR_THREAD
        self.fixed: set[str] = set()
        self._numbers = itertools.count()
        self._members: dict[tuple[str, str], str] = {}
        self._known: collections.ChainMap[tuple[str, str], str] = collections.ChainMap()
        self._root = self._block = _Statement("", None)
        self._setters: dict[str, list[_Statement]] = collections.defaultdict(list)
        self._arrays: dict[str, tuple[str, int, int]] = {}
        self._refusals: dict[str, str] = {}
        self._sums: dict[str, _Terms] = {}
        self._divisions: dict[Atom, tuple[Atom, int, str]] = {}  # by remainder, with the quotient
        self._largest: dict[Atom, int] = {1: 1}  # of the integers that are never negative
        self._kept: set[_Statement] = set()
        self.needed: set[str] = set()  # after `prune`

    def name(self, letter: str) -> str:
        """A new name."""
        if (number := next(self._numbers)) > _MOST_WRITTEN:
            raise Unsupported("it has too many operations")
        return f"{letter}{number}"

    def value(self, kind: str, text: str) -> str:
        """The name of an expression of the C++ type `kind`, which is computed only once."""
        if name := self._members.get((kind, text)) or self._known.get((kind, text)):
            return name
        if not self.fixed.issuperset(_NAME.findall(text)):
            name = self._known[kind, text] = self.snapshot(kind, text)
            return name
        name = self._members[kind, text] = self.name("v")
        self.fixed.add(name)
        self._setters[name].append(_Statement(text, None))
        return name

    def snapshot(self, kind: str, text: str) -> str:
        """The name of what a variable, or an array's element, holds at this point."""
        name = self.name("v")
        self.do(f"const {kind} {name} = {text};", name)
        return name

    def do(self, text: str, sets: str) -> None:
        """Add a statement, which is kept if the name that it `sets` is needed."""
        self._block.body.append(statement := _Statement(text, self._block))
        self._setters[sets].append(statement)

    def refuse(self, reason: str) -> str:
        """The name of a value that cannot be computed, which is an error only if it is needed."""
        self._refusals[name := self.name("x")] = reason
        return name

    def array(self, kind: str, count: int, item_bytes: int) -> str:
        """The name of a new array."""
        self._arrays[name := self.name("s")] = kind, count, -(-count * item_bytes // 16) * 16
        return name

    @contextlib.contextmanager
    def block(self, head: str, end: str = "") -> Iterator[None]:
        """Write the statements of a loop or a branch."""
        outer, known = self._block, self._known
        self._block, self._known = _Statement(head, outer, end), known.new_child()
        outer.body.append(self._block)
        try:
            yield
        finally:
            self._block, self._known = outer, known

    @contextlib.contextmanager
    def each(self, count: int) -> Iterator[str]:
        """A loop whose turns do not depend on each other. Yields the turn's number.

        Arrays are written only in such loops, and a team waits before and after each. So no lane
        reads or writes an element while another is writing it.
        """
        self._largest[i := self.name("i")] = max(count - 1, 0)
        alone = (f"for (int {i} = 0; {i} < {count}; {i}++)", "")
        together = (f"__syncwarp(); DIVIDED({i}, {count})", " __syncwarp();")
        with self.block(*(together if self.team else alone)):
            yield i

    def prune(self) -> None:
        """Find the statements that the results need, or raise `Unsupported` for one of them."""
        pending = [RESULT]
        while pending:
            if (name := pending.pop()) in self.needed:
                continue
            self.needed.add(name)
            for setter in self._setters[name]:
                statement: _Statement | None = setter
                while statement is not None and statement not in self._kept:
                    self._kept.add(statement)
                    pending += _NAME.findall(statement.text)
                    statement = statement.parent
        for name, reason in self._refusals.items():
            if name in self.needed:
                raise Unsupported(reason)
        size = sum(_HASH_STATEMENTS if "threefry(" in s.text else 1 for s in self._kept)
        if size > _MOST_KEPT and not self._probe:
            raise Unsupported(f"it takes {size:,} operations, and the limit is {_MOST_KEPT:,}")

    def members(self) -> list[tuple[str, str, str]]:
        """The type, name and expression of each value that the constructor computes."""
        found = self._members.items()
        return [(kind, name, text) for (kind, text), name in found if name in self.needed]

    def body(self) -> tuple[str, int]:
        """The call operator's statements, and the bytes that its arrays take."""
        parts = ["".join(self._lines(statement, "    ")) for statement in self._root.body]
        starts = self._places(parts)
        declarations = [
            f"    {kind}* const {name} = ({kind}*)(arena + {starts[name]});\n"
            if self.team
            else f"    {kind} {name}[{count}];\n"
            for name, (kind, count, _) in self._arrays.items()
            if name in starts
        ]
        size = max((start + self._arrays[name][2] for name, start in starts.items()), default=0)
        return "".join(declarations + parts), size

    def _lines(self, statement: _Statement, indent: str) -> Iterator[str]:
        if statement not in self._kept:
            return
        if statement.end is None:
            yield f"{indent}{statement.text}\n"
            return
        yield f"{indent}{statement.text} {{\n"
        for inner in statement.body:
            yield from self._lines(inner, indent + "  ")
        yield f"{indent}}}{statement.end}\n"

    def _places(self, parts: list[str]) -> dict[str, int]:
        """Where each array starts. It holds its place from the first to the last of the `parts`
        that name it, and a whole loop is one part."""
        spans: dict[str, tuple[int, int]] = {}
        for number, text in enumerate(parts):
            for name in filter(self._arrays.__contains__, _NAME.findall(text)):
                spans[name] = spans.get(name, (number,))[0], number
        starts: dict[str, int] = {}
        for name, (first, _) in spans.items():
            start, held = 0, [other for other in starts if spans[other][1] >= first]
            for other in sorted(held, key=starts.__getitem__):
                if start + self._arrays[name][2] > starts[other]:
                    start = max(start, starts[other] + self._arrays[other][2])
            starts[name] = start
        return starts

    # Arithmetic on indices and on conditions, which is done at once where they are known. An index
    # is kept as a sum of multiples, so that a reshape which undoes another costs nothing.

    def add(self, a: Atom, b: Atom, times: int = 1) -> Atom:
        """`a + times * b`."""
        terms = collections.Counter(self._terms(a))
        terms.update({name: times * factor for name, factor in self._terms(b).items()})
        return self._sum(terms)

    def divide(self, a: Atom, by: int) -> tuple[Atom, Atom]:
        """The quotient and the remainder of an `a` that is not negative."""
        if isinstance(a, int):
            return divmod(a, by)
        if by == 1:
            return a, 0
        terms, largest = self._terms(a), self._bound(a)
        whole = {name: factor // by for name, factor in terms.items() if factor % by == 0}
        if largest is not None and whole:
            rest = self._sum({name: terms[name] for name in terms if name not in whole})
            quotient, remainder = self.divide(rest, by)
            return self.add(self._sum(whole), quotient), remainder
        if largest is not None and largest < by:
            return 0, a
        quotient, remainder = (self.value("int", f"Word({a}) {sign} {by}") for sign in "/%")
        self._largest[remainder], self._divisions[remainder] = by - 1, (a, by, quotient)
        if largest is not None:
            self._largest[quotient] = largest // by
        return quotient, remainder

    def clamp(self, a: Atom, last: int) -> Atom:
        """The nearest to `a` from 0 to `last`."""
        if last == 0 or isinstance(a, int):
            return last and max(0, min(int(a), last))
        if self._is_within(a, last):
            return a
        self._largest[name := self.value("int", f"larger(0, smaller({a}, {last}))")] = last
        return name

    def within(self, a: Atom, last: int, condition: Atom = 1) -> Atom:
        """Whether `a` is from 0 to `last`, and the `condition` holds too."""
        if condition == 0 or self._is_within(a, last):
            return condition
        if isinstance(a, int):
            return 0
        return self.value("bool", f"{condition} & (Word({a}) <= {last}u)")

    def _terms(self, a: Atom) -> _Terms:
        return {1: a} if isinstance(a, int) else self._sums.get(a, {a: 1})

    def _sum(self, terms: _Terms) -> Atom:
        """The value of a sum, in which each quotient and its remainder are joined again."""
        terms = {name: factor for name, factor in terms.items() if factor}
        for remainder, factor in terms.items():
            whole, by, quotient = self._divisions.get(remainder, (0, 0, ""))
            if terms.get(quotient) == factor * by:
                rest = self._sum(terms | {remainder: 0, quotient: 0})
                return self.add(rest, whole, factor)
        if not terms.keys() - {1}:
            return terms.get(1, 0)
        if list(terms.values()) == [1]:
            return next(iter(terms))
        text = " + ".join(sorted(f"{factor} * {name}" for name, factor in terms.items()))
        self._sums[name := self.value("int", text)] = terms
        return name

    def _bound(self, a: Atom) -> int | None:
        """The most that `a` can be, if that is known and none of its terms can be negative."""
        terms = self._terms(a).items()
        if all(factor >= 0 and name in self._largest for name, factor in terms):
            return sum(factor * self._largest[name] for name, factor in terms)
        return None

    def _is_within(self, a: Atom, last: int) -> bool:
        return (largest := self._bound(a)) is not None and largest <= last

    def select(self, kind: str, condition: Atom, yes: Atom, no: Atom) -> Atom:
        """`yes` if the `condition` holds, and otherwise `no`."""
        if isinstance(condition, int) or yes == no:
            return yes if condition else no
        return self.value(kind, f"{condition} ? {yes} : {no}")

    def unravel(self, index: Atom, shape: tuple[int, ...]) -> list[Atom]:
        """The coordinates of the element at a row-major `index`."""
        coordinates: list[Atom] = []
        for size in shape[:0:-1]:
            index, coordinate = self.divide(index, size)
            coordinates.insert(0, coordinate)
        return [index if shape[0] > 1 else 0, *coordinates] if shape else []

    def ravel(self, coordinates: list[Atom], shape: tuple[int, ...]) -> Atom:
        """The row-major index of the element at these `coordinates`."""
        index: Atom = 0
        for coordinate, size in zip(coordinates, shape, strict=True):
            index = self.add(coordinate, index, size)
        return index
