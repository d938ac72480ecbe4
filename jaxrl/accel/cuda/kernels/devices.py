"""What the kernels need to know about the device that they are laid out for."""

import dataclasses
from typing import Any

from jaxrl.accel.cuda.kernels.errors import Unsupported

_OLDEST = 8.0  # the compute capability
_SHARED_KIB = {8.0: 163, 8.7: 163, 9.0: 227, 10.0: 227, 10.3: 227}  # of a block, by capability
_LEAST_SHARED_KIB = 99
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block


@dataclasses.dataclass(frozen=True)
class TargetGPU:
    """The GPU that kernels are laid out for. The defaults are an H100's, which a CPU emulates."""

    kind: str = "NVIDIA H100"
    shared_bytes: int = 227 * 1024  # the most that one block can have
    processors: int = 132
    members: int = 1  # that share the device

    @classmethod
    def of(cls, device: Any, members: int = 1) -> "TargetGPU":
        """Raise `Unsupported` if kernels cannot run on the device."""
        if device.platform == "cpu":
            return cls(members=members)
        capability = str(getattr(device, "compute_capability", ""))
        if not capability.replace(".", "").isdigit() or float(capability) < _OLDEST:
            raise Unsupported(
                f"kernels need an NVIDIA GPU of compute capability {_OLDEST} or later, "
                f"and this device is {device.device_kind}"
            )
        shared_bytes = 1024 * _SHARED_KIB.get(float(capability), _LEAST_SHARED_KIB)
        processors = getattr(device, "core_count", cls.processors)
        return cls(device.device_kind, shared_bytes, processors, members)

    @property
    def blocks_each(self) -> int:
        """How many blocks each member needs for all of them together to fill the device."""
        return max(1, self.processors // self.members)

    @property
    def halved(self) -> "TargetGPU":
        """The device as a block sees it if it shares its processor with another."""
        return dataclasses.replace(self, shared_bytes=(self.shared_bytes - _RESERVED_BYTES) // 2)

    def fitting(self, shared_bytes: int) -> int:
        """`shared_bytes`, or `Unsupported` if a block cannot have that many."""
        if shared_bytes > self.shared_bytes:
            raise Unsupported(
                f"the network needs about {shared_bytes // 1024} KiB of shared memory, "
                f"and {self.kind} has {self.shared_bytes // 1024} KiB"
            )
        return shared_bytes
