"""GPU kernels in CUDA C++ that take whole loops: a rollout, its values, the gradient steps.

The fixed parts of the source are in `src`. The agent's loss, the optimiser and the env's step are
translated from their jaxprs and put in front. NVRTC compiles the result for a GPU, and on a CPU the
same source runs in an emulator.

Each function here is written for one member, and under `vmap` one launch serves them all. It raises
`Unsupported` while it is traced if it cannot take its arguments, so tracing tells a caller whether
to stay on XLA.
"""

from jaxrl.accel.cuda.kernels.acting import EnvLoop, rollout
from jaxrl.accel.cuda.kernels.assembly import arguments_read
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.errors import KernelError, Unsupported
from jaxrl.accel.cuda.kernels.gradients import (
    MinibatchGradients,
    MinibatchTable,
    SampleTable,
    gradient,
)
from jaxrl.accel.cuda.kernels.launch import Launch, launches, obstacle
from jaxrl.accel.cuda.kernels.network import CoreLayers, DenseLayer, FlatNetwork, TowerLayers
from jaxrl.accel.cuda.kernels.recurrent import recurrent_backward, recurrent_forward
from jaxrl.accel.cuda.kernels.replaying import (
    Drawn,
    ForwardPass,
    ReplayLearning,
    ReplaySchedule,
    ReplayState,
    replay_block,
)
from jaxrl.accel.cuda.kernels.updating import stays_on_chip, update
from jaxrl.accel.cuda.kernels.valuing import recurrence, values

__all__ = [
    "CoreLayers",
    "DenseLayer",
    "Drawn",
    "EnvLoop",
    "FlatNetwork",
    "ForwardPass",
    "KernelError",
    "Launch",
    "MinibatchGradients",
    "MinibatchTable",
    "ReplayLearning",
    "ReplaySchedule",
    "ReplayState",
    "SampleTable",
    "TargetGPU",
    "TowerLayers",
    "Unsupported",
    "arguments_read",
    "gradient",
    "launches",
    "obstacle",
    "recurrence",
    "recurrent_backward",
    "recurrent_forward",
    "replay_block",
    "rollout",
    "stays_on_chip",
    "update",
    "values",
]
