"""Compiling a cheap function as a few XLA kernels that stay on the calling thread.

XLA's CPU back end runs a program as hundreds of small kernels, and hands some to other threads.
Waking those threads and waiting for them can cost more than a small network's gradient step.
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
from jax.extend.core import JaxprEqn

from jaxrl.accel.cpu.products import plain_products, unfused
from jaxrl.core.jaxprs import CALLS, LOOPS, OperandAxes, Scope, bodies, nested, rebound

# The first option compiles each small loop as one kernel. The others tile the products that
# `_OPTIONS` keep away from the libraries, and have no effect on other products. A tile must not be
# more than 2 vectors wide: with 3 or 4, XLA writes some columns twice.
_BACKEND_OPTIONS = (
    "xla_cpu_small_while_loop_byte_threshold=300000,xla_force_enable_experimental_llvm_ir_gemm=1,"
    "xla_llvm_ir_gemm_tile_size=6:8:2*vectwidth"
)
# The second flag lets XLA use the widest vectors that the CPU has. Its region analysis would save
# some copies, but must stay off: it gives several in-place operands of a foreign call one buffer.
CPU_FLAGS = f"--xla_backend_extra_options={_BACKEND_OPTIONS} --xla_cpu_prefer_vector_width=512"
_OPTIONS = {"xla_cpu_multi_thread_eigen": False, "xla_cpu_experimental_ynn_fusion_type": ""}

MOST_WORK = 3e6  # multiply-adds; above this, the libraries' products and other cores gain more
_LARGE, _NARROW = 1024, 4  # elements; columns

_ANNOTATIONS = {"reshard", "xla_metadata_value"}  # these compute nothing
# XLA ends the process if a kernel holds what it cannot, so only tested primitives go into one.
_KERNEL_PRIMITIVES = """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    concatenate convert_element_type copy cos cummax cummin cumprod cumsum div dot_general
    dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp expm1 floor gather ge gt integer_pow
    iota is_finite le log log1p logistic lt max min mul ne neg nextafter not one_minus_square
    optimization_barrier or pad platform_index pow random_bits random_fold_in random_seed
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_sum rem reshape rev round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin slice split sqrt square squeeze stack stop_gradient sub tanh tile
    transpose unstack xor
