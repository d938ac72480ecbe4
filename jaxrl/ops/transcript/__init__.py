"""A small JAX function, transcribed into NumPy calls on arrays that are made once.

A call into XLA costs as much as several steps of a cheap Python env, and more than a small network.
"""

from jaxrl.ops.transcript.program import Transcript, transcribe

__all__ = ["Transcript", "transcribe"]
