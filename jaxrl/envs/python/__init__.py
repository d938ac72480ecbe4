"""Python envs, which are stepped on the host and not inside the compiled program.

`recipe`, `contract`, `group` and `worker` also run in worker processes, so they import no JAX.
"""
