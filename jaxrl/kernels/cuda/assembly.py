"""Putting one kernel together: its constants, translated functions, buffers and fixed source."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.kernels import lanes
from jaxrl.kernels.cuda import files, translation
from jaxrl.kernels.cuda.launch import Launch
from jaxrl.kernels.cuda.translation import C_TYPES
from jaxrl.kernels.errors import Unsupported
from jaxrl.ops.rows import as_words

_MOST_BLOCKS = 2**16 - 1  # along a grid's second axis

Later = Callable[[], Any]
"""Gives a result, once the kernel has been launched."""


class Function(NamedTuple):
    """A translated function. Its pytrees have `lanes.Words` for leaves."""

    arguments: tuple[Any, ...]
    results: Any
    reads: frozenset[lanes.Lane]


@dataclasses.dataclass(eq=False)
class _Buffer:
    operand: Any  # None for a result that starts unwritten
    result: jax.ShapeDtypeStruct | None = None
    common: bool = False
    value: Any = None  # of the result, after the launch

    @property
    def pointer(self) -> str:
        if self.result is None:
            return f"const {C_TYPES[self.operand.dtype.name]}*"
        return f"{C_TYPES[self.result.dtype.name]}*"


def words_of(tree: Any, leading: tuple[int, ...] = (), multiple: int = 1) -> Array:
    """The leaves side by side as `[*leading, words]`, padded to a `multiple` of words."""

    def words(x: Array) -> Array:
        x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        return as_words(x).reshape(*leading, -1)

    parts = [words(x) for x in jax.tree.leaves(tree) if x.size]
    if spare := -sum(part.shape[-1] for part in parts) % multiple:
        parts.append(jnp.zeros((*leading, spare), jnp.uint32))
    return jnp.concatenate(parts, -1)


class Kernel:
    """The fixed source defines `run(const Buffers& b)`. Each buffer added here is a field of `b`.

    All arrays are those of one member. What a translated function closes over reaches it through
    `b.constants`, which has CONSTANTS words for each member.
    """

    def __init__(self, name: str, *parts: str) -> None:
        self._name, self._parts = name, ("scalars.cuh", *parts)
        self._sizes: dict[str, int] = {}
        self._structs: list[str] = []
        self._fields: list[tuple[str, list[_Buffer]]] = []
        self._constants: list[Array] = []

    def template(self) -> Callable[[], "Kernel"]:
        """Gives copies of the kernel so far, to complete and launch. They share its inputs."""
        self._constants = self._constants and [jnp.concatenate(self._constants)]

        def duplicate() -> Kernel:
            other = Kernel(self._name)
            vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
            return other

        return duplicate

    def define(self, **sizes: int) -> None:
        self._sizes |= sizes

    def function(
        self, name: str, subject: str, function: Callable, *examples: Any, **options: Any
    ) -> Function:
        """Translate `function` as the struct `name`, or raise `Unsupported` about `subject`."""
        try:
            program = lanes.trace(function, *examples)
        except Unsupported as reason:
            raise Unsupported(f"{subject} cannot run in a kernel: {reason}") from None
        schedule, places = lanes.Schedule(program.results, subject), dict[lanes.Lane, int]()
        for value, words in zip(program.captured, program.captured_words, strict=True):
            if not schedule.reads.isdisjoint(words.lanes):
                start = sum(x.size for x in self._constants)
                places |= {lane: start + i for i, lane in enumerate(words.lanes)}
                self._constants.append(words_of(value))
        arguments, results = list(map(lanes.lanes_of, program.arguments)), program.results
        self._structs.append(
            translation.struct(
                name, schedule.order, arguments, lanes.lanes_of(results), places, **options
            )
        )
        return Function(program.arguments, results, schedule.reads)

    @property
    def constant_words(self) -> int:
        return max(1, sum(x.size for x in self._constants))

    def common(self, name: str, array: np.ndarray) -> None:
        """An input that all members share."""
        self._field(name, _Buffer(array, common=True))

    def inputs(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            self._field(name, _Buffer(jnp.asarray(array)))

    def output(self, name: str, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Later:
        self._field(name, buffer := _Buffer(None, jax.ShapeDtypeStruct(shape, dtype)))
        return lambda: buffer.value

    def in_place(self, name: str, arrays: Sequence[Array]) -> Later:
        """Arrays of one type that the kernel changes, as an array of pointers."""
        buffers = [_Buffer(x, jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in arrays]
        self._fields.append((f"{buffers[0].pointer} {name}[{len(buffers)}]", buffers))
        return lambda: [buffer.value for buffer in buffers]

    def packed(
        self,
        name: str,
        words: Any,
        leading: tuple[int, ...],
        arrays: Any,
        reads: Collection[lanes.Lane],
    ) -> None:
        """An input `table` in one buffer, which XLA can make in one launch. Arrays with no lane
        among `reads` stay out."""
        port = lanes.source(arrays, words, reads, leading)
        buffer = _Buffer(words_of(port.buffers or jnp.zeros(leading), leading))
        ends = itertools.accumulate(len(leaf.lanes) for leaf in port.words)
        cells = {
            leaf: f"p0[row * {buffer.operand.shape[-1]} + {end - len(leaf.lanes)} + i]"
            for leaf, end in zip(port.words, ends, strict=True)
        }
        self._fields.append((f"{_table(words, cells, [buffer])} {name}", [buffer]))

    def table(
        self,
        name: str,
        words: Any,
        leading: tuple[int, ...],
        arrays: Any = None,
        *,
        written: bool = False,
    ) -> Later:
        """A pytree `[*leading, ...]`, with `read(row, words)` and `write(row, words)` for one row.

        It starts as `arrays`, if there are any.
        """
        if arrays is None:
            port = lanes.sink(words, leading)
        else:
            port = lanes.source(arrays, words, frozenset(lanes.lanes_of(words)), leading)
        buffers = [
            _Buffer(
                None if arrays is None else x,
                jax.ShapeDtypeStruct(x.shape, x.dtype) if written else None,
            )
            for x in port.buffers
        ]
        cells = {leaf: f"p{i}[row * {len(leaf.lanes)} + i]" for i, leaf in enumerate(port.words)}
        self._fields.append((f"{_table(words, cells, buffers)} {name}", buffers))

        def result() -> Any:
            filled = lanes.Port(tuple(buffer.value for buffer in buffers), port.words)
            return lanes.assemble(words, leading, filled)

        return result

    def _field(self, name: str, buffer: _Buffer) -> None:
        self._fields.append((f"{buffer.pointer} {name}", [buffer]))

    def launch(self, blocks: int, threads: int, shared_bytes: int = 0) -> None:
        """Run `blocks` blocks for each member. The `Later`s then have their results."""
        if blocks > _MOST_BLOCKS:
            raise Unsupported(f"it needs {blocks:,} blocks, and a GPU has up to {_MOST_BLOCKS:,}")
        if self._structs:
            self.inputs(constants=jnp.concatenate(self._constants or [np.zeros(1, np.uint32)]))
        self.define(CONSTANTS=self.constant_words)
        self.define(BLOCKS=blocks, THREADS=threads, SHARED_BYTES=shared_bytes)
        buffers = [buffer for _, some in self._fields for buffer in some]
        operands = sorted((b for b in buffers if b.operand is not None), key=lambda b: not b.common)
        results = [b for b in buffers if b.result is not None]
        launch = Launch(
            self._name,
            self._source([*operands, *results]),
            blocks,
            threads,
            shared_bytes,
            sum(b.common for b in operands),
            tuple(b.result for b in results if b.result is not None),
            tuple((i, results.index(b)) for i, b in enumerate(operands) if b in results),
        )
        for buffer, value in zip(results, launch(*(b.operand for b in operands)), strict=True):
            buffer.value = value

    def _source(self, parameters: list[_Buffer]) -> str:
        number = {buffer: i for i, buffer in enumerate(parameters)}  # in place, it is the result's

        def value(buffers: list[_Buffer]) -> str:
            return f"{{{', '.join(f'({b.pointer})p{number[b]}' for b in buffers)}}}"

        pointers = ", ".join(f"void* p{i}" for i in range(len(parameters)))
        values = ", ".join(value(buffers) for _, buffers in self._fields)
        return "".join(
            [
                *(f"constexpr int {name} = {int(size)};\n" for name, size in self._sizes.items()),
                f"{files.PLATFORM}\n",
                files.read(self._parts[0]),
                *self._structs,
                "struct Buffers {\n",
                *(f"  {declaration};\n" for declaration, _ in self._fields),
                "};\n",
                *map(files.read, self._parts[1:]),
                f"KERNEL {files.ENTRY}({pointers}) {{ run({{{values}}}); }}\n",
            ]
        )


def _table(words: Any, cells: dict[lanes.Words, str], buffers: list[_Buffer]) -> str:
    """The C++ type of a table. `cells` say where word `i` of a leaf lies among the buffers."""
    fields = [f"    {buffer.pointer} p{i};\n" for i, buffer in enumerate(buffers)]
    read, write, start = [], [], 0
    for leaf in jax.tree.leaves(words):
        if cell := cells.get(leaf):
            loop = f"      UNROLL for (int i = 0; i < {len(leaf.lanes)}; i++)"
            read.append(f"{loop} words[{start} + i] = to_word({cell});\n")
            write.append(f"{loop} assign({cell}, words[{start} + i]);\n")
        start += len(leaf.lanes)
    return "".join(
        [
            "struct {\n",
            *fields,
            "    INLINE void read(Index row, Word* words) const {\n",
            *read,
            "    }\n    INLINE void write(Index row, const Word* words) const {\n",
            *(write if any(buffer.result is not None for buffer in buffers) else []),
            "    }\n  }",
        ]
    )
