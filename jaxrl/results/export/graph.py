"""An ONNX graph under construction, and the arrays in it.

A size is a number, or one of JAX's symbolic dimensions if it depends on the batch size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxrl.version import VERSION

OPSET, _IR_VERSION = 17, 8  # those of ONNX 1.12
(BATCH,) = jax.export.symbolic_shape("batch")
_MOVES = ("Reshape", "Transpose", "Slice", "Expand")  # these change no element
is_symbolic = jax.export.is_symbolic_dim


class Inexpressible(Exception):
    """An operation has no translation. The message names it, to follow the word "uses"."""


def stored_as(dtype: Any) -> np.dtype:
    """The dtype in which the graph holds JAX's `dtype`. Runtimes support few others throughout."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.dtype(bool)
    raise Inexpressible(f"values of the type {dtype}")


class Tensor(NamedTuple):
    """An array of the jaxpr, with the shape and the dtype that it has in JAX."""

    value: Any  # its name in the graph; or the array itself, if it depends on no input
    shape: tuple[Any, ...]
    dtype: Any

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.value, str)


class Graph:
    """Collects nodes. An operand is a `Tensor`, the name of a result, or a NumPy array."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._reshaped: dict[str, Tensor] = {}  # what each result of a Reshape was made from
        # The float form of each int32 array that comes from a uint8 input. One of the two is used.
        self._as_float: dict[str, str] = {}

    def input(self, name: str, shape: tuple[Any, ...], dtype: Any) -> Tensor:
        """Declare an input, whose first axis is the batch."""
        self._inputs.append(_declared(name, shape, dtype))
        dtype, stored = np.dtype(dtype), stored_as(dtype)
        if dtype != np.uint8:
            return Tensor(name if stored == dtype else self.cast(name, stored), shape, dtype)
        real = self.cast(name, np.float32)  # TensorRT casts uint8 only to floats
        wide = self.cast(real, stored)
        self._as_float[wide] = real
        return Tensor(wide, shape, dtype)

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node with one result, and return the name of that."""
        (name,) = self.add_several(operator, 1, *operands, **attributes)
        if operator in _MOVES and (real := self._as_float.get(self._name(operands[0]))):
            self._as_float[name] = self.add(operator, real, *operands[1:], **attributes)
        return name

    def add_several(
        self, operator: str, results: int, *operands: Any, **attributes: Any
    ) -> list[str]:
        """Add a node, and return the names of its results."""
        names = [f"/{operator}_{len(self._nodes)}:{i}" for i in range(results)]
        inputs = [self._name(operand) for operand in operands]
        self._nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            if not operand.is_constant:
                return operand.value
            stored = stored_as(operand.dtype)
            operand = np.asarray(operand.value, operand.dtype).astype(stored)
        key = operand.shape, operand.dtype, operand.tobytes()
        if key not in self._constants:
            name = f"/constant_{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(np.asarray(operand), name)
        return self._constants[key].name

    def cast(self, operand: Any, dtype: Any) -> str:
        name = self._name(operand)
        if name in self._as_float and np.dtype(dtype) == np.float32:
            return self._as_float[name]
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def sizes(self, sizes: Sequence[Any]) -> Any:
        """An int64 vector of these sizes."""
        if not any(map(is_symbolic, sizes)):
            return np.array(sizes, np.int64)
        factors, rests = zip(*map(_linear, sizes), strict=True)
        batch = self.add("Shape", self._inputs[0].name, end=1)
        return self.add("Add", self.add("Mul", batch, self.sizes(factors)), self.sizes(rests))

    def size(self, size: Any) -> Any:
        """An int64 scalar."""
        return self.add("Squeeze", self.sizes([size])) if is_symbolic(size) else np.int64(size)

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        shape = tuple(shape)
        if x.is_constant:
            return Tensor(np.reshape(x.value, shape), shape, x.dtype)
        source = self._reshaped.get(x.value, x)
        if source.shape == shape:
            return Tensor(source.value, shape, x.dtype)
        inferred = [-1 if is_symbolic(n) else n for n in shape]
        name = self.add(
            "Reshape", source, self.sizes(shape if inferred.count(-1) > 1 else inferred)
        )
        self._reshaped[name] = source
        return Tensor(name, shape, x.dtype)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(x.shape[axis] for axis in order)
        if x.is_constant:
            return Tensor(np.transpose(x.value, order), shape, x.dtype)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return Tensor(self.add("Transpose", x, perm=list(order)), shape, x.dtype)

    def merge(self, x: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
        """`x` with one axis for each group of its axes."""
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return self.reshape(self.transpose(x, [a for group in groups for a in group]), shape)

    def model(
        self, outputs: Mapping[str, Tensor], metadata: Mapping[str, str] = {}
    ) -> onnx.ModelProto:
        """The finished model, with only the nodes and the constants that these outputs need."""
        for name, x in outputs.items():
            result = x if stored_as(x.dtype) == x.dtype else self.cast(x, x.dtype)
            self._nodes.append(helper.make_node("Identity", [self._name(result)], [name]))
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "policy",
            self._inputs,
            [_declared(name, x.shape, x.dtype) for name, x in outputs.items()],
            [constant for constant in self._constants.values() if constant.name in needed],
        )
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="jaxrl",
            producer_version=VERSION,
        )
        helper.set_model_props(model, dict(metadata))
        return model


class Operation(NamedTuple):
    """What a rule gets beside the operands of the equation that it translates."""

    graph: Graph
    params: Mapping[str, Any]
    shape: tuple[Any, ...]  # of the first result
    dtype: Any
    call: Callable[..., Any]  # `call(function, *tensors)` translates a JAX function on tensors


# It returns a `Tensor` or a name for each result of the equation, in a list if there are several.
Rule = Callable[..., Any]


def _linear(size: Any) -> tuple[int, int]:
    """The numbers `a` and `b` for which `size` is `a * BATCH + b`."""
    factor, rest = divmod(size, BATCH) if is_symbolic(size) else (0, size)
    if is_symbolic(factor) or is_symbolic(rest):
        raise Inexpressible(f"an axis of the size {size}")
    return factor, rest


def _declared(name: str, shape: Sequence[Any], dtype: Any) -> onnx.ValueInfoProto:
    sizes = [str(n) if is_symbolic(n) else n for n in shape]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, sizes)
