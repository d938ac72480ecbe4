"""Compiling a kernel's own source for a CPU, as a custom call of XLA (see `src/emulator.h`)."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from typing import Any

import jax

from jaxrl.accel.cuda.kernels import files
from jaxrl.accel.cuda.kernels.errors import KernelError

# The fibers' jumps between stacks look like an attack to the fortified C library.
_FLAGS = shlex.split(
    "-std=c++17 -O2 -march=native -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE "
    "-D_XOPEN_SOURCE=600 -fvisibility=hidden -w -shared -fPIC"
)
_SMALLEST = f"constexpr int THREADS = 32, BLOCKS = 1, SHARED_BYTES = 0;\n{files.PLATFORM}\n"
_HANDLERS: dict[str, Any] = {}


def obstacle() -> str | None:
    """Why kernels cannot be emulated on this machine, if they cannot."""
    try:
        target("nothing", f"{_SMALLEST}KERNEL nothing() {{}}\n", 0)
    except KernelError as error:
        return str(error).splitlines()[0]
    return None


@functools.cache
def target(name: str, source: str, buffers: int) -> str:
    """Compile the kernel `name`, and return the name of the custom call that runs it."""
    arguments = ", ".join(f"buffers[{i}]" for i in range(buffers))
    whole = source.replace(files.PLATFORM, files.read("emulator.h"))
    whole += f"static void enter(void** buffers) {{ {name}({arguments}); }}\n"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "kernel.so")
        command = [*compiler, *_FLAGS, "-I", jax.ffi.include_dir(), "-o", library, "-xc++", "-"]
        try:
            subprocess.run(command, input=whole, text=True, capture_output=True, check=True)
        except OSError:
            raise KernelError(
                f"on a CPU the CUDA kernels need a C++ compiler, and {compiler[0]} was not found"
            ) from None
        except subprocess.CalledProcessError as error:
            raise KernelError(
                f"{compiler[0]} could not compile the CUDA emulator\n{error.stderr}"
            ) from None
        handler = ctypes.CDLL(library).handler
    call = f"jaxrl_{name}"
    # Two threads may have compiled the same kernel, and XLA refuses a second handler for a name.
    handler = _HANDLERS.setdefault(call, handler)
    jax.ffi.register_ffi_target(call, jax.ffi.pycapsule(handler), platform="cpu")
    return call
