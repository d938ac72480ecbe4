"""Putting one kernel together: its constants, translated functions, buffers and fixed source."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.accel.cuda.kernels import files, translation
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.launch import Launch
from jaxrl.accel.cuda.kernels.translation import C_TYPES, Translation, word_count
from jaxrl.core.rows import as_words

_MOST_BLOCKS = 2**16 - 1  # along a grid's second axis
_POINTED_AT = C_TYPES | {"float16": "Half"}

Later = Callable[[], Any]
"""Gives a result, once the kernel has been launched."""


@dataclasses.dataclass(eq=False)
class _Buffer:
    operand: Any  # None for a result that starts unwritten
    result: jax.ShapeDtypeStruct | None = None
    common: bool = False
    value: Any = None  # of the result, after the launch

    @property
    def pointer(self) -> str:
        if self.result is None:
            return f"const {_POINTED_AT[self.operand.dtype.name]}*"
        return f"{_POINTED_AT[self.result.dtype.name]}*"


def words_of(tree: Any, leading: tuple[int, ...] = (), multiple: int = 1) -> Array:
    """The leaves side by side as `[*leading, words]`, padded to a `multiple` of words."""
    leaves = (jnp.asarray(x) for x in jax.tree.leaves(tree))
    parts = [as_words(translation.raw(x)).reshape(*leading, -1) for x in leaves if x.size]
    if spare := -sum(part.shape[-1] for part in parts) % multiple:
        parts.append(jnp.zeros((*leading, spare), jnp.uint32))
    return jnp.concatenate(parts, -1)


def arguments_read(subject: str, function: Callable, *arguments: Any) -> list[bool]:
    """For each argument, whether any element of the function's result depends on it."""
    examples = translation.one_of(arguments)
    made = Kernel("").function("Probe", subject, function, *examples, probe=True)
    return list(map(any, made.reads))


