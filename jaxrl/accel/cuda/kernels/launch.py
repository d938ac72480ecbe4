"""A kernel as a JAX primitive: launched by XLA on a GPU, and emulated on a CPU.

This is the only module that names XLA's PTX launcher, which is not a public interface.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrl.accel.cuda.kernels import emulator, files, nvrtc
from jaxrl.core.jaxprs import nested

_PTX_LAUNCHER = "__gpu$xla.gpu.ptx"


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel that takes a pointer for each operand, then one for each result.

    Every array has the members on its first axis, except the first `common` operands. The grid has
    the members along x and each one's `blocks` along y.
    """

    name: str
    source: str = dataclasses.field(repr=False)
    blocks: int
    threads: int
    shared_bytes: int
    common: int
    results: tuple[jax.ShapeDtypeStruct, ...]  # of one member
    in_place: tuple[tuple[int, int], ...]  # an operand, and the result that takes its memory
    loses: str | None = None  # why XLA is expected to be faster at these sizes

    @property
    def symbol(self) -> str:
        """Its name in the compiled code, which differs between any two kernels."""
        return f"{self.name}_{hashlib.sha256(self.source.encode()).hexdigest()[:12]}"

    @property
    def code(self) -> str:
        return self.source.replace(files.ENTRY, self.symbol)

    def shapes(self, operands: Any) -> list[jax.ShapeDtypeStruct]:
        members = operands[-1].shape[0]
        return [jax.ShapeDtypeStruct((members, *x.shape), x.dtype) for x in self.results]

    def __call__(self, *operands: Any) -> list[Array]:
        """Run the kernel for one member. Under `vmap`, one launch serves them all."""
        own = (jnp.asarray(x)[None] for x in operands[self.common :])
        return [x[0] for x in launch_p.bind(*operands[: self.common], *own, launch=self)]


def launches(jaxpr: Any) -> Iterator[Launch]:
    """The kernels that a jaxpr launches, at any depth."""
    return (each.params["launch"] for each in nested(jaxpr.eqns) if each.primitive is launch_p)


def obstacle() -> str | None:
    """Why no kernel can be compiled on this machine, if none can."""
    return emulator.obstacle() if jax.default_backend() == "cpu" else nvrtc.obstacle()


def _shapes(*operands: Any, launch: Launch) -> list[Any]:
    return [
        operands[-1].update(shape=x.shape, dtype=x.dtype, weak_type=False)
        for x in launch.shapes(operands)
    ]


def _batched(operands: Any, axes: Any, *, launch: Launch) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    def merged(x: Array, axis: int | None) -> Array:
        x = jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        return x.reshape(-1, *x.shape[2:])

    own = map(merged, operands[launch.common :], axes[launch.common :])
    results = launch_p.bind(*operands[: launch.common], *own, launch=launch)
    return [x.reshape(size, -1, *x.shape[1:]) for x in results], [0] * len(results)


def _call(target: str, operands: Any, launch: Launch, **attributes: Any) -> Any:
    aliases = dict(launch.in_place)
    call = jax.ffi.ffi_call(target, launch.shapes(operands), input_output_aliases=aliases)
    return call(*operands, **attributes)


def _on_gpu(*operands: Array, launch: Launch) -> Any:
    sizes = {
        **{"grid_x": len(operands[-1]), "grid_y": launch.blocks, "grid_z": 1},
        **{"block_x": launch.threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": launch.shared_bytes,
    }
    code = {"name": launch.symbol, "kernel_type": "ptx", "kernel_data": nvrtc.ptx(launch.code)}
    return _call(_PTX_LAUNCHER, operands, launch, **code, **jax.tree.map(np.int32, sizes))


def _on_cpu(*operands: Array, launch: Launch) -> Any:
    count = len(operands) + len(launch.results)
    return _call(emulator.target(launch.symbol, launch.code, count), operands, launch)


def _eagerly(*operands: Array, launch: Launch) -> Any:
    return jax.jit(functools.partial(launch_p.bind, launch=launch))(*operands)


launch_p = Primitive("cuda_launch")
launch_p.multiple_results = True
launch_p.def_impl(_eagerly)
launch_p.def_abstract_eval(_shapes)
batching.primitive_batchers[launch_p] = _batched
mlir.register_lowering(launch_p, mlir.lower_fun(_on_cpu), "cpu")
mlir.register_lowering(launch_p, mlir.lower_fun(_on_gpu))
