"""Writing a JAX function as an ONNX graph, one equation of its jaxpr at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl import errors
from jaxrl.core.jaxprs import CALLS, Scope, bodies
from jaxrl.errors import ConfigError
from jaxrl.results.export import arithmetic, indexing, layers
from jaxrl.results.export.graph import (
    Graph,
    Inexpressible,
    Operation,
    Tensor,
    is_symbolic,
    stored_as,
)

_RULES = arithmetic.RULES | indexing.RULES | layers.RULES
_IN_WORDS = {
    "while": "a loop whose length is not fixed",
    "scan": "a loop over the batch, as a callback makes",
}


class Translation:
    """Adds JAX functions to a graph.

    What depends on no input is computed now, so it may use any operation. What no result depends
    on is left out, as a critic's layers are.

    Attributes:
        graph: The graph.
        rounding: The relative rounding error of the coarsest float type that JAX computed in.
    """

    def __init__(self) -> None:
        self.graph, self.rounding = Graph(), float(jnp.finfo(jnp.float32).eps)

    def add(self, function: Callable[..., Any], *arguments: Tensor) -> Any:
        """Add `function(*arguments)`, and return its results as tensors.

        Raises:
            ConfigError: It needs an operation that has no translation.
        """
        # Without jit, a loop of fixed length is written out, and no earlier trace is used again.
        with jax.disable_jit():
            traced = _traced(function, arguments)
        try:
            return self._results(*traced, arguments)
        except Inexpressible as error:
            what, *equations = error.args
            raise ConfigError(
                f"{_author(equations)} uses {what}, which jaxrl cannot write as ONNX. Compute it "
                "with other operations, or export for JAX by ending --out in .bin."
            ) from None

    def _call(self, function: Callable[..., Any], *arguments: Tensor) -> Any:
        return self._results(*_traced(function, arguments), arguments)

    def _results(self, jaxpr: Any, tree: Any, arguments: Sequence[Tensor]) -> Any:
        return jax.tree.unflatten(tree, self._run(jaxpr, arguments))

    def _run(self, closed: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
        def rule(equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
            try:
                results = self._equation(equation, operands)
            except Inexpressible as error:
                raise Inexpressible(*error.args, equation) from None
            pairs = zip(results, equation.outvars, strict=True)
            return [_tensor(x.value if isinstance(x, Tensor) else x, own.aval) for x, own in pairs]

        scope = Scope(closed, arguments, _tensor)
        needed, _ = dce_jaxpr(scope.jaxpr, [True] * len(scope.jaxpr.outvars))
        return scope.run(needed.eqns, rule).read(scope.jaxpr.outvars)

    def _equation(self, equation: JaxprEqn, operands: list[Tensor]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        results: list[Any] = [variable.aval for variable in equation.outvars]
        if name in CALLS:
            return self._run(bodies(equation)[0], operands)
        if name == "cond":  # vmap has made a selection of any that depends on an input
            return self._run(params["branches"][int(operands[0].value)], operands[1:])
        if not results:  # such as a debugging print
            return []
        fixed = not any(is_symbolic(size) for x in results for size in x.shape)
        if fixed and name != "dim_as_value" and all(x.is_constant for x in operands):
            arrays = [jnp.asarray(x.value, x.dtype) for x in operands]
            found = equation.primitive.bind(*arrays, **params)
            return list(found) if equation.primitive.multiple_results else [found]
        if all(0 in x.shape for x in results):
            return [self._empty(x.shape, x.dtype) for x in results]
        if name not in _RULES:
            raise Inexpressible(_IN_WORDS.get(name, f"the operation '{name}'"))
        for x in (*operands, *results):
            if stored_as(x.dtype).kind == "f":
                self.rounding = max(self.rounding, float(jnp.finfo(x.dtype).eps))
        operation = Operation(self.graph, params, results[0].shape, results[0].dtype, self._call)
        found = _RULES[name](operation, *operands)
        return found if isinstance(found, list) else [found]

    def _empty(self, shape: tuple[Any, ...], dtype: Any) -> str:
        zeros = self.graph.add("ConstantOfShape", self.graph.sizes(shape))
        return self.graph.cast(zeros, stored_as(dtype))


def _traced(function: Callable[..., Any], arguments: Sequence[Tensor]) -> tuple[Any, Any]:
    """A function's jaxpr, and the tree of its results."""
    examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*examples)
    return jaxpr, jax.tree.structure(results)


def _tensor(value: Any, aval: Any) -> Tensor:
    return Tensor(value, aval.shape, aval.dtype)


def _author(equations: Sequence[JaxprEqn]) -> str:
    """The user's function that made an equation, given that and the calls around it.

    If the config names one of Flax's own layers, it is that layer.
    """

    def within(module: Any, frame: Any) -> bool:
        """Whether a frame lies in the package whose folder holds this module."""
        return Path(frame.file_name).is_relative_to(Path(module.__file__).parent)

    tracebacks: list[Any] = [equation.source_info.traceback for equation in equations]
    frames = [
        frame
        for traceback in filter(None, tracebacks)
        for frame in itertools.takewhile(lambda f: not within(errors, f), traceback.frames)
        if not within(jax, frame)
        and frame.function_name != "ContextDecorator.__call__.<locals>.inner"
    ]
    for frame in sorted(frames, key=lambda frame: within(flax, frame)):
        name = frame.function_name.removesuffix(".__call__")
        return f"{name} ({frame.file_name}, line {frame.line_num})"
    return "The policy"