class Kernel:
    """A kernel that is being put together from the files `parts` of `src`.

    They define `run(const Buffers& b)`, and each buffer added here is a field of `b`. All arrays
    are those of one member. What a translated function closes over reaches it through
    `b.constants`, which has CONSTANTS words for each member.
    """

    loses: str | None = None  # as in `Launch`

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
        """Put these constant integers in front of the source."""
        self._sizes |= sizes

    def declare(self, source: str) -> None:
        """Put some C++ in front of the fixed source."""
        self._structs.append(source)

    def function(
        self, name: str, subject: str, function: Callable, *examples: Any, **options: Any
    ) -> Translation:
        """Translate `function` as the struct `name`, or raise `Unsupported` about `subject`.

        `examples` and `options` are those of `translation.translate`.
        """
        start = sum(x.size for x in self._constants)
        try:
            translated = translation.translate(name, function, examples, start, **options)
        except Unsupported as reason:
            raise Unsupported(f"{subject} cannot run in a kernel: {reason}") from None
        self._constants += map(words_of, translated.constants)
        self.declare(translated.source)
        return translated

    @property
    def constant_words(self) -> int:
        """The length of `b.constants` for one member."""
        return max(1, sum(x.size for x in self._constants))

    def common(self, name: str, array: np.ndarray) -> None:
        """Add an input that all members share."""
        self._field(name, _Buffer(array, common=True))

    def inputs(self, **arrays: Array | list[Array]) -> None:
        """Add inputs, each as a pointer. A list of arrays of one type is an array of pointers."""
        for name, array in arrays.items():
            if isinstance(array, list):
                self._pointers(name, list(map(_Buffer, array)))
            else:
                self._field(name, _Buffer(jnp.asarray(array)))

    def output(self, name: str, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Later:
        """Add a result, as a pointer to memory that has not been written."""
        self._field(name, buffer := _Buffer(None, jax.ShapeDtypeStruct(shape, dtype)))
        return lambda: buffer.value

    def in_place(self, name: str, arrays: Sequence[Any]) -> Later:
        """Add arrays of one type that the kernel changes, as an array of pointers.

        One that is only a `ShapeDtypeStruct` starts unwritten.
        """
        operands = (None if isinstance(x, jax.ShapeDtypeStruct) else x for x in arrays)
        results = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        self._pointers(name, buffers := list(map(_Buffer, operands, results)))
        return lambda: [buffer.value for buffer in buffers]

    def packed(self, name: str, arrays: Any, axes: int, reads: Sequence[bool]) -> None:
        """Add an input like a `table`, but in one buffer, which XLA can make in one launch.

        It has only `read`, and only the leaves that are marked in `reads`.
        """
        leaves, start, width = jax.tree.leaves(arrays), 0, 0
        leading, kept, places = leaves[0].shape[:axes], [], []
        for x, read in zip(leaves, reads, strict=True):
            size = word_count(translation.one_of(x, axes))
            if read:
                kept.append(x)
                places.append(f", Leaf<Word, {width}, {start}, {size}>")
                width += size
            start += size
        buffer = _Buffer(words_of(kept or jnp.zeros(leading), leading))
        self._fields.append((f"Packed<{max(width, 1)}{''.join(places)}> {name}", [buffer]))

    def table(self, name: str, arrays: Any, axes: int, *, written: bool = False) -> Later:
        """Add a pytree as a `Table`, whose rows are its first `axes` axes.

        The kernel may change it if it is `written`. A leaf that is only a `ShapeDtypeStruct` starts
        unwritten.
        """
        leaves, tree = jax.tree.flatten(arrays)
        buffers = {}
        for i, x in enumerate(leaves):
            new = isinstance(x, jax.ShapeDtypeStruct)
            if (shape := jax.eval_shape(translation.raw, x)).size:
                result = jax.ShapeDtypeStruct(shape.shape, shape.dtype) if written else None
                buffers[i] = _Buffer(None if new else translation.raw(jnp.asarray(x)), result)
        rows = translation.one_of(leaves, axes)
        types = [text for text, _ in translation.leaf_types(rows)]
        kind = f"Table<{', '.join(types[i] for i in buffers)}>"
        self._fields.append((f"{kind} {name}", list(buffers.values())))

        def leaf(i: int, x: jax.ShapeDtypeStruct) -> Array:
            if i not in buffers:
                return jnp.zeros(x.shape, x.dtype)
            return (
                buffers[i].value
                if x.dtype == buffers[i].value.dtype
                else translation.keys(buffers[i].value)
            )

        return lambda: jax.tree.unflatten(
            tree, [leaf(*pair) for pair in enumerate(translation.one_of(leaves))]
        )

    def new_table(self, name: str, row: Any, *leading: int) -> Later:
        """Add a result as a `table` `[*leading, ...]`, whose rows have the shapes of `row`."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), row)
        return self.table(name, shapes, len(leading), written=True)

    def _field(self, name: str, buffer: _Buffer) -> None:
        self._fields.append((f"{buffer.pointer} {name}", [buffer]))

    def _pointers(self, name: str, buffers: list[_Buffer]) -> None:
        self._fields.append((f"{buffers[0].pointer} {name}[{len(buffers)}]", buffers))

    def launch(self, blocks: int, threads: int, shared_bytes: int = 0, resident: int = 1) -> None:
        """Run `blocks` blocks for each member. The `Later`s then have their results.

        The compiler leaves enough registers for `resident` blocks to share a processor.
        """
        if blocks > _MOST_BLOCKS:
            raise Unsupported(f"it needs {blocks:,} blocks, and a GPU has up to {_MOST_BLOCKS:,}")
        if self._structs:
            self.inputs(constants=jnp.concatenate(self._constants or [np.zeros(1, np.uint32)]))
        self.define(CONSTANTS=self.constant_words)
        self.define(BLOCKS=blocks, THREADS=threads, SHARED_BYTES=shared_bytes, RESIDENT=resident)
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
            self.loses,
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
                f"KERNEL {files.ENTRY}({pointers}) {{ run(Buffers{{{values}}}); }}\n",
            ]
        )