"""
IN_KERNEL = frozenset(_KERNEL_PRIMITIVES.split())
_BETWEEN_KERNELS = {"scatter", "scatter-add", "scatter-max", "scatter-min", "sort"}
_SUPPORTED = IN_KERNEL | _BETWEEN_KERNELS | _ANNOTATIONS | LOOPS | CALLS


def jit_small(function: Callable[..., Any], args: Any, work: float, **options: Any) -> Any:
    """`jax.jit(function, **options)`, compiled as a few kernels where that is possible and gains.

    It is the plain `jax.jit` on an accelerator, for much work, if XLA has not read `CPU_FLAGS`,
    and for a function with anything that a kernel cannot hold, such as a convolution or a callback.

    Args:
        function: takes and returns trees of arrays.
        args: arguments of the shapes and dtypes with which it will be called.
        work: roughly how many multiply-adds one forward pass in it takes.
        **options: passed to `jax.jit`.
    """
    if work > MOST_WORK or not available():
        return jax.jit(function, **options)
    trace = jax.jit(plain_products()(function)).trace  # which traces once for equal shapes
    if not all(map(_is_supported, nested(trace(*args).jaxpr.eqns))):
        return jax.jit(function, **options)

    def inlined(*args: Any) -> Any:
        traced = trace(*args)
        results = _run(traced.jaxpr, False, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return jax.jit(inlined, compiler_options=_OPTIONS, **options)


@functools.cache
def available() -> bool:
    """Return whether XLA has read `CPU_FLAGS`. It has not if JAX started before they were set."""
    if jax.default_backend() != "cpu" or _BACKEND_OPTIONS not in os.environ.get("XLA_FLAGS", ""):
        return False
    loop = jax.jit(lambda x, count: lax.fori_loop(0, count, lambda _, x: 1 - x * x, x))
    compiled = loop.lower(jax.ShapeDtypeStruct((4096,), jnp.float32), 1).compile()
    return "xla_cpu_small_call" in (compiled.as_text() or "")


def _is_supported(equation: JaxprEqn) -> bool:
    name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
    if name not in _SUPPORTED:
        return False
    dtypes: set[Any] = {getattr(atom.aval, "dtype", None) for atom in atoms}
    # Products are rewritten for float32 alone, and no other precision has been tested.
    rest = dtypes - {jnp.dtype("float32")}
    return not any(name == "dot_general" or jnp.issubdtype(x, jnp.inexact) for x in rest)


def _contains(equation: JaxprEqn, names: set[str]) -> bool:
    return any(each.primitive.name in names for each in nested([equation]))


def _run(closed: Any, inside: bool, *arguments: Any) -> list[Any]:
    """Trace a jaxpr again, and make one kernel of each run of equations that can be one.

    `inside` says that the whole jaxpr lies in a kernel already.
    """
    scope = Scope(closed, arguments)
    later = scope.jaxpr.eqns
    stretches = itertools.groupby(later, lambda e: inside or _contains(e, _BETWEEN_KERNELS))
    for as_it_is, stretch in stretches:
        equations = list(stretch)
        later = later[len(equations) :]
        if as_it_is:
            scope.run(equations, functools.partial(_equation, inside))
        else:
            readers = (scope.jaxpr.outvars, *(each.invars for each in later))
            _kernel(equations, scope, {id(atom) for atoms in readers for atom in atoms})
    return scope.read(scope.jaxpr.outvars)


def _kernel(equations: Sequence[JaxprEqn], scope: Scope, needed: set[int]) -> None:
    """Run the equations as one kernel, and add to `scope` the results whose id is `needed`."""
    results = [each for equation in equations for each in equation.outvars if id(each) in needed]

    def body() -> list[Any]:
        return scope.copy().run(equations, functools.partial(_equation, True)).read(results)

    # XLA aborts if a kernel leaves a parameter unused, so the kernel passes all to a second call.
    marked = set_xla_metadata(
        jax.jit(lambda: unfused(body))(), inlineable="false", xla_cpu_small_call="true"
    )
    scope.values.update(zip(results, marked, strict=True))


def _equation(inside: bool, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Trace one equation again, with its matrix products in the form that XLA compiles best."""
    primitive, params = equation.primitive, equation.params
    if primitive.name == "dot_general":
        return [_product(equation, *operands)]
    if primitive.name == "concatenate" and sum(map(jnp.size, operands)) > _LARGE:
        # Fused with its readers, it would branch for each element.
        return [unfused(functools.partial(primitive.bind, **params), *operands)]
    if inside and not _contains(equation, {"dot_general"}):  # its bodies have nothing to rewrite
        return rebound(equation, operands, None)
    if primitive.name in CALLS:
        return _run(bodies(equation)[0], inside, *operands)
    return rebound(equation, operands, lambda body, *arguments: _run(body, inside, *arguments))


def _product(equation: JaxprEqn, a: Array, b: Array) -> Array:
    """Rewrite a product as `[M, K] @ [K, N]`, since XLA's code for others is 40 times slower."""
    left, right = OperandAxes.of(equation)
    shape = [*(a.shape[i] for i in (*left.batch, *left.free)), *(b.shape[i] for i in right.free)]
    if a.ndim - 1 in left.free and b.ndim - 1 in right.free and a.size + math.prod(shape) > b.size:
        # This is a weight's gradient, which is transposed next. Swapping them transposes less.
        x, y = _matrices(b, right, left=True), _matrices(a, left, left=False)
        return unfused(jnp.matmul, x, y).mT.reshape(shape)
    x, y = _matrices(a, left, left=True), _matrices(b, right, left=False)
    if y.shape[-1] < _NARROW < x.shape[-2]:  # a head, whose columns would not fill a vector
        columns = [unfused(jnp.matvec, x, column) for column in jnp.unstack(y, axis=-1)]
        return jnp.stack(columns, -1).reshape(shape)
    return unfused(jnp.matmul, x, y).reshape(shape)


def _matrices(x: Array, axes: OperandAxes, left: bool) -> Array:
    order, shape = axes.as_matrices(x.shape, left)
    if order != tuple(range(x.ndim)):
        x = unfused(lambda x: x.transpose(order), x)
    return x.reshape(shape)
