"""How XLA compiles during the tests, and how a test gets the compiler that users have.

Most of the suite's time goes into compiling tiny programs, so by default XLA does not optimise
their machine code. A test of what the compiler makes passes `AS_FOR_USERS` to `compile`, or starts
a process with `users_environment()`.
"""

import importlib.metadata
import os

# Each option's value in the tests, and its default. JAX 0.10 still has an older code generator,
# which is quicker on small programs.
_OPTIONS = {"xla_cpu_parallel_codegen_split_count": (1, 32)}
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = (False, True)

QUICK_VARIABLES = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": " ".join(
        f"--{name}={str(quick).lower()}" for name, (quick, _) in _OPTIONS.items()
    ),
}
AS_FOR_USERS = {name: default for name, (_, default) in _OPTIONS.items()} | {
    "xla_backend_optimization_level": 3,
    "xla_llvm_disable_expensive_passes": False,
}


def users_environment():
    return {name: value for name, value in os.environ.items() if name not in QUICK_VARIABLES}


def compile_as_for_users(monkeypatch):
    """Let the programs that are compiled ahead of their first call get `AS_FOR_USERS`."""
    import jax

    plain = jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: plain(self, AS_FOR_USERS))
