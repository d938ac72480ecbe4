"""A whole function as a C++ struct: its arguments, constants and results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.translation.listing import RESULT, Listing
from jaxrl.accel.cuda.kernels.translation.tensors import C_TYPES, KEY, Tensor
from jaxrl.accel.cuda.kernels.translation.walk import JaxprWalk

_MOST_LOCAL_BYTES = 2**14  # of the arrays of one thread


class Translation(NamedTuple):
    """A translated function."""

    source: str
    results: Any  # their shapes and types
    reads: tuple[Any, ...]  # for each leaf of each argument, whether any result depends on it
    constants: list[Any]  # the arrays that it closed over and needs, in the order of their words
    array_bytes: int  # of the arrays that it keeps in memory


def one_of(tree: Any, leading: int = 0) -> Any:
    """The shapes and types in `tree` without their `leading` axes."""

    def example(x: Any) -> jax.ShapeDtypeStruct:
        aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape[leading:], aval.dtype, weak_type=aval.weak_type)

    return jax.tree.map(example, tree)


def word_count(tree: Any) -> int:
    """How many 32-bit words the arrays in `tree` take: one for a number, and two for a key."""
    return sum(x.size * (1 + (C_TYPES.get(str(x.dtype)) == KEY)) for x in jax.tree.leaves(tree))


def translate(
    name: str,
    function: Callable,
    examples: Sequence[Any],
    first_constant: int = 0,
    *,
    fixed: int = 0,
    tables: int = 0,
    team: bool = False,
    in_place: bool = False,
    approximate: bool = False,
    probe: bool = False,
) -> Translation:
    """`function` on pytrees shaped like `examples`, as the struct `name`; or raise `Unsupported`.

    The constructor takes a pointer to the constants, of which this function's start at the word
    `first_constant`, and the first `fixed` arguments. It computes all that depends on those alone.
    The call operator takes the other arguments, and then where to store the result. Each of these
    is an array of words or a row of a table. The first `tables` arguments may have any size, if the
    function only gathers from them.

    With `team`, a whole warp makes the call, and first passes `array_bytes` of shared memory. With
    `in_place`, the function returns a pair, whose halves are stored apart, and the first may be
    stored over an argument. With `approximate`, a division or a root is one instruction. With
    `probe`, only the result's `reads` is of use, and it tells the elements of large arrays apart.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    listing = Listing(team, approximate, probe)
    listing.fixed |= {f"a{i}" for i in range(fixed)}
    walk, types = JaxprWalk(listing), dict[str, str]()

    def leaves(tree: Any) -> Iterator[tuple[str, Any]]:
        for text, x in leaf_types(jax.tree.leaves(tree)):
            types[leaf := listing.name("l")] = text
            yield leaf, x

    arguments = [list(leaves(example)) for example in examples]
    if any(x.size > listing.small for argument in arguments[:fixed] for _, x in argument):
        raise Unsupported(f"its state has an array of more than {listing.small} numbers")
    given = [
        walk.loaded(x, leaf, f"a{i}", i < tables)
        for i, some in enumerate(arguments)
        for leaf, x in some
    ]
    found = iter(walk.run(closed, given))
    parts = shapes if in_place else [shapes]
    _store(listing, [[(leaf, next(found)) for leaf, _ in leaves(part)] for part in parts])
    listing.prune()

    constants = {leaf: x for leaf, x in walk.captured.items() if leaf in listing.needed}
    places = leaf_types(list(map(jax.typeof, constants.values())), first_constant)
    types |= {leaf: text for leaf, (text, _) in zip(constants, places, strict=True)}
    body, array_bytes = listing.body()
    if not team and array_bytes > _MOST_LOCAL_BYTES:
        raise Unsupported(
            f"its arrays take {array_bytes:,} bytes, and the limit is {_MOST_LOCAL_BYTES:,}"
        )
    sizes = {f"ARGUMENT_{i}": word_count(example) for i, example in enumerate(examples)}
    sizes |= {"RESULTS": word_count(shapes), "ARENA": array_bytes * team}
    first = ", ".join(["const Word* constants", *(f"const Word* a{i}" for i in range(fixed))])
    others = [
        *(f"a{i}" for i in range(fixed, len(examples))),
        *(f"r{i}" for i in range(len(parts))),
    ]
    lines = [
        f"struct {name} {{",
        f"  static constexpr int {', '.join(f'{key} = {size}' for key, size in sizes.items())};",
        *(f"  using {leaf} = {text};" for leaf, text in types.items() if leaf in listing.needed),
        "  const Word* constants;",
        *(f"  {kind} {member};" for kind, member, _ in listing.members()),
        f"  INLINE {name}({first}) : constants(constants) {{",
        *(f"    {member} = {text};" for _, member, text in listing.members()),
        "  }",
        f"  template <{', '.join(f'class {x.upper()}' for x in others)}>",
        f"  INLINE void operator()({'char* arena, ' * team}"
        f"{', '.join(f'{x.upper()} {x}' for x in others)}) const {{",
        f"{body}  }}\n}};\n",
    ]
    reads = tuple([leaf in listing.needed for leaf, _ in argument] for argument in arguments)
    return Translation("\n".join(lines), shapes, reads, list(constants.values()), array_bytes)


def leaf_types(avals: list[Any], start: int = 0) -> Iterator[tuple[str, Any]]:
    """For each array, the C++ type that says where it lies among words or in a table."""
    number = 0  # among those that are not empty
    for x in avals:
        yield f"Leaf<{C_TYPES.get(str(x.dtype))}, {number}, {start}, {x.size}>", x
        number, start = number + bool(x.size), start + word_count(x)


def _store(listing: Listing, parts: list[list[tuple[str, Tensor]]]) -> None:
    """Store each part's leaves. Of two parts, the first is worked out first and stored last."""
    parts = [[(leaf, x.settled() if x.small else x) for leaf, x in part] for part in parts]
    if len(parts) > 1:
        parts[0] = [(leaf, x if x.small or x.memory else x.copied()) for leaf, x in parts[0]]
    for number, part in reversed(list(enumerate(parts))):
        for leaf, x in part:
            if not x.small:
                with listing.each(x.size) as i:
                    listing.do(f"store<{leaf}>(r{number}, {i}, {x.read(i)});", RESULT)
        alone = ("__syncwarp(); if (LANE == 0)", " __syncwarp();") if listing.team else ("", "")
        with listing.block(*alone):
            for leaf, x in part:
                for index, element in enumerate(x.elements() if x.small else ()):
                    listing.do(f"store<{leaf}>(r{number}, {index}, {element});", RESULT)
