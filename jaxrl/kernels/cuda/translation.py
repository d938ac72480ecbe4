"""A traced JAX function as a C++ struct, so that a loss or an env's step is written only once.

Each argument and the result is an array of 32-bit words, one for each lane. The struct's
constructor takes the constants and the first arguments, and computes all that depends on those
alone. Calling it with the other arguments computes the rest.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxrl.kernels.lanes import Lane

C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
}
_LIBRARY = """
    acos acosh asin asinh atan atanh cbrt ceil cos cosh exp exp2 expm1 floor log log1p log2 rsqrt
    sin sinh sqrt tan tanh
"""
_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^"}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")

_ANY_TYPE = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "select": "{0} ? {1} : {2}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
_FLOAT = {
    **{name: f"{name}f({{0}})" for name in _LIBRARY.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_ARITHMETIC | {"div": "/"}).items()},
    **{name: f"{name}f({{0}}, {{1}})" for name in ("atan2", "nextafter", "pow")},
    "abs": "fabsf({0})",
    "erf_inv": "erfinvf({0})",
    "is_finite": "{0} - {0} == 0",
    "logistic": "1 / (1 + expf(-{0}))",
    "neg": "-{0}",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "rem": "fmodf({0}, {1})",
    "square": "{0} * {0}",
}
# Signed overflow is undefined in C++, and wraps in XLA.
_INTEGER = {
    **{name: f"Word({{0}}) {sign} Word({{1}})" for name, sign in _ARITHMETIC.items()},
    **{name: f"{name}({{0}}, {{1}})" for name in _SHIFTS},
    "abs": "{0} < 0 ? 0u - Word({0}) : Word({0})",
    "clz": "leading_zeros({0})",
    "div": "quotient({0}, {1})",
    "neg": "0u - Word({0})",
    "not": "~{0}",
    "population_count": "__popc(own_bits({0}))",
    "rem": "leftover({0}, {1})",
    "square": "Word({0}) * Word({0})",
    "threefry": "threefry({0}, {1}, {2}, {3})",
}
_FORMS = {"f": _FLOAT, "i": _INTEGER, "u": _INTEGER, "b": {"not": "!{0}"}}


def _form(lane: Lane) -> str:
    """The C++ expression for a lane, with `{0}`, `{1}` and so on for its arguments."""
    kind, own = lane.arguments[0].dtype.kind, C_TYPES[lane.dtype.name]
    match lane.operation:
        case "convert":
            return f"truncated<{own}>({{0}})" if kind == "f" and own != "bool" else "{0}"
        case "bitcast":
            return f"from_word<{own}>(to_word({{0}}))"
        case "part":
            return f"{{0}}.words[{lane.static[0]}]"
        case "round":
            return "rintf({0})" if lane.static[0] else "roundf({0})"
        case "integer_pow":
            factors = ["{0}" if kind == "f" else "Word({0})"] * abs(lane.static[0])
            return f"{'1 / ' if lane.static[0] < 0 else ''}({' * '.join(factors) or 1})"
    return _ANY_TYPE.get(lane.operation) or _FORMS[kind][lane.operation]


def _literal(lane: Lane) -> str:
    word = lane.value.view(np.uint32) if lane.dtype.kind == "f" else lane.value.astype(np.uint32)
    return f"from_word<{C_TYPES[lane.dtype.name]}>({word}u)"


class _Statements:
    """Names each distinct expression once, in the constructor if it is the same for every call."""

    def __init__(self) -> None:
        self.names: dict[tuple[str, str], str] = {}
        self.fixed: set[str] = set()

    def name(self, kind: str, text: str, fixed: bool) -> str:
        name = self.names.setdefault((kind, text), f"v{len(self.names)}")
        if fixed:
            self.fixed.add(name)
        return name

    def apply(self, kind: str, form: str, *arguments: str) -> str:
        return self.name(kind, form.format(*arguments), self.fixed.issuperset(arguments))

    def lines(self, fixed: bool, form: str) -> str:
        return "".join(
            form.format(kind=kind, name=name, text=text)
            for (kind, text), name in self.names.items()
            if (name in self.fixed) == fixed
        )


def struct(
    name: str,
    order: Sequence[Lane],
    arguments: Sequence[Sequence[Lane]],
    results: Sequence[Lane],
    constants: Mapping[Lane, int],
    fixed: int = 0,
    approximate: bool = False,
) -> str:
    """The source of the struct `name`, whose constructor takes the first `fixed` arguments.

    `order` has the lanes to compute, and `constants` the place of each input that is no
    argument. With `approximate`, a division or a root is one instruction.
    """
    places: Mapping[Lane, tuple[int, int]] = {
        lane: (i, j) for i, argument in enumerate(arguments) for j, lane in enumerate(argument)
    }
    statements, names = _Statements(), dict[Lane, str]()
    for lane in order:
        kind = "Hash" if lane.operation == "threefry" else C_TYPES[lane.dtype.name]
        operands = [names[argument] for argument in lane.arguments]
        if lane.known:
            names[lane] = statements.name(kind, _literal(lane), True)
        elif lane in places:
            i, j = places[lane]
            names[lane] = statements.name(kind, f"from_word<{kind}>(a{i}[{j}])", i < fixed)
        elif lane.operation == "input":
            word = f"constants[{constants[lane]}]"
            names[lane] = statements.name(kind, f"from_word<{kind}>({word})", True)
        elif approximate and kind == "float" and lane.operation == "div":
            inverse = statements.apply(kind, "fast_inverse({0})", operands[1])
            names[lane] = statements.apply(kind, "{0} * {1}", operands[0], inverse)
        else:
            form = "fast_sqrt({0})" if approximate and lane.operation == "sqrt" else _form(lane)
            names[lane] = statements.apply(kind, form, *operands)
    sizes = "".join(f"ARGUMENT_{i} = {len(words)}, " for i, words in enumerate(arguments))
    parameters = [f"const Word* a{i}" for i in range(len(arguments))]
    first = ", ".join(["const Word* constants", *parameters[:fixed]])
    others = ", ".join([*parameters[fixed:], "Word* r"])
    return "".join(
        [
            f"struct {name} {{\n  static constexpr int {sizes}RESULTS = {len(results)};\n",
            statements.lines(True, "  {kind} {name};\n"),
            f"  INLINE {name}({first}) {{\n",
            statements.lines(True, "    {name} = {text};\n"),
            f"  }}\n  INLINE void operator()({others}) const {{\n",
            statements.lines(False, "    const {kind} {name} = {text};\n"),
            *(f"    r[{i}] = to_word({names[lane]});\n" for i, lane in enumerate(results)),
            "  }\n};\n",
        ]
    )
