"""Compiling a kernel to PTX with NVRTC, which `jax[cuda12]` and `jax[cuda13]` install."""

import ctypes
import ctypes.util
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from jaxrl.accel.cuda import driver
from jaxrl.accel.cuda.kernels import files
from jaxrl.accel.cuda.kernels.errors import KernelError
from jaxrl.kept.entries import Entries

# The driver compiles this PTX for any later GPU. Division and roots are as accurate as XLA's.
_OPTIONS = (b"-arch=compute_80", b"-std=c++17", b"-prec-div=false", b"-prec-sqrt=false", b"-w")


@functools.cache
def _library() -> ctypes.CDLL:
    if isinstance(path := driver.compiler(), Path):
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC opens it by name alone
            ctypes.CDLL(str(builtins))
    if path is None:
        raise KernelError("NVRTC, the CUDA compiler, is not installed; jaxrl's cuda extra has it")
    return ctypes.CDLL(str(path))


def obstacle() -> str | None:
    """Why NVRTC cannot be used, if it cannot."""
    try:
        _library()
    except (KernelError, OSError) as error:
        return str(error)
    return None


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def ptx(source: str) -> str:
    """Return a kernel's PTX, from the user's cache if this compiler has made it before."""
    whole, entries = source.replace(files.PLATFORM, files.read("device.cuh")), Entries.open()
    key = repr((str(driver.compiler()), version(), _OPTIONS, whole))
    if (kept := entries.read(key) if entries else None) is None:
        kept = memoryview(_compiled(whole).encode())
        if entries:
            entries.write(key, kept.tobytes())
    return _for_any_driver(str(kept, "utf-8"))


def _compiled(whole: str) -> str:
    library, program = _library(), ctypes.c_void_p()

    def fetch(part: str) -> str:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{part}")(program, text)
        return text.value.decode()

    library.nvrtcCreateProgram(ctypes.byref(program), whole.encode(), b"kernel.cu", 0, None, None)
    try:
        options = (ctypes.c_char_p * len(_OPTIONS))(*_OPTIONS)
        if library.nvrtcCompileProgram(program, len(_OPTIONS), options):
            raise KernelError(f"NVRTC could not compile it: {fetch('ProgramLog')}")
        return fetch("PTX")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _for_any_driver(text: str) -> str:
    """pip installs the newest NVRTC, and a driver refuses PTX that is labelled newer than itself.

    The kernels need nothing beyond CUDA 12.0, so they take the first label of NVRTC's major
    version, and lose the one later hint that NVRTC adds.
    """
    text = re.sub(r"(?m)^(\.version \d+)\.\d+", r"\1.0", text)
    return re.sub(r'\.pragma "used_bytes_mask.*', "", text)


class RegisterUsage(NamedTuple):
    """The registers that one thread of a kernel uses, and the bytes that do not fit in them."""

    registers: int
    spilled_bytes: int


def usage(source: str, capability: str = "90") -> RegisterUsage:
    """What `ptxas`, which `jax[cuda]` also installs, makes of a kernel. It needs no GPU."""
    if (program := driver.in_wheels("*/bin/ptxas") or shutil.which("ptxas")) is None:
        raise KernelError("ptxas is not installed; the package nvidia-cuda-nvcc has it")
    command = [str(program), "-v", f"-arch=sm_{capability}", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx(source), text=True, capture_output=True, check=False)
    if done.returncode:
        raise KernelError(f"ptxas could not assemble it: {done.stderr}")
    spills = re.findall(r"(\d+) bytes spill stores", done.stderr)
    return RegisterUsage(
        int(re.findall(r"Used (\d+) registers", done.stderr)[0]), sum(map(int, spills))
    )
