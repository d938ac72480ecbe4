"""The fixed parts of the kernels' source."""

import functools
from importlib import resources

PLATFORM = "#include <platform>"  # where device.cuh or emulator.h goes
ENTRY = "KERNEL_NAME"  # where the kernel's name goes


@functools.cache
def read(name: str) -> str:
    return resources.files(__package__).joinpath("src", name).read_text("utf-8")
