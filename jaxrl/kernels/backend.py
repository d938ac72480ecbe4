"""The only module that knows the Triton kernels' language: Pallas, through its Triton back end.

Inside a kernel every array has power-of-two dimensions, and memory is reached only through `load`
and `store`, which mask whatever part of a span lies outside the buffer.
"""

import contextlib
import functools
import importlib
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels.devices import Target
from jaxrl.kernels.errors import Unsupported

Ref = Any
"""A buffer in device memory, as a kernel sees it."""

SMALLEST_PRODUCT = 16  # tensor cores take no shorter dimension
_DEPRECATION = "The Pallas Triton backend is deprecated"

# Part of jit's cache key, so a trace made for the interpreter is never reused for CUDA.
_cuda_forced = jax.make_user_context(False)


class Span(NamedTuple):
    """`size` consecutive indices from `start`, which may run past the end of the buffer."""

    start: int | Array
    size: int

    def indices(self) -> Array:
        return lax.iota(jnp.int32, self.size) + self.start


Index = int | Array | Span


class Resources(NamedTuple):
    """What one block needs."""

    warps: int
    shared_bytes: int = 0  # an upper estimate; the compiler makes the allocation


def padded(size: int) -> int:
    """The length that a dimension of `size` has on chip."""
    return max(SMALLEST_PRODUCT, 1 << (size - 1).bit_length())


def interpreted() -> bool:
    """Whether kernels traced now are interpreted on the CPU rather than compiled for a GPU."""
    return not _cuda_forced.value and _device().platform == "cpu"


def launch(
    kernel: Callable, inputs: Any, outputs: Any, grid: tuple[int, ...], needs: Resources
) -> Any:
    """Run `kernel(block, input_refs, output_refs)` for every index `block` of the grid.

    `inputs` is a pytree of arrays and `outputs` one of shapes. Blocks run in no particular order,
    so no two may store to the same element.
    """
    pallas, triton = _language()
    Target.of(_device()).fitting(needs.shared_bytes)
    arrays, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten(outputs)
    if 0 in grid or any(0 in x.shape for x in (*arrays, *shapes)):
        raise Unsupported("an array is empty")

    def body(*refs: Ref) -> None:
        block = tuple(pallas.program_id(axis) for axis in range(len(grid)))
        sources = jax.tree.unflatten(input_tree, refs[: len(arrays)])
        kernel(block, sources, jax.tree.unflatten(output_tree, refs[len(arrays) :]))

    # JAX warns when the caller's program is lowered, long after any `catch_warnings` here ends.
    warnings.filterwarnings("ignore", _DEPRECATION, DeprecationWarning)
    call = pallas.pallas_call(
        body,
        shapes,
        grid=grid,
        name=kernel.__name__,
        interpret=interpreted(),
        compiler_params=triton.CompilerParams(num_warps=needs.warps, num_stages=1),
    )
    return jax.tree.unflatten(output_tree, call(*arrays))


def load(ref: Ref, *index: Index) -> Array:
    """Read one axis for each span in `index`, with zeros beyond the buffer's end."""
    view, mask = _view(ref, index)
    other = None if mask is None else jnp.zeros((), ref.dtype)
    return _language()[1].load(view, mask=mask, other=other)


def store(ref: Ref, value: Array, *index: Index) -> None:
    """Write the part of `value` that lies inside the buffer."""
    view, mask = _view(ref, index)
    _language()[1].store(view, value, mask=mask)


def when(condition: Array, action: Callable[[], None]) -> None:
    """Run `action` in the blocks where the scalar `condition` holds."""
    _language()[0].when(condition)(action)


def fast_tanh(x: Array) -> Array:
    """The GPU's one-instruction tanh, whose relative error of 2^-11 is that of a float16."""
    return jnp.tanh(x) if interpreted() else _language()[1].approx_tanh(x)


def lower_for_cuda(function: Callable, *args: Any) -> jax.stages.Lowered:
    """Lower a program for CUDA, with its kernels compiled, on a machine that may have no GPU."""
    with as_on_an_h100():
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))


def _view(ref: Ref, index: Sequence[Index]) -> tuple[Ref, Array | None]:
    shape = tuple(i.size for i in index if isinstance(i, Span))
    axes = iter(range(len(shape)))
    positions, inside = [], []
    for i, length in zip(index, ref.shape, strict=True):
        if not isinstance(i, Span):
            positions.append(jnp.asarray(i, jnp.int32))
            continue
        positions.append(lax.broadcasted_iota(jnp.int32, shape, next(axes)) + i.start)
        if not isinstance(i.start, int) or i.start + i.size > length:
            inside.append(positions[-1] < length)
    return ref.at[tuple(positions)], functools.reduce(operator.and_, inside) if inside else None


def _language() -> tuple[ModuleType, ModuleType]:
    try:
        pallas = importlib.import_module("jax.experimental.pallas")
        return pallas, importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        raise Unsupported(f"this JAX has no Triton back end for Pallas ({error})") from error


def _device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


@contextlib.contextmanager
def as_on_an_h100() -> Iterator[None]:
    """Trace and lower kernels for an H100, and say so when JAX asks which GPU the CPU is.

    Before 0.11 JAX assumes one itself. The public way, an abstract mesh, does not reach inside a
    `shard_map`.
    """
    with _cuda_forced(True), contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):
            info = importlib.import_module("jax._src.pallas.triton.gpu_info")
            info.registry["cpu"] = lambda: info.get_gpu_info_from_version(info.GpuVersion.H100)
            stack.callback(info.registry.pop, "cpu")
        yield
