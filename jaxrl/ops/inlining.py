"""A cheap function as a few kernels on the calling thread, for XLA's CPU back end.

XLA runs a program as hundreds of small kernels, and hands some to other threads. Waking them and
waiting for them can cost more than a small network's gradient step.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, Literal

# For XLA_FLAGS, which alone can hold them. The first compiles each small loop as one kernel. The
# others tile the products that `OPTIONS` keep from the libraries, and act only with those. A tile
# must not be more than 2 vectors wide: with 3 or 4, XLA writes some columns twice.
BACKEND_OPTIONS = (
    "xla_cpu_small_while_loop_byte_threshold=300000,xla_force_enable_experimental_llvm_ir_gemm=1,"
    "xla_llvm_ir_gemm_tile_size=6:8:2*vectwidth"
)
OPTIONS = {"xla_cpu_multi_thread_eigen": False, "xla_cpu_experimental_ynn_fusion_type": ""}

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
_OUTSIDE = ("scatter", "sort")  # a kernel cannot hold these
_LARGE, _NARROW = 1024, 4  # elements; columns

_Values = dict[Any, Any]  # by a jaxpr's variable


@functools.cache
def available() -> bool:
    """Whether XLA has read `BACKEND_OPTIONS`. It has not if JAX started before they were set."""
    if jax.default_backend() != "cpu" or BACKEND_OPTIONS not in os.environ.get("XLA_FLAGS", ""):
        return False
    loop = jax.jit(lambda x, count: lax.fori_loop(0, count, lambda _, x: 1 - x * x, x))
    compiled = loop.lower(jax.ShapeDtypeStruct((4096,), jnp.float32), 1).compile()
    return "xla_cpu_small_call" in (compiled.as_text() or "")


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """To be compiled with `OPTIONS`. It must have no convolution, collective or library call."""

    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(closed, False))

    return call


def _run(closed: Any, inside: bool, *arguments: Any) -> list[Any]:
    """Unless it is `inside` a kernel already, each stretch of equations that can be one is."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))
    rest = jaxpr.eqns
    for plain, group in itertools.groupby(jaxpr.eqns, lambda e: inside or _uses(e, _OUTSIDE)):
        equations = list(group)
        rest = rest[len(equations) :]
        if plain:
            _apply(equations, values, inside)
        else:
            needed = {
                id(atom) for atoms in (jaxpr.outvars, *(e.invars for e in rest)) for atom in atoms
            }
            values |= _kernel(equations, values, needed)
    return [_read(values, atom) for atom in jaxpr.outvars]


def _kernel(equations: Sequence[JaxprEqn], values: _Values, needed: set[int]) -> _Values:
    results = [each for equation in equations for each in equation.outvars if id(each) in needed]

    def body() -> list[Any]:
        own = _apply(equations, dict(values), True)
        return [own[each] for each in results]

    # XLA aborts if a kernel leaves a parameter unused, so the kernel passes all to a second call.
    marked = set_xla_metadata(
        jax.jit(lambda: apart(body))(), inlineable="false", xla_cpu_small_call="true"
    )
    return dict(zip(results, marked, strict=True))


def _apply(equations: Sequence[JaxprEqn], values: _Values, inside: bool) -> _Values:
    for equation in equations:
        primitive, params = equation.primitive, equation.params
        operands = [_read(values, atom) for atom in equation.invars]
        enter = not inside or _uses(equation, ("dot_general",))
        if primitive.name == "dot_general":
            results = [_product(params["dimension_numbers"], *operands)]
        elif primitive.name == "concatenate" and sum(map(jnp.size, operands)) > _LARGE:
            # Fused with its readers, it would branch for each element.
            results = [apart(functools.partial(primitive.bind, **params), *operands)]
        elif enter and primitive.name in _CALLS:
            results = _run(_bodies(equation)[0], inside, *operands)
        else:
            if enter and primitive.name in ("scan", "while", "cond"):
                params = {name: _retraced(value, inside) for name, value in params.items()}
            bound = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = bound if primitive.multiple_results else [bound]
        values.update(zip(equation.outvars, results, strict=True))
    return values


def _retraced(value: Any, inside: bool) -> Any:
    if type(value) is tuple:
        return tuple(_retraced(each, inside) for each in value)
    if hasattr(value, "eqns"):
        return jax.make_jaxpr(functools.partial(_run, value, inside))(*value.in_avals)
    return value


def _product(axes: Any, a: Array, b: Array) -> Array:
    """As `[M, K] @ [K, N]`: any other form is compiled as a loop that is 40 times slower."""
    (summed_a, summed_b), (shared_a, shared_b) = axes
    free_a = [i for i in range(a.ndim) if i not in (*summed_a, *shared_a)]
    free_b = [i for i in range(b.ndim) if i not in (*summed_b, *shared_b)]
    shape = [*(a.shape[i] for i in (*shared_a, *free_a)), *(b.shape[i] for i in free_b)]
    if a.ndim - 1 in free_a and b.ndim - 1 in free_b and a.size + math.prod(shape) > b.size:
        # A weight's gradient, which is transposed next. This order transposes less.
        x, y = _matrices(b, shared_b, free_b, summed_b), _matrices(a, shared_a, summed_a, free_a)
        return apart(jnp.matmul, x, y).mT.reshape(shape)
    x, y = _matrices(a, shared_a, free_a, summed_a), _matrices(b, shared_b, summed_b, free_b)
    if y.shape[-1] < _NARROW < x.shape[-2]:  # a head, whose columns would not fill a vector
        return jnp.stack(
            [apart(jnp.matvec, x, column) for column in jnp.unstack(y, axis=-1)], -1
        ).reshape(shape)
    return apart(jnp.matmul, x, y).reshape(shape)


def _matrices(x: Array, batch: Any, rows: Any, columns: Any) -> Array:
    order, shape = (*batch, *rows, *columns), [x.shape[i] for i in batch]
    shape += [math.prod(x.shape[i] for i in part) for part in (rows, columns)]
    if order != tuple(range(x.ndim)):
        x = apart(lambda x: x.transpose(order), x)
    return x.reshape(shape)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` in a call that XLA keeps, and across which it fuses nothing."""
    if jax.default_backend() != "cpu":
        return lax.optimization_barrier(function(*lax.optimization_barrier(args)))
    return set_xla_metadata(jax.jit(function)(*args), inlineable="false")


def _read(values: _Values, atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def _bodies(equation: JaxprEqn) -> list[Any]:
    params = [x for v in equation.params.values() for x in (v if type(v) is tuple else [v])]
    return [each for each in params if hasattr(each, "eqns")]


def _uses(equation: JaxprEqn, prefixes: tuple[str, ...]) -> bool:
    inner = (each for body in _bodies(equation) for each in body.eqns)
    return equation.primitive.name.startswith(prefixes) or any(_uses(e, prefixes) for e in inner)
