"""Run a small JAX function of one sample on a vector of samples, by elementwise operations alone.

Kernels have no general slice, concatenation or gather. So every element of every array in the
function's jaxpr becomes a "lane", one value for each sample, and all that only moves elements about
happens at trace time. `trace` builds the graph of lanes, a `Schedule` runs the part of it that some
results need, and a `Port` moves lanes to and from device memory.
"""

from jaxrl.kernels.lanes.graph import Lane
from jaxrl.kernels.lanes.ports import Port, assemble, sink, source
from jaxrl.kernels.lanes.program import Program, Schedule, Values, Words, lanes_of, one_of, trace

__all__ = [
    "Lane",
    "Port",
    "Program",
    "Schedule",
    "Values",
    "Words",
    "assemble",
    "lanes_of",
    "one_of",
    "sink",
    "source",
    "trace",
]
